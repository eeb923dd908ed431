"""A run's mean return at its start, its best and its end, with standard errors.

SB3 logs the mean of the latest 100 episodes, but not their standard deviation. That is estimated from how
much the mean changes between rows, given how many of its episodes have been replaced.
"""

from typing import NamedTuple

import numpy as np

from rl_plugins.report.curves import EPISODE_WINDOW, EVALUATION, LENGTH, RETURN, Log

WINDOW_COUNT = 10
MIN_EVALUATIONS = 5  # to estimate their noise
MAX_ROWS = 2000  # A longer log is downsampled to this.


class WindowMean(NamedTuple):
    """The mean return over a window of rows, its standard error, and the window's last timestep."""

    mean: float
    error: float
    step: float

    def compute_z_score(self, other: WindowMean) -> float:
        """Return by how many standard errors this mean exceeds `other`."""
        error = max(np.hypot(self.error, other.error), 1e-6 * max(abs(self.mean), abs(other.mean)), 1e-300)
        return float((self.mean - other.mean) / error)


class Progress(NamedTuple):
    start: WindowMean
    best: WindowMean  # the best tenth of the run
    end: WindowMean  # the last tenth


def compute_training_progress(log: Log) -> Progress | None:
    """Return the progress of the training return, or None if `log` has no finite value of it."""
    if RETURN not in log.curves or not (is_finite := np.isfinite(log.curves[RETURN].values)).any():
        return None
    stride = is_finite.sum() // MAX_ROWS + 1
    steps, returns = (column[is_finite][::-stride][::-1] for column in log.curves[RETURN])
    if LENGTH in log.curves:
        lengths = np.interp(steps, *log.curves[LENGTH]).clip(1)
        # While the window fills, it holds every episode so far.
        estimated_counts, cumulative_counts = steps / lengths, np.cumsum(np.diff(steps, prepend=0) / lengths)
        episode_counts = np.maximum.accumulate(
            np.where(estimated_counts < EPISODE_WINDOW, estimated_counts, cumulative_counts).clip(1)
        )
    else:
        episode_counts = EPISODE_WINDOW * np.arange(1.0, len(steps) + 1)
    window_sizes = episode_counts.clip(max=EPISODE_WINDOW)
    return_std = _estimate_return_std(returns, episode_counts, window_sizes)

    def compute_window_mean(rows: np.ndarray) -> WindowMean:
        effective_count = min(
            window_sizes[rows].sum(),
            window_sizes[rows[0]] + (episode_counts[rows[-1]] - episode_counts[rows[0]]) / 2,
        )
        return WindowMean(
            float(returns[rows].mean()), float(return_std / np.sqrt(effective_count)), float(steps[rows[-1]])
        )

    windows = _split_into_windows(steps)
    means = list(map(compute_window_mean, windows))
    # Try start windows of 1, 2, 4, ... rows: an agent may converge within the first tenth, but in a noisy
    # env the first row alone has a large standard error.
    row_counts = 2 ** np.arange(len(windows[0]).bit_length())
    start = max(
        (compute_window_mean(np.arange(count)) for count in row_counts), key=means[-1].compute_z_score
    )
    return Progress(start, max(means, key=lambda mean: mean.mean - mean.error), means[-1])


def compute_evaluation_progress(log: Log) -> Progress | None:
    """Return the progress of the evaluation return. Below MIN_EVALUATIONS, its errors are infinite."""
    if EVALUATION not in log.curves or not (is_finite := np.isfinite(log.curves[EVALUATION].values)).any():
        return None
    steps, returns = (column[is_finite] for column in log.curves[EVALUATION])
    noise_std = np.inf
    if len(returns) >= MIN_EVALUATIONS:  # A second difference has 6 times the variance of one value.
        noise_std = np.quantile(np.abs(np.diff(returns, 2)), 0.68) / np.sqrt(6)

    def compute_window_mean(rows: np.ndarray) -> WindowMean:
        return WindowMean(
            float(returns[rows].mean()), float(noise_std / np.sqrt(len(rows))), float(steps[rows[-1]])
        )

    means = list(map(compute_window_mean, _split_into_windows(steps)))
    return Progress(compute_window_mean(np.arange(1)), max(means, key=lambda mean: mean.mean), means[-1])


def _split_into_windows(steps: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each tenth of the run that has any."""
    window_indices = np.searchsorted(
        np.linspace(steps[0], steps[-1], WINDOW_COUNT + 1)[1:-1], steps, side="right"
    )
    return [np.flatnonzero(window_indices == index) for index in np.unique(window_indices)]


def _estimate_return_std(returns: np.ndarray, episode_counts: np.ndarray, window_sizes: np.ndarray) -> float:
    """Estimate the standard deviation of one episode's return. Second differences remove the trend."""
    shared_counts = (window_sizes[1:] - np.diff(episode_counts)).clip(0)
    variances = (
        1 / window_sizes[1:]
        + 1 / window_sizes[:-1]
        - 2 * shared_counts / (window_sizes[1:] * window_sizes[:-1])
    )
    # Rows between which no episode has ended carry no information.
    has_changed = np.diff(returns) != 0
    if has_changed.sum() < 3:
        return 0.0
    changes, variances = np.diff(returns)[has_changed], np.diff(variances.cumsum()[has_changed], prepend=0)
    magnitudes = np.abs(np.diff(changes)) / np.sqrt((variances[1:] + variances[:-1]).clip(1e-12))
    return float(np.quantile(magnitudes, 0.68))
