"""Seeds are grouped, and groups are compared with confidence intervals."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from report_logs import ParsedPage, write_noisy_log
from rl_plugins import plot_runs, write_report
from rl_plugins.report.groups import compare_groups, estimate_mean, group_logs
from rl_plugins.report.logs import read_logs


def test_seeds_are_grouped_by_settings_or_name():
    for directory, seed, gamma in (("x", 0, 1), ("y", 1, 1), ("copy", 1, 1), ("z", 2, 0.5)):
        description = {"format": "rl_plugins run", "seed": seed, "settings": {"gamma": gamma}}
        Path(write_noisy_log(f"runs/{directory}", [0, 1]), "run.json").write_text(json.dumps(description))
    for directory in ("lr3_seed1", "lr3_seed2", "PPO_1", "PPO_2"):
        write_noisy_log(f"runs/{directory}", [0, 1])
    sizes = {group.name: len(group.logs) for group in group_logs(read_logs(["runs"]))}
    assert sizes == {"copy and 1 more": 2, "y": 1, "z": 1, "lr3": 2, "PPO_1": 1, "PPO_2": 1}


def test_two_groups_get_band_interval_and_comparison():
    for name, end in (("slow", 50), ("fast", 60), ("same", 60)):
        for seed in range(5):
            write_noisy_log(f"{name}/seed-{seed}", [0, end, end], seed + len(name) * end + ord(name[0]))
    [significant], [insignificant] = (
        compare_groups(group_logs(read_logs(pair))) for pair in (["slow", "fast"], ["same", "fast"])
    )
    assert (
        significant.startswith("fast scored")
        and "is real" in significant
        and "could be the seeds' luck" in insignificant
    )
    axes = plot_runs("slow", "fast").axes[0]
    assert (len(axes.lines), len(axes.collections)) == (2, 2)
    assert significant in ParsedPage(write_report("slow", "fast")).text


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(size=5),
        lambda rng: rng.exponential(size=5),
        lambda rng: rng.integers(2, size=5),
    ],
)
def test_equal_groups_of_five_rarely_differ_significantly(draw):
    rng = np.random.default_rng(0)
    differences = [estimate_mean(draw(rng), draw(rng)) for _ in range(200)]
    assert np.mean([difference.low > 0 or difference.high < 0 for difference in differences]) < 0.1


def test_one_sample_interval_is_students_t():
    # The mean is 4, its standard error is √1.5, and the 97.5% quantile of t with 4 degrees is 2.7764.
    margin = 2.7764 * 1.5**0.5
    assert estimate_mean([1, 2, 4, 5, 8]) == pytest.approx((4, 4 - margin, 4 + margin), abs=1e-3)


@pytest.mark.parametrize("confidence", [0.95, 0.995])
def test_two_sample_interval_matches_scipy_welch_test(confidence):
    sample, baseline = [1, 2, 4, 5, 8], [0.5, 1, 30]
    expected = stats.ttest_ind(sample, baseline, equal_var=False).confidence_interval(confidence)
    assert estimate_mean(sample, baseline, confidence=confidence)[1:] == pytest.approx(tuple(expected))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("samples", "mean"),
    [(([500] * 3,), 500), (([0] * 3,), 0), (([500] * 3, [9] * 4), 491), (([500] * 3, [500] * 3), 0)],
)
def test_constant_samples_give_zero_width_interval_without_warning(samples, mean):
    assert estimate_mean(*samples) == (mean, mean, mean)


def test_two_seeds_give_no_interval():
    assert (str(estimate_mean([1, 3])), str(estimate_mean([1, 2, 6], [0, 2]))) == ("2", "2")
