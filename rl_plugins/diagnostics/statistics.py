"""The logged metrics, as pure functions of arrays. docs/diagnostics.md defines each."""

from typing import NamedTuple

import numpy as np

from rl_plugins.returns import compute_discounted_sums

MAX_ACTION_SHARES = 20  # With more actions, only the most frequent one's share is logged.


class Estimates(NamedTuple):
    """A critic's predictions for a batch of steps, and the algorithm's targets for them."""

    values: np.ndarray  # [step, critic]
    targets: np.ndarray  # the TD target
    baselines: np.ndarray
    returns: np.ndarray  # the critic's regression target
    actions: np.ndarray | None = None  # the first entry of each. Off-policy, of the current policy.
    log_probs: np.ndarray | None = None  # of samples from the policy


class Segment(NamedTuple):
    """Consecutive steps, with each field [time, env]. Each env's last step is terminated or truncated."""

    predicted: np.ndarray
    rewards: np.ndarray
    allowances: np.ndarray  # see StepValues
    noise_costs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray  # the episode did not terminate, but its later steps are unknown
    bootstrap_values: np.ndarray  # γ·V(s′), wherever the segment may be truncated
    first: np.ndarray  # 1 for the first step of an episode
    valid: np.ndarray  # 0 for a step that only reset the env


class MetricRecord(NamedTuple):
    """One callback's scalar metrics by log key, and the samples that they summarise."""

    metrics: dict[str, float]
    samples: np.ndarray  # for a histogram


def summarize_td_errors(estimates: Estimates) -> MetricRecord:
    errors = (estimates.targets[:, None] - estimates.values).ravel()
    metrics = {
        "td/error_mean": errors.mean(),
        "td/error_abs": np.abs(errors).mean(),
        "td/error_std": errors.std(),
        "td/value": estimates.values.mean(),
        "td/target": estimates.targets.mean(),
    }
    return MetricRecord(metrics, errors)


def summarize_advantages(estimates: Estimates) -> MetricRecord:
    advantages = estimates.returns - estimates.baselines
    return_variance, advantage_variance = estimates.returns.var(), advantages.var()
    metrics = {
        "advantage/mean": advantages.mean(),
        "advantage/std": advantage_variance**0.5,
        "advantage/baseline": estimates.baselines.mean(),
        "advantage/positive_share": np.count_nonzero(advantages > 0) / len(advantages),
        "advantage/return_std": return_variance**0.5,
        "advantage/variance_reduction": 1 - advantage_variance / return_variance if return_variance else 0.0,
    }
    return MetricRecord(metrics, advantages)


def summarize_policy(estimates: Estimates, low: float, high: float, is_continuous: bool) -> dict[str, float]:
    """Return the entropy and the action shares.

    `low` and `high` are the bounds of the action's first entry, in the units of `estimates.actions`.
    """
    metrics, actions = {}, estimates.actions
    if estimates.log_probs is not None:
        metrics["policy/entropy"] = 0.0 - estimates.log_probs.mean()
    if actions is not None and is_continuous:
        margin = (high - low) / 200  # A squashed action only approaches its bound.
        lowest, highest = np.mean(actions <= low + margin), np.mean(actions >= high - margin)
        metrics |= {
            "actions/lowest": lowest,
            "actions/between": 1 - lowest - highest,
            "actions/highest": highest,
        }
        metrics["actions/top_share"] = max(lowest, highest)
    elif actions is not None and high > low:
        shares = np.bincount(actions.astype(int), minlength=int(high) + 1) / len(actions)
        metrics |= {
            f"actions/{action}": share
            for action, share in enumerate(shares if len(shares) <= MAX_ACTION_SHARES else [])
        }
        metrics["actions/top_share"] = shares.max()
    return metrics


def summarize_calibration(steps: Segment, gamma: float) -> MetricRecord:
    """Compare each prediction in `steps` with the discounted return that followed it.

    If an episode is truncated k steps later, the return bootstraps from the critic under test. That value is
    therefore corrected by the bias that is being measured:

        realised = discounted rewards + γᵏ·(V(sₖ) − bias),    bias = mean of (predicted − realised)
    """
    truncated = steps.truncated > 0
    truncated[-1] = steps.terminated[-1] == 0
    discounts = np.where(truncated | (steps.terminated > 0), 0.0, gamma)
    valid = steps.valid > 0

    def sum_discounted(terms: np.ndarray) -> np.ndarray:
        return (compute_discounted_sums(terms, discounts) if terms.any() else terms)[valid]

    returns, bootstrap_weights = (
        sum_discounted(steps.rewards + np.where(truncated, steps.bootstrap_values, 0)),
        sum_discounted(gamma * truncated),
    )
    # Q(s, a) is conditioned on its own action, so these terms start at the next step.
    allowances, noise_costs = (
        sum_discounted(discounts * np.roll(terms, -1, axis=0))
        for terms in (steps.allowances, steps.noise_costs)
    )
    predicted, is_first = steps.predicted[valid], steps.first[valid] > 0

    observed_share = 1 - bootstrap_weights.mean()
    metrics = {"calibration/predicted": predicted.mean(), "calibration/bootstrapped": 1 - observed_share}
    if not observed_share:  # With γ = 1 and no termination, the bias cannot be determined.
        return MetricRecord(metrics, predicted[:0])
    bias = (predicted - returns - allowances).mean() / observed_share
    realised = returns + allowances - bootstrap_weights * bias
    errors = predicted - realised
    metrics |= {
        "calibration/realised": realised.mean(),
        "calibration/bias": bias,
        "calibration/error_std": errors.std(),
        "calibration/realised_std": realised.std(),
        "calibration/allowance": allowances.mean() / observed_share,
    }
    if noise_costs.any():
        metrics["calibration/noise_cost"] = noise_costs.mean() / observed_share
    if is_first.any():
        metrics["calibration/start_predicted"] = predicted[is_first].mean()
        metrics["calibration/start_realised"] = realised[is_first].mean()
    return MetricRecord(metrics, errors)
