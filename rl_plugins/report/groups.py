"""Grouping runs that differ only by seed, and comparing the groups' final returns."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rl_plugins.report.curves import Log
from rl_plugins.report.findings import format_number
from rl_plugins.report.logs import SEED_PATTERN
from rl_plugins.report.progress import compute_evaluation_progress, compute_training_progress

CONFIDENCE = 0.95
MIN_SEEDS = 3  # for an interval


class MeanEstimate(NamedTuple):
    """A mean and the bounds of its confidence interval, which are NaN if there are too few values."""

    mean: float
    low: float = np.nan
    high: float = np.nan

    def __str__(self) -> str:
        interval = (
            f" ({format_number(self.low)} to {format_number(self.high)})" if np.isfinite(self.low) else ""
        )
        return format_number(self.mean) + interval


class Group(NamedTuple):
    """Runs that differ only by seed."""

    name: str
    logs: list[Log]

    @property
    def scores(self) -> list[float]:
        """The mean training return of each run over its last tenth."""
        return [progress.end.mean for log in self.logs if (progress := compute_training_progress(log))]

    @property
    def evaluation_scores(self) -> list[float]:
        """The mean evaluation return of each run over its last tenth."""
        return [progress.end.mean for log in self.logs if (progress := compute_evaluation_progress(log))]


def group_logs(logs: Sequence[Log]) -> list[Group]:
    """Group `logs` by the user's group name, else by the settings in run.json, else by name without seed."""
    logs_by_key: dict[tuple, list[Log]] = {}
    repeat_counts: dict[tuple, int] = {}
    for index, log in enumerate(logs):
        key: tuple
        if log.group:
            key = ("named", log.group)
        elif "settings" in log.description:
            settings = json.dumps(log.description | {"seed": None}, sort_keys=True)
            # A second run with the same seed is not an independent sample, so it starts another group.
            settings_and_seed = settings, repr(log.description.get("seed"))
            repeat_counts[settings_and_seed] = repeat_counts.get(settings_and_seed, 0) + 1
            key = ("settings", settings, repeat_counts[settings_and_seed])
        else:
            key = (
                ("name", SEED_PATTERN.sub("seed", log.name))
                if SEED_PATTERN.search(log.name)
                else ("alone", index)
            )
        logs_by_key.setdefault(key, []).append(log)
    return [Group(_make_group_name(members), members) for members in logs_by_key.values()]


def estimate_mean(
    sample: Sequence[float], baseline: Sequence[float] | None = None, *, confidence: float = CONFIDENCE
) -> MeanEstimate:
    """Return the mean of `sample`, minus that of any `baseline`, with a confidence interval.

    The interval is Student's t for one sample and Welch's for two, and needs MIN_SEEDS values in each. A
    bootstrap interval would be far too narrow for samples this small.
    """
    mean = float(np.mean(sample) if baseline is None else np.mean(sample) - np.mean(baseline))
    samples = [sample] if baseline is None else [sample, baseline]
    sizes = np.array([len(values) for values in samples])
    if sizes.min() < MIN_SEEDS:
        return MeanEstimate(mean)
    variances = np.array([np.var(values, ddof=1) for values in samples]) / sizes  # of each sample's mean
    if not variances.any():
        return MeanEstimate(mean, mean, mean)
    # A report on one run does not need scipy. scipy.stats would take four times as long to import.
    from scipy.special import stdtrit

    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()  # Welch–Satterthwaite
    margin = float(stdtrit(degrees_of_freedom, (1 + confidence) / 2) * np.sqrt(variances.sum()))
    return MeanEstimate(mean, mean - margin, mean + margin)


def compare_groups(groups: Sequence[Group]) -> list[str]:
    """Return a sentence that compares each group with the best one on the same env."""
    groups_by_env: dict[str, list[Group]] = {}
    for group in groups:
        groups_by_env.setdefault(str(group.logs[0].description.get("env", "")), []).append(group)
    partitions = groups_by_env.values() if len(groups_by_env.keys() - {""}) > 1 else [groups]
    return [sentence for partition in partitions for sentence in _compare_with_best(partition)]


def _compare_with_best(groups: Sequence[Group]) -> list[str]:
    """Compare each group with the best, using intervals that hold simultaneously."""
    evaluation_scores = [group.evaluation_scores for group in groups]
    all_scores = training_scores = [group.scores for group in groups]
    metric = " in training" if any(map(len, evaluation_scores)) else ""
    if metric and all(
        len(evaluation) >= len(training)
        for evaluation, training in zip(evaluation_scores, training_scores, strict=True)
    ):
        all_scores, metric = evaluation_scores, " in evaluation"
    named_scores = [(group.name, scores) for group, scores in zip(groups, all_scores, strict=True) if scores]
    if len(named_scores) < 2 or all(len(scores) == 1 for _, scores in named_scores):
        return []
    (best_name, best_scores), *others = sorted(named_scores, key=lambda pair: -np.mean(pair[1]))
    # Apply Bonferroni's correction over all pairs, since the best group was selected from the data.
    confidence, sentences = 1 - (1 - CONFIDENCE) / (len(named_scores) * len(others) / 2), []
    for name, scores in others:
        difference = estimate_mean(best_scores, scores, confidence=confidence)
        if np.isnan(difference.low):
            conclusion = f"It takes {MIN_SEEDS} seeds of each to tell whether that is real."
        elif difference.low > 0:
            conclusion = "The difference is real: it is more than the seeds' luck explains."
        else:
            conclusion = "That could be the seeds' luck, so neither is shown to be better."
        sentences.append(f"{best_name} scored {difference} more than {name}{metric}. {conclusion}")
    return sentences


def _make_group_name(logs: list[Log]) -> str:
    names = {SEED_PATTERN.sub("", log.name).strip("/-_ ") for log in logs}
    if logs[0].group or len(logs) == 1:
        return logs[0].group or logs[0].name
    return (names.pop() or "all seeds") if len(names) == 1 else f"{logs[0].name} and {len(logs) - 1} more"
