"""The decisions of `benchmarks.speed.regression`, on workers with scripted speeds."""

import itertools

import pytest

from benchmarks.harness import ROOT, Trial, WorkerFailedError
from benchmarks.speed import regression

# With a trial length of 0, the trial size never grows.
SCHEDULES = [regression.Schedule(0, count, count, 0) for count in (3, 5)]


class FakeWorker:
    """A worker whose trials take `durations` in turn."""

    def __init__(self, durations):
        self.durations, self.sizes = iter(durations), []

    def open_subject(self, name, thread_count):
        if name == "group/broken":
            raise WorkerFailedError("test error")

    def run_trial(self, size):
        self.sizes.append(size)
        return Trial(size, next(self.durations))


def compare_durations(durations, names=("group/example",)):
    """Return the exit status when this checkout's trials take `durations`, and the other's take 1."""
    workers = [FakeWorker(durations), FakeWorker(itertools.repeat(1))]
    return regression.compare_workloads(workers, dict.fromkeys(names, 10), 1, SCHEDULES)


@pytest.mark.parametrize(
    ("durations", "expected_status", "expected_ending"),
    [
        ([0.5] * 3, 0, "2.000 3"),
        ([1.04] * 3, 0, "0.962 3"),
        ([1, 50, 1], 0, "1.000 3"),
        ([2] * 3 + [1] * 5, 0, "1.000 5"),
        ([1.06] * 8, 1, "0.943 5 SLOWER"),
    ],
    ids=["faster", "within the limit", "one outlier", "slow only at first", "slower"],
)
def test_workload_fails_only_if_it_stays_over_5_percent_slower(
    durations, expected_status, expected_ending, capsys
):
    assert compare_durations(durations) == expected_status
    assert " ".join(capsys.readouterr().out.splitlines()[1].split()).endswith(expected_ending)


def test_workload_error_fails_the_run_and_the_other_workloads_still_run(capsys):
    assert compare_durations([1] * 3, ["group/broken", "group/example"]) == 1
    rows = capsys.readouterr().out.splitlines()
    assert rows[1].endswith("ERROR") and "1.000" in rows[2]


def test_trial_size_grows_equally_for_both_workers(monkeypatch):
    workers = [FakeWorker(itertools.repeat(1)) for _ in range(2)]
    # On this clock a step takes 1 ms.
    monkeypatch.setattr(regression, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(regression, "perf_counter", lambda: sum(sum(w.sizes) for w in workers) / 1000)
    assert len(regression.run_schedule(workers, 1, regression.Schedule(0.5, 3, 3, 0))) == 3
    assert workers[0].sizes == workers[1].sizes
    assert workers[0].sizes[-3:] == pytest.approx([500] * 3, abs=1)


def test_parser_refuses_a_directory_that_is_not_a_checkout(tmp_path, capsys):
    assert regression.make_parser().parse_args([str(ROOT)]).other_checkout == ROOT
    with pytest.raises(SystemExit):
        regression.make_parser().parse_args([str(tmp_path)])
    assert "has no rl_plugins/__init__.py" in capsys.readouterr().err
