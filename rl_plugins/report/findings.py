"""The rules that detect faults in a log. Each `detect_` rule returns its evidence, or an empty string.

docs/report.md states each rule, and benchmarks/reliability/ measures how often they are right.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rl_plugins.report.advice import get_advice
from rl_plugins.report.curves import ACTION_SHARES, EVALUATION, RETURN, REWARD_SCALE, Log
from rl_plugins.report.progress import Progress, compute_evaluation_progress, compute_training_progress

type Period = tuple[float, float]  # the start and end of a part of a run, as fractions of its timesteps

WHOLE_RUN = (0, 1)
FIRST_TENTH, SECOND_QUARTER, THIRD_QUARTER, LAST_QUARTER = (0, 0.1), (0.25, 0.5), (0.5, 0.75), (0.75, 1)
MIN_RECORDS = 8
VALUE_KEYS = ("td/value", "advantage/baseline", "calibration/predicted")
RETURN_KEYS = (RETURN, EVALUATION)
PREDICTED, REALISED, BIAS = (f"calibration/{name}" for name in ("predicted", "realised", "bias"))
ALLOWANCE, REDUCTION = "calibration/allowance", "advantage/variance_reduction"
REALISED_STD, RETURN_STD, BASELINE = "calibration/realised_std", "advantage/return_std", "advantage/baseline"
ENTROPY, TOP_SHARE = "policy/entropy", "actions/top_share"
# The threshold for a change in return. It is high because the most extreme of several windows is tested.
MIN_Z_SCORE = 5
LARGE_INPUT, LARGE_RETURN = 50, 200


class Finding(NamedTuple):
    """A fault that was detected in one run."""

    run: str
    kind: str
    title: str
    evidence: str
    advice: str
    panel: str  # the key in plots.PANELS of the chart that shows it


def compute_median(log: Log, key: str, period: Period = LAST_QUARTER) -> float:
    """Return the median of `key` over `period`, or NaN, which fails every comparison, if it has no values."""
    if key not in log.curves:
        return np.nan
    steps, values = log.curves[key]
    start, stop = (steps[0] + fraction * (steps[-1] - steps[0]) for fraction in period)
    period_values = values[steps.searchsorted(start) : steps.searchsorted(stop, side="right")]
    return float(np.median(period_values)) if len(period_values) else np.nan


def format_number(number: float) -> str:
    """Format `number` with 3 significant digits, or as an integer from 100 up to 10 million."""
    return (f"{number:,.0f}" if 100 <= abs(number) < 1e7 else f"{number:.3g}").replace("-", "−")


def detect_divergence(log: Log) -> str:
    """Return evidence that the predicted values are not finite, or grow far beyond the returns."""
    key = next(key for key in VALUE_KEYS if key in log.curves)
    steps, values = log.curves[key]
    if not np.isfinite(values[-1]):
        return f"Its predictions were no longer finite at step {steps[np.isfinite(values).argmin()]:,.0f}."
    value, earlier = compute_median(log, key), compute_median(log, key, SECOND_QUARTER)
    reward_scale = compute_median(log, REWARD_SCALE) if log.has_normalized_rewards else 1
    if RETURN in log.curves and reward_scale > 0:
        reference = np.abs(log.curves[RETURN].values).max() / reward_scale
        comparison = f"while its mean return never exceeded {format_number(reference)} in size"
    else:
        reference = 10 * abs(compute_median(log, key, FIRST_TENTH))
        comparison = f"after starting at {format_number(compute_median(log, key, FIRST_TENTH))}"
    # Time limits, entropy bonuses and VecNormalize can all make values legitimately larger than returns.
    predicted, realised = compute_median(log, PREDICTED), compute_median(log, REALISED)
    is_calibrated = abs(realised - predicted) < abs(predicted) / 4
    is_overestimated = realised * np.sign(predicted) < abs(predicted) / 2
    is_growing = abs(value) > (1.5 if is_overestimated else 3) * abs(earlier)
    if abs(value) > 10 * max(1, reference) and is_growing and not is_calibrated:
        return f"Its predictions grew from {format_number(earlier)} to {format_number(value)}, {comparison}."
    return ""


def detect_stalled_critic(log: Log) -> str:
    """Return evidence that the predictions stay far smaller in magnitude than the realised returns."""
    predicted, realised = compute_median(log, PREDICTED), compute_median(log, REALISED)
    # Returns that scatter around 0 are correctly predicted as nearly 0.
    if abs(realised) > max(4 * abs(predicted), compute_median(log, REALISED_STD) / 2):
        return (
            f"Late in the run it still predicted {format_number(predicted)}, where "
            f"{format_number(realised)} followed."
        )
    return ""


def detect_overestimation(log: Log) -> str:
    """Return evidence that the predictions exceed the realised returns in both of the last two quarters."""

    def is_overestimating(period: Period) -> bool:
        realised, std, bias, allowance = (
            compute_median(log, key, period) for key in (REALISED, REALISED_STD, BIAS, ALLOWANCE)
        )
        magnitude = np.hypot(realised, std / 2)
        # The allowance is the critic's own estimate, so it is accepted only if it explains nearly all bias.
        return bias > magnitude / 10 and bias + max(allowance, 0) > magnitude / 4

    if not (is_overestimating(THIRD_QUARTER) and is_overestimating(LAST_QUARTER)):
        return ""
    predicted, realised = compute_median(log, PREDICTED), compute_median(log, REALISED)
    evidence = (
        f"Late in the run it predicted {format_number(predicted)}, where {format_number(realised)} "
        "followed. It was too high in the quarter before as well."
    )
    if abs(allowance := compute_median(log, ALLOWANCE)) > 0:
        evidence += f" That is after allowing {format_number(allowance)} for exploration and entropy."
    if (noise_cost := compute_median(log, "calibration/noise_cost")) > 0:
        evidence += (
            f" The critic attributes {format_number(noise_cost)} to action noise; a run with less noise "
            "would test that."
        )
    return evidence


def detect_idle_baseline(log: Log) -> str:
    """Return evidence that the baseline removes under 5% of the variance in both of the last two quarters."""

    def is_idle(period: Period) -> bool:
        # If every return is the same, there is no variance to remove.
        has_variance = compute_median(log, RETURN_STD, period) > abs(_compute_mean_return(log, period)) / 10
        return has_variance and compute_median(log, REDUCTION, period) < 0.05

    if not (is_idle(THIRD_QUARTER) and is_idle(LAST_QUARTER)):
        return ""
    return_std, advantage_std = compute_median(log, RETURN_STD), compute_median(log, "advantage/std")
    return (
        f"Late in the run the returns had a standard deviation of {format_number(return_std)}, and "
        f"{format_number(advantage_std)} after subtracting the baseline. "
        f"{compute_median(log, 'advantage/positive_share'):.0%} of actions had a positive advantage."
    )


def _compute_mean_return(log: Log, period: Period) -> float:
    """Return the mean of the critic's regression targets, which is the baseline plus the advantage."""
    return compute_median(log, BASELINE, period) + compute_median(log, "advantage/mean", period)


