"""A run's log as curves over timesteps, and the conversion of a table's rows into such curves."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rl_plugins.storage.csv_table import LINE

STEPS, ITERATIONS = "time/total_timesteps", "time/iterations"
RETURN, LENGTH = "rollout/ep_rew_mean", "rollout/ep_len_mean"
EVALUATION = "eval/mean_reward"
REWARD_SCALE = "normalization/reward_scale"  # raw reward units per unit of the critic's values
ACTION_SHARES = (
    *(f"actions/{action}" for action in range(20)),
    "actions/lowest",
    "actions/between",
    "actions/highest",
)
# Keys that identify a family of algorithms. The first one that a log has applies.
ALGORITHM_BY_KEY = {
    "rollout/exploration_rate": "DQN",
    "train/actor_loss": "SAC",
    "train/clip_range": "PPO",
    "train/policy_loss": "A2C",
}
KEYS = (
    *(RETURN, LENGTH, EVALUATION, REWARD_SCALE, *ALGORITHM_BY_KEY),
    *(f"td/{name}" for name in ("error_mean", "error_abs", "error_std", "value", "target")),
    *(f"advantage/{name}" for name in ("mean", "std", "baseline", "positive_share", "return_std")),
    "advantage/variance_reduction",
    *(f"calibration/{name}" for name in ("predicted", "realised", "bias", "error_std", "realised_std")),
    *(f"calibration/{name}" for name in ("bootstrapped", "allowance", "noise_cost")),
    *("policy/entropy", "policy/largest_input", "actions/top_share", *ACTION_SHARES),
)
EPISODE_WINDOW = 100  # the episodes that rollout/ep_rew_mean averages


class Curve(NamedTuple):
    """One metric's values, and the timesteps at which they were logged."""

    steps: np.ndarray
    values: np.ndarray


@dataclass
class Log:
    """One run's curves by log key, and its metadata."""

    name: str
    curves: dict[str, Curve] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    description: dict[str, Any] = field(default_factory=dict)  # the contents of run.json
    error: str = ""  # the error that ended the run
    algorithm: str = ""  # the family, from ALGORITHM_BY_KEY
    group: str = ""  # the name of a group that the user gave
    omissions: list[str] = field(default_factory=list)  # a sentence for each nearby run that was not read

    @property
    def has_normalized_rewards(self) -> bool:
        """Whether the critic's values are in other units than the return."""
        return REWARD_SCALE in self.curves or self.description.get("normalize") is True

    @property
    def steps(self) -> float:
        return max((curve.steps[-1] for curve in self.curves.values()), default=0)


def make_log_from_histories(name: str, histories: Iterable[list[dict[str, float]]]) -> Log:
    """Build a log from the `history` lists of diagnostic callbacks."""
    log = Log(name)
    for history in histories:
        rows = [{LINE: index, STEPS: record["timesteps"], **record} for index, record in enumerate(history)]
        log.curves |= extract_curves(make_table(rows), Path("the history"), log)
    return log


def make_table(rows: list[dict[str, Any]]) -> pl.DataFrame:
    """Convert `rows` to a table of floats, keeping only the columns that the report uses."""
    present = {key for row in rows for key in row}
    keys = [LINE, STEPS, *(key for key in (ITERATIONS, *KEYS) if key in present)]
    return pl.DataFrame(
        {key: [row.get(key) for row in rows] for key in keys}, dict.fromkeys(keys, pl.Float64)
    )


def extract_curves(table: pl.DataFrame, file: Path, log: Log) -> dict[str, Curve]:
    """Return a curve for each column of `table`, and add a note to `log` if the rows were rearranged.

    Segments in which the timesteps restart are placed end to end. Other unordered rows are sorted.
    """
    if array_columns := [name for name, dtype in table.schema.items() if dtype == pl.List]:
        raise ValueError(f"{array_columns[0]} in {file} holds arrays; expected numbers")
    steps = table[STEPS].to_numpy()
    if len(invalid_rows := np.flatnonzero(~((steps >= 0) & (steps < 2**63)))):
        row = invalid_rows.item(0)
        raise ValueError(
            f"line {table[LINE][row]:.0f} of {file} has {STEPS}={steps[row]:g}; expected 0 to 2**63 - 1"
        )
    restarts = np.diff(steps) < 0
    if ITERATIONS in table.columns:  # A `learn` of one rollout logs the same step each time.
        restarts |= (
            (np.diff(steps) == 0)
            & (np.diff(table[ITERATIONS].to_numpy()) <= 0)
            & (table[ITERATIONS].to_numpy()[1:] == 1)
        )
    if restarts.any():
        first_steps, last_steps = steps[np.r_[True, restarts]], steps[np.r_[restarts, True]]
        if do_segments_overlap(steps, restarts):
            # A segment ends after its last row, so assume that segments of similar length are equal.
            gap = np.diff(steps).max(initial=first_steps.max())
            lengths = np.where(last_steps.max() - last_steps < gap, last_steps.max(), last_steps)[:-1]
            steps = steps + np.r_[0, lengths.cumsum()][np.r_[0, restarts.cumsum()]]
            log.notes.append(f"The timesteps in {file.name} start again; the segments are shown end to end.")
        else:
            order = steps.argsort(kind="stable")
            table, steps = table[order], steps[order]
            log.notes.append(f"The rows of {file.name} were out of order, and have been sorted by timesteps.")
    curves = {}
    for key in [key for key in table.columns if key in KEYS]:
        values = table.drop_in_place(key)  # This frees a long log's memory as it is copied.
        if values.count():
            curve_steps = steps[values.is_not_null().to_numpy()] if values.null_count() else steps
            curves[key] = Curve(curve_steps, values.drop_nulls().to_numpy())
    return curves


def do_segments_overlap(values: np.ndarray, restarts: np.ndarray) -> bool:
    """Return whether all segments of `values` overlap, as after restarts but not after reordering.

    `restarts[i]` is whether a new segment begins at `values[i + 1]`.
    """
    firsts, lasts = values[np.r_[True, restarts]], values[np.r_[restarts, True]]
    return bool(np.quantile(firsts, 0.9, method="higher") <= np.quantile(lasts[:-1], 0.1, method="lower"))


def append_curves(log: Log, new_curves: dict[str, Curve]) -> None:
    """Append `new_curves` to `log`, replacing the steps that a run resumed from an earlier save repeats."""
    start = min((curve.steps[0] for curve in new_curves.values()), default=np.inf)
    merged = {
        key: Curve(steps[steps < start], values[steps < start]) for key, (steps, values) in log.curves.items()
    }
    for key, curve in new_curves.items():
        merged[key] = (
            Curve(*map(np.concatenate, zip(merged[key], curve, strict=True))) if key in merged else curve
        )
    log.curves = {key: curve for key, curve in merged.items() if len(curve.steps)}
