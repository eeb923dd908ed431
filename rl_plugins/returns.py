"""TD targets, TD errors and returns, as pure functions of numbers or arrays.

Time is the first axis. A terminal step has a discount of 0. A step that is truncated by a time limit keeps
the discount γ, because its next state is not terminal.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def td_target(reward: Any, discount: Any, next_value: Any) -> Any:
    """Return the TD target y = r + γ·V(s′)."""
    # The 1.0 makes Python lists an error: with a discount of 1 they would be concatenated, not added.
    return reward + 1.0 * discount * next_value


def td_error(value: Any, reward: Any, discount: Any, next_value: Any) -> Any:
    """Return the TD error δ = r + γ·V(s′) − V(s), which is positive if `value` is below the target."""
    return td_target(reward, discount, next_value) - value


def n_step_return(rewards: Any, discounts: Any, last_value: Any) -> Any:
    """Return r₀ + γ₀·(r₁ + γ₁·(… + γₙ₋₁·V(sₙ))), where n is `len(rewards)` and V(sₙ) is `last_value`."""
    if len(rewards) != len(discounts):
        raise ValueError("rewards and discounts must have the same number of steps")
    value = last_value
    for t in range(len(rewards) - 1, -1, -1):
        value = td_target(rewards[t], discounts[t], value)
    return value


def lambda_returns(
    rewards: ArrayLike,
    discounts: ArrayLike,
    next_values: ArrayLike,
    lam: float,
    truncated: ArrayLike = False,
) -> np.ndarray:
    """Return Gₜ = rₜ + γₜ·((1 − λ)·V(sₜ₊₁) + λ·Gₜ₊₁) for every step, where λ is `lam`.

    λ = 0 gives the TD targets and λ = 1 the Monte Carlo returns; Gₜ − V(sₜ) is GAE. The last step, and any
    that is `truncated`, has no Gₜ₊₁ and bootstraps from V(sₜ₊₁) alone.
    """
    if not 0 <= lam <= 1:
        raise ValueError(f"lam must be from 0 to 1, not {lam!r}")
    rewards = np.asarray(rewards)
    shapes = {"discounts": np.shape(discounts), "next_values": np.shape(next_values)}
    for name, shape in (shapes | {"truncated": np.shape(truncated)}).items():
        if shape not in ((), rewards.shape):
            raise ValueError(
                f"{name} has shape {shape}; expected a scalar or the shape of rewards, {rewards.shape}"
            )
    lams = np.where(truncated, 0.0, np.full(rewards.shape, lam))
    lams[-1:] = 0
    returns = compute_discounted_sums(
        *compute_lambda_terms(rewards, np.asarray(discounts), np.asarray(next_values), lams)
    )
    return returns.astype(np.result_type(rewards, np.float32))


def compute_lambda_terms(reward: Any, discount: Any, next_value: Any, lam: Any) -> tuple[Any, Any]:
    """Return (x, c) of the λ-return's recursion, Gₜ = x + c·Gₜ₊₁."""
    return td_target(reward, discount, (1 - lam) * next_value), discount * lam


def compute_discounted_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Return Sₜ = xₜ + γₜ·Sₜ₊₁ for every step, where x is `terms` and S is 0 after the last step."""
    sums, discounts, stride = terms.astype(float), discounts.astype(float), 1
    # Each pass doubles the number of steps summed, so a thousand steps take ten passes and no long loop.
    while discounts[:-stride].any():
        sums[:-stride] += discounts[:-stride] * sums[stride:]
        discounts[:-stride] *= discounts[stride:]
        stride *= 2
    return sums