def detect_policy_collapse(log: Log) -> str:
    """Return evidence that one action is chosen in at least 98% of states."""
    if not compute_median(log, TOP_SHARE) >= 0.98:
        return ""
    key = max(
        (key for key in ACTION_SHARES if key in log.curves),
        key=lambda key: compute_median(log, key),
        default="",
    )
    name = key.removeprefix("actions/")
    action = f"action {name}" if name.isdecimal() else f"the {name} action" if name else "one action"
    evidence = f"Late in the run it chose {action} in {compute_median(log, TOP_SHARE):.1%} of states."
    if np.isfinite(entropy := compute_median(log, ENTROPY)):
        first_entropy = log.curves[ENTROPY].values[0]
        evidence += f" Its entropy went from {format_number(first_entropy)} to {format_number(entropy)}."
    return evidence


def detect_return_drop(log: Log) -> str:
    """Return evidence that the return fell significantly, and by over half of its earlier gain."""
    for subject, progress in (
        ("Its evaluation return", compute_evaluation_progress(log)),
        ("Its training return" if EVALUATION in log.curves else "It", compute_training_progress(log)),
    ):
        if progress is None:
            continue
        start, best, end = progress
        is_large = best.mean - end.mean > max(best.mean - start.mean, 0) / 2
        if is_large and best.compute_z_score(end) > MIN_Z_SCORE:
            return (
                f"{subject} began at {format_number(start.mean)}, was at {format_number(best.mean)} by step "
                f"{best.step:,.0f}, and ended at {format_number(end.mean)}."
            )
    return ""


