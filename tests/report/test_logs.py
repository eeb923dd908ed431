"""Runs are found in directories, and their files are merged into curves."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from torch.utils.tensorboard import SummaryWriter

from probes import ROOT
from report_logs import CSV_LOG, EXPECTED_CURVES, read_curves, write_and_read_curves
from rl_plugins.report import logs
from rl_plugins.report.curves import RETURN, STEPS
from rl_plugins.report.logs import read_logs
from sb3_models import make_diagnostic_callbacks, make_small_sb3_model


def test_all_sb3_output_formats_give_the_same_curves():
    model = make_small_sb3_model("A2C", Monitor(gym.make("CartPole-v1"), "run/0"))
    model.set_logger(configure("run", ["csv", "json", "tensorboard"]))
    model.learn(200, callbacks := make_diagnostic_callbacks(40)).logger.close()
    expected = read_curves("run")
    assert expected["td/value"] == ([40, 80, 120, 160, 200], [r["td/value"] for r in callbacks[0].history])
    Path("run/progress.csv").unlink()
    assert read_curves("run") == expected
    Path("run/progress.json").unlink()
    for key, curve in read_curves("run").items():
        np.testing.assert_allclose(curve, expected[key], rtol=1e-6)
    next(Path("run").glob("events*")).unlink()
    steps, returns = read_curves("run")[RETURN]
    assert (steps[-1], returns[-1]) == pytest.approx(
        (sum(model.env.envs[0].episode_lengths), expected[RETURN][1][-1])
    )


def test_resumed_and_restarted_runs_become_one_curve():
    def format_log(*steps):
        return f"{STEPS},td/value\n" + "".join(f"{step},{i}\n" for i, step in enumerate(steps))

    for name, steps in (("", (1, 2, 3)), ("-2", (3, 4)), ("-10", (5,))):
        Path(f"progress{name}.csv").write_text(format_log(*steps))
    assert read_curves(".")["td/value"] == ([1, 2, 3, 4, 5], [0, 1, 0, 1, 0])
    assert write_and_read_curves(format_log(1, 2, 3, 1, 2))["td/value"] == ([1, 2, 3, 4, 5], [0, 1, 2, 3, 4])


def test_monitors_are_ordered_by_start_time_and_count_every_step():
    for name, start, score in (("a", 2000.5, 500), ("b", 1000.5, 10)):
        rows = "".join(f"{'' if i == 50 else score},10,{i}\n" for i in range(100))
        Path(f"{name}.monitor.csv").write_text(f'#{{"t_start": {start}, "env_id": "None"}}\nr,l,t\n{rows}')
    steps, returns = read_curves(".")[RETURN]
    assert (returns[:99], steps[-1]) == ([10] * 99, 2000) and returns[-1] > 495


@pytest.mark.parametrize(
    "draw_steps", [lambda rng: np.sort(rng.choice(range(50, 1000), 9, replace=False)), lambda _: [1000]]
)
def test_repeated_learn_calls_in_one_file_are_concatenated(draw_steps):
    rng = np.random.default_rng(0)
    lines = [f"{step},{call},{i + 1}\n" for call in range(20) for i, step in enumerate(draw_steps(rng))]
    steps, calls = write_and_read_curves(f"{STEPS},{RETURN},time/iterations\n" + "".join(lines))[RETURN]
    assert calls == sorted(calls) and 19_000 < steps[-1] <= 20_000
    assert "end to end" in read_logs(["."])[0].notes[0]


def test_restarted_runs_in_one_tensorboard_directory_stay_separate():
    for number, (first, score) in enumerate([(90, 500), (100, 10), (80, 30), (1500, 40)]):
        with SummaryWriter("new") as writer:
            for step in range(first, first + 2000, 100):
                writer.add_scalar(RETURN, score, step)
        next(Path("new").iterdir()).rename(f"events.out.tfevents.{number}.host")
    assert [set(log.curves[RETURN].values) for log in read_logs(["."])] == [{500}, {10}, {30, 40}]


@pytest.mark.parametrize("text", ['[{"at": 1}]', '{\n  "at": 1\n}\n', '{"at": 1}'])
def test_unrelated_progress_json_is_ignored(text):
    Path("run").mkdir()
    Path("run/progress.csv").write_text(CSV_LOG)
    Path("progress.json").write_text(text)
    assert read_curves(".") == EXPECTED_CURVES


def test_nested_runs_are_named_by_path_and_limited(monkeypatch):
    for directory in ("a/seed-10", "a/seed-2", "b/seed-2"):
        Path(directory).mkdir(parents=True)
        Path(directory, "progress.csv").write_text(CSV_LOG)
    assert [log.name for log in read_logs(["a"])] == ["seed-2", "seed-10"]
    assert [log.name for log in read_logs(["b", "a", "a/seed-2/"])] == ["b/seed-2", "a/seed-2", "a/seed-10"]
    for limit, message in (
        ("MAX_BYTES", "bytes; expected at most 2"),
        ("MAX_RUNS", "3 runs; expected at most 2"),
    ):
        monkeypatch.setattr(logs, limit, 2)
        with pytest.raises(ValueError, match=message):
            read_logs(["."])


def test_run_directory_of_first_release_is_read():
    assert read_curves(ROOT / "tests" / "fixtures" / "run-v1")[RETURN][0]
