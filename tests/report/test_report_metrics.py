"""The report judges a run by its evaluation return where there is one, and labels its units."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from rl_plugins import find_faults, plot_runs, write_report
from rl_plugins.cli.main import main
from rl_plugins.report.curves import EVALUATION, RETURN, REWARD_SCALE, STEPS
from rl_plugins.report.groups import compare_groups, group_logs
from rl_plugins.report.logs import read_logs

ROW_COUNT = 121


def write_run(directory, training, evaluations=(), first_evaluation_row=0, description=None, columns=None):
    """Write a log whose training return interpolates `training`, with evenly spaced `evaluations`."""
    returns = np.interp(np.linspace(0, 1, ROW_COUNT), np.linspace(0, 1, len(training)), training).tolist()
    rows = np.linspace(first_evaluation_row, ROW_COUNT - 1, len(evaluations)).round()
    evaluation_by_row = dict(zip(rows, map(float, evaluations), strict=True))
    table = {
        STEPS: 100 * np.arange(ROW_COUNT),
        RETURN: [None, *returns[1:]],
        EVALUATION: [evaluation_by_row.get(row) for row in range(ROW_COUNT)],
    }
    Path(directory).mkdir(parents=True)
    pl.DataFrame(table | (columns or {})).write_csv(Path(directory, "progress.csv"))
    if description:
        Path(directory, "run.json").write_text(json.dumps({"format": "rl_plugins run", **description}))
    return directory


@pytest.mark.parametrize(
    ("training", "evaluations", "expected"),
    [
        ([-60, 0], [5.1, 5.2, 5.2, 5.3], ["no progress"]),
        ([-60, 0], [5, 2, 1], ["no progress"]),
        ([-60, 0], [5, 9, 2, 7, 3, 8, 4, 8], ["no progress"]),
        ([-1000, 100], [5, 60, 100], []),
        ([-1000, -865], [-900, -860, -860], []),
        ([20, 250], [9, 200, 500, 150, 500, 120, 400, 130], []),
        ([0, 50], [0, 0, 0, 0, 0, 0, 0, 90], []),
        ([20, 20], [9, 100, 200, 300, 400, 500], []),
        ([20, 20], [9, 14], ["no progress"]),
        ([20, 400], [9, *[500] * 13, 100, 100], ["return fell"]),
    ],
)
def test_findings_follow_the_evaluation_return(training, evaluations, expected):
    assert [finding.kind for finding in find_faults(write_run("run", training, evaluations))] == expected


def test_flat_evaluation_is_not_reported_as_a_rising_return():
    page = write_report(write_run("run", [-60, 0], [5.1, 5.2, 5.3])).read_text(encoding="utf-8")
    assert "Its evaluation return began at 5.1 and ended at 5.3" in page and "The return rose" not in page


def test_non_finite_final_return_is_a_finding():
    (finding,) = find_faults(write_run("run", [0, 50, 90, np.nan]))
    assert finding.evidence.startswith("Its rollout/ep_rew_mean ended at nan")


def test_evaluations_that_begin_after_learning_are_not_called_flat():
    assert find_faults(write_run("run", [20, 500, 500], [500, 500], first_evaluation_row=60)) == []


def test_tables_and_comparisons_rank_by_evaluation_return(capsys):
    for seed in range(3):
        write_run(f"explores/seed-{seed}", [0, 10 + seed, 10 + seed], [0, 90 + seed])
        write_run(f"exploits/seed-{seed}", [0, 50 + seed, 50 + seed], [0, 40 + seed])
        write_run(f"unevaluated/seed-{seed}", [0, 30 + seed, 30 + seed])
    assert main(["report", "explores", "exploits"]) == 0
    output = capsys.readouterr().out
    assert "Evaluation return 91 (" in output and "Training return 11 (" in output
    assert "explores scored 50 (" in output and "more than exploits in evaluation" in output
    (sentence,) = compare_groups(group_logs(read_logs(["explores", "unevaluated"])))
    assert sentence.startswith("unevaluated scored 20 (") and "in training" in sentence


def test_runs_on_different_envs_are_not_compared():
    for name, env_id in (("a", "CartPole-v1"), ("b", "Acrobot-v1"), ("c", "CartPole-v1")):
        for seed in range(3):
            write_run(f"{name}/seed-{seed}", [0, ord(name) + seed], description={"env": env_id})
    (sentence,) = compare_groups(group_logs(read_logs(["a", "b", "c"])))
    assert sentence.startswith("c scored") and "more than a." in sentence


def test_group_mean_says_how_many_runs_it_covers(capsys):
    write_run("runs/seed-0", [7, 7])
    Path("runs/seed-1").mkdir()
    Path("runs/seed-1/progress.csv").touch()
    assert main(["report", "runs"]) == 0
    assert "Final return 7 in 1 of 2 runs" in capsys.readouterr().out


@pytest.mark.parametrize(
    "marker",
    [{"description": {"normalize": True}}, {"columns": {REWARD_SCALE: 750.0}}],
    ids=["run.json", "log"],
)
def test_normalized_values_are_labelled(marker, capsys):
    critic = {"calibration/predicted": 0.1, "calibration/realised": 2.5, "calibration/bias": -2.4}
    critic["calibration/realised_std"] = 1.0
    write_run(
        "scaled", [0, 1856], description=marker.get("description"), columns=critic | marker.get("columns", {})
    )
    write_run("raw", [0, 1856], columns=critic)
    assert main(["report", "raw", "scaled"]) == 0
    raw_output, _, scaled_output = capsys.readouterr().out.partition("scaled\n")
    assert "Predicted 0.1, Realised 2.5" in raw_output and "normalised" not in raw_output
    assert "Predicted (normalised) 0.1, Realised (normalised) 2.5" in scaled_output
    assert "followed. These numbers are in normalised reward units." in scaled_output
    assert "Predicted against realised (normalised in some runs)" in Path("report.html").read_text("utf-8")
    titles = [axes.get_title("left") for axes in plot_runs("scaled").axes]
    assert titles == ["Return", "Predicted against realised\n(normalised)"]


@pytest.mark.parametrize(
    ("largest_return", "last_value", "expected"), [(2000, 500, ["diverging"]), (0.01, 20, [])]
)
def test_divergence_is_judged_in_the_critics_units(largest_return, last_value, expected):
    columns = {"td/value": np.geomspace(0.01, last_value, ROW_COUNT), REWARD_SCALE: largest_return / 10}
    findings = find_faults(write_run("run", [0, largest_return], columns=columns))
    assert [finding.kind for finding in findings] == expected