def detect_no_progress(log: Log) -> str:
    """Return evidence that the return did not rise significantly, or is not finite."""
    for key in RETURN_KEYS:
        if key in log.curves and not np.isfinite(last := log.curves[key].values[-1]):
            return f"Its {key} ended at {last}, so a reward was not finite."
    training, evaluation = compute_training_progress(log), compute_evaluation_progress(log)
    if evaluation and evaluation.end.step > evaluation.start.step:
        if _is_evaluation_flat(log, evaluation, training):
            evidence = _describe_small_gain("evaluation return", evaluation)
            if training and training.end.compute_z_score(training.start) > MIN_Z_SCORE:
                evidence += (
                    f" Its training return rose from {format_number(training.start.mean)} to "
                    f"{format_number(training.end.mean)}, which less exploration alone can explain."
                )
            return evidence
        if evaluation.end.compute_z_score(evaluation.start) > MIN_Z_SCORE:
            return ""
    if training is None or training.end.compute_z_score(training.start) > MIN_Z_SCORE:
        return ""
    return _describe_small_gain("training return" if evaluation else "return", training)


def _is_evaluation_flat(log: Log, evaluation: Progress, training: Progress | None) -> bool:
    """Return whether the last evaluations are no better than that of the untrained policy."""
    start, _, end = evaluation
    # EvalCallback's first evaluation comes after some training, when a fast agent may have converged.
    if training and start.step > log.curves[RETURN].steps[0]:
        return False
    training_gain = abs(training.end.mean - training.start.mean) if training else 0
    if end.mean - start.mean <= min(training_gain / 10, max(abs(start.mean), abs(end.mean)) / 5):
        return True
    returns = log.curves[EVALUATION].values
    is_within_noise = np.isfinite(end.error) and end.compute_z_score(start) < 2
    return bool(is_within_noise and returns[len(returns) // 2 :].min() <= start.mean)


def _describe_small_gain(metric: str, progress: Progress) -> str:
    start, end = progress.start.mean, progress.end.mean
    caveat = (
        ", a gain that could be chance" if format_number(end) != format_number(start) and end > start else ""
    )
    return f"Its {metric} began at {format_number(start)} and ended at {format_number(end)}{caveat}."


def describe_likely_cause(log: Log) -> str:
    """Return a prefix for the first advice if the env's observations or returns are too large, else ""."""
    causes = []
    if (largest_input := compute_median(log, "policy/largest_input", WHOLE_RUN)) >= LARGE_INPUT:
        causes.append(f"the network's inputs reach {format_number(largest_input)}")
    # At the start, before any divergence, this is the magnitude of the critic's targets.
    magnitude = np.hypot(_compute_mean_return(log, FIRST_TENTH), compute_median(log, RETURN_STD, FIRST_TENTH))
    if magnitude >= LARGE_RETURN and not abs(compute_median(log, BASELINE, FIRST_TENTH)) > magnitude / 2:
        causes.append(f"the returns are about {format_number(magnitude)} in size")
    if not causes:
        return ""
    return (
        f"The likeliest cause is that {' and '.join(causes)}, where a network needs numbers near 1. Train "
        "with `normalize=True` or `--normalize`, or for SB3's agents with VecNormalize. If that does not "
        "help: "
    )


class FindingRule(NamedTuple):
    """The test for one kind of finding, and the data that it needs."""

    detect: Callable[[Log], str]  # returns the evidence, or "" if there is none
    title: str
    panel: str
    keys: tuple[str, ...]  # The log needs any one of these.
    source: str  # what logs those keys
    min_records: int = MIN_RECORDS
    superseded_by: tuple[str, ...] = ()  # kinds of finding that also trigger this rule, and so suppress it


EPISODES, CALIBRATION = "episodes that end", "CalibrationCallback"
# Causes precede their effects.
RULES = {
    "diverging": FindingRule(
        detect_divergence, "The values are diverging", "values", VALUE_KEYS, "TDErrorCallback"
    ),
    "policy collapsed": FindingRule(
        detect_policy_collapse,
        "The policy has collapsed to one action",
        "actions",
        (TOP_SHARE,),
        "AdvantageCallback",
        min_records=4,
    ),
    "return fell": FindingRule(
        detect_return_drop, "The return fell", "return", RETURN_KEYS, EPISODES, min_records=2
    ),
    "no progress": FindingRule(
        detect_no_progress,
        "The return has not improved",
        "return",
        RETURN_KEYS,
        EPISODES,
        min_records=2,
        superseded_by=("return fell",),
    ),
    "not learning": FindingRule(
        detect_stalled_critic,
        "The critic is not learning",
        "calibration",
        (BIAS,),
        CALIBRATION,
        superseded_by=("diverging",),
    ),
    "overestimation": FindingRule(
        detect_overestimation,
        "The critic overestimates",
        "calibration",
        (BIAS,),
        CALIBRATION,
        superseded_by=("diverging", "not learning"),
    ),
    "idle baseline": FindingRule(
        detect_idle_baseline,
        "The baseline removes no variance",
        "reduction",
        (REDUCTION,),
        "AdvantageCallback",
        superseded_by=("diverging",),
    ),
}


def detect_findings(log: Log) -> list[Finding]:
    """Apply every rule that `log` has enough records for, and return the findings in the order of RULES."""
    findings: dict[str, Finding] = {}
    if log.error:
        evidence = f"It stopped near step {log.steps:,.0f}, with {log.error}"
        findings["crashed"] = Finding(
            log.name, "crashed", "The run crashed", evidence, get_advice("crashed", log), "return"
        )
    with np.errstate(all="ignore"):
        cause = describe_likely_cause(log)
        for kind, rule in RULES.items():
            if _count_records(rule, log) < rule.min_records or findings.keys() & rule.superseded_by:
                continue
            if not (evidence := rule.detect(log)):
                continue
            if log.has_normalized_rewards and rule.keys not in (RETURN_KEYS, (TOP_SHARE,)):
                evidence += " These numbers are in normalised reward units."
            advice = get_advice(kind, log)
            if cause:
                advice, cause = cause + advice[0].lower() + advice[1:], ""
            has_only_calibration = kind == "diverging" and log.curves.keys().isdisjoint(VALUE_KEYS[:2])
            panel = "calibration" if has_only_calibration else rule.panel
            findings[kind] = Finding(log.name, kind, rule.title, evidence, advice, panel)
    return list(findings.values())


def describe_skipped_checks(log: Log) -> list[str]:
    """Return notes on the rules that `log` has too few records for, and on an unfinished run."""
    kinds_by_reason: dict[str, list[str]] = {}
    for kind, rule in RULES.items():
        if (count := _count_records(rule, log)) < rule.min_records:
            too_short = f"the run is too short, with {count} of the {rule.min_records} records needed"
            kinds_by_reason.setdefault(
                too_short if count else f"the log has nothing from {rule.source}", []
            ).append(kind)
    notes = [f"Not checked for {', '.join(kinds)}: {reason}." for reason, kinds in kinds_by_reason.items()]
    planned_steps = log.description.get("steps")
    if isinstance(planned_steps, int) and log.steps < 0.99 * planned_steps and not log.error:
        notes.append(
            f"It has taken {log.steps:,.0f} of its {planned_steps:,} steps: it was stopped, or is still "
            "running."
        )
    return notes


def _count_records(rule: FindingRule, log: Log) -> int:
    """Return the number of records for `rule`. A non-finite last value counts as enough."""
    curves = [log.curves[key].values for key in rule.keys if key in log.curves]
    return max((len(values) if np.isfinite(values[-1]) else rule.min_records for values in curves), default=0)
