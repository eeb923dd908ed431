"""Each finding is reported for a run with its fault, with advice that fits the algorithm."""

from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3

import raw_envs  # noqa: F401
from report_logs import train_with_diagnostics, write_and_read_curves, write_noisy_log
from rl_plugins import A2C, DQN, BaselinePolicy, find_faults, plot_runs, write_report
from rl_plugins.report.curves import RETURN, STEPS
from rl_plugins.report.findings import describe_skipped_checks
from rl_plugins.report.logs import read_logs
from rl_plugins.report.outputs import load_logs
from rl_plugins.report.progress import compute_training_progress
from sb3_models import make_diagnostic_callbacks, make_small_sb3_model

POLICY_FINDING_KINDS = ("return fell", "policy collapsed", "no progress")


def get_finding_kinds(run):
    return [finding.kind for finding in find_faults(run)]


def train_dqn(steps, **settings):
    return train_with_diagnostics(DQN("MlpPolicy", "CartPole-v1", seed=0, train_freq=1, **settings), steps)


def train_with_constant_baseline():
    options = {"policy_kwargs": {"baseline": "mean"}, "n_steps": 100, "seed": 0}
    return train_with_diagnostics(sb3.A2C(BaselinePolicy, "TravelTD-v0", **options), 1600)


@pytest.mark.parametrize(
    ("expected", "train"),
    [
        ([], lambda: train_with_diagnostics(DQN.tuned("TravelTD-v0", seed=0), 20_000)),
        (["diverging"], lambda: train_dqn(8000, learning_rate=3e-3, target_update_interval=1)),
        (
            ["overestimation"],
            lambda: train_dqn(16_000, learning_rate=1e-3, target_update_interval=100, buffer_size=1),
        ),
        (["not learning"], lambda: train_dqn(4000, learning_rate=1e-8)),
        (["idle baseline"], train_with_constant_baseline),
    ],
)
def test_each_critic_fault_is_detected(expected, train):
    assert [
        finding.kind for finding in find_faults(train()) if finding.kind not in POLICY_FINDING_KINDS
    ] == expected


def test_non_finite_values_are_reported_as_diverging():
    write_and_read_curves(f"{STEPS},td/value\n10,1\n20,inf\n30,nan\n")
    (finding,) = find_faults(".")
    assert finding.evidence == "Its predictions were no longer finite at step 20."
    assert "no longer finite" in write_report(".").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        ([0, 50], []),
        ([0, *[50] * 30], []),
        ([0, 100, 70], []),
        ([0, 0], ["no progress"]),
        ([0, 100, 20], ["return fell"]),
        ([0, -30], ["return fell"]),
    ],
)
def test_return_findings_account_for_noise(means, expected):
    assert [get_finding_kinds(write_noisy_log("run", means, seed)) for seed in range(5)] == [expected] * 5


def test_standard_error_is_estimated_from_logged_means():
    ends = [
        compute_training_progress(read_logs([write_noisy_log("run", [0, 0], seed)])[0]).end
        for seed in range(30)
    ]
    assert np.mean([end.error for end in ends]) == pytest.approx(np.std([end.mean for end in ends]), rel=0.3)


def test_constant_or_single_return_is_not_reported_as_progress():
    assert get_finding_kinds(write_noisy_log("run", [500, 500], return_std=0)) == ["no progress"]
    Path("run/progress.csv").write_text(f"{STEPS},{RETURN}\n10,5\n")
    assert "too few returns" in write_report("run").read_text(encoding="utf-8")


def test_advice_depends_on_algorithm():
    overestimation_columns = {
        "calibration_predicted": 20,
        "calibration_realised": 10,
        "calibration_bias": 10,
        "calibration_allowance": 0,
        "calibration_realised_std": 1,
    }
    dqn, a2c = (
        find_faults(write_noisy_log("run", [0, 50], **overestimation_columns, **{key: 1}))[0].advice
        for key in ("rollout_exploration_rate", "train_policy_loss")
    )
    assert "double=True" in dqn and "time limit" in a2c and "double" not in a2c


def test_policy_collapse_advice_names_env_scale_first():
    A2C("MlpPolicy", "Inventory-v0", learning_rate=3e-3, seed=0).learn(
        20_000, callbacks := make_diagnostic_callbacks(1000)
    )
    [collapse, *_] = find_faults(callbacks)
    assert collapse.kind == "policy collapsed" and "entropy went from" in collapse.evidence
    assert collapse.advice.startswith("The likeliest cause is that the network's inputs reach 1")
    assert "the returns are about" in collapse.advice and "--normalize" in collapse.advice
    assert {"Entropy of the policy", "Share of the most frequent action"} <= {
        a.get_title("left") for a in plot_runs(callbacks).axes
    }


def test_short_run_is_reported_as_short_not_as_missing_callbacks():
    make_small_sb3_model("A2C").learn(120, callbacks := make_diagnostic_callbacks(40))
    notes = " ".join(describe_skipped_checks(load_logs([callbacks])[0]))
    assert "too short, with 3 of the 8 records" in notes and "Callback" not in notes
