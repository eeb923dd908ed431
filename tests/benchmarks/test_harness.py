"""The benchmarks' trials, workers and exit status."""

import math
import os
from pathlib import Path

import pytest

from benchmarks import harness
from benchmarks.harness import Subject, Target, Trial, check_target, compute_exit_status

WORKER_SOURCE = """
import os
from benchmarks.harness import Subject, serve_subjects

def make_subject(directory, factor):
    if factor == "exit":
        os._exit(3)
    print("output that must not reach the responses", flush=True)
    factor = int(factor)
    return Subject(lambda size: size * factor, trial_size=10)

serve_subjects(make_subject)
"""


@pytest.mark.parametrize(
    ("target", "value", "expected_status", "expected_text"),
    [
        (Target(2, 3), 3, 0, "floor 2.00x held   goal 3.00x met"),
        (Target(2, 3), 2, 0, "floor 2.00x held   goal 3.00x missed"),
        (Target(2, 3), 1.9, 1, "floor 2.00x FAILED   goal 3.00x missed"),
        (Target(4, 3), 3.5, 1, "floor 4.00x FAILED   goal 3.00x met"),
        (Target(2, 3), math.nan, 1, "floor 2.00x FAILED   goal 3.00x missed"),
        (Target(goal=3), 1, 0, "goal 3.00x missed"),
        (Target(3, 2, at_most=True), 2.5, 0, "floor at most 3.00x held   goal at most 2.00x missed"),
        (Target(3, 2, at_most=True), 3.1, 1, "floor at most 3.00x FAILED   goal at most 2.00x missed"),
    ],
)
def test_only_the_floor_decides_the_exit_status(target, value, expected_status, expected_text, capsys):
    assert compute_exit_status([True, check_target("ratio", value, target)]) == expected_status
    assert capsys.readouterr().out.rstrip().endswith(expected_text)


def test_exit_status_runs_the_checks_that_follow_a_failure(capsys):
    assert compute_exit_status(check_target("ratio", value, Target(2)) for value in (1, 3)) == 1
    assert len(capsys.readouterr().out.splitlines()) == 2


def test_load_targets_worsens_recorded_figures_by_the_margin(tmp_path):
    path = tmp_path / "targets.toml"
    path.write_text("""
        noise_margin = 0.25
        [speed.example]
        ratio = { goal = 10, recorded = 8 }
        cost = { recorded = 3, at_most = true }
        count = { goal = 5, floor = 4 }
        row = { goal = 3, recorded = { DQN = 4, PPO = 12 } }
    """)
    assert harness.load_targets("speed.example", path) == {
        "ratio": Target(6, 10),
        "cost": Target(4, None, at_most=True),
        "count": Target(4, 5),
        "row: DQN": Target(3, 3),
        "row: PPO": Target(9, 3),
    }


def test_run_rounds_alternates_subjects_and_groups_their_trials():
    sizes = []
    subjects = [Subject(lambda size: sizes.append(size) or size + 1, size) for size in (10, 20)]
    results = harness.run_rounds(subjects, 2)
    assert sizes == [10, 20, 10, 20]
    assert [[trial.count for trial in trials] for trials in results] == [[11, 11], [21, 21]]


def test_compute_rate_divides_total_steps_by_total_seconds():
    assert harness.compute_rate([Trial(10, 1), Trial(10, 4)]) == 4


def test_worker_runs_trials_and_reports_exceptions_and_exits(tmp_path):
    Path(tmp_path, "example_worker.py").write_text(WORKER_SOURCE)
    with harness.Worker("example_worker", directory=tmp_path, PYTHONPATH=os.fspath(harness.ROOT)) as worker:
        with pytest.raises(harness.WorkerFailedError, match=r"ValueError.*'two'"):
            worker.open_subject("two")
        assert worker.open_subject(2) == [10, 0]
        assert (worker.run_trial().count, worker.run_trial(3).count) == (20, 6)
        with pytest.raises(harness.WorkerFailedError, match="exited with status 3"):
            worker.open_subject("exit")
