"""The loss of REINFORCE, A2C and A3C, which differ in w and N.

    loss = (1/N)·Σₜ [ −wₜ·log π(aₜ|sₜ) − ent_coef·H(π(·|sₜ)) + vf_coef·(Gₜ − V(sₜ))² ]
    Gₜ = rₜ + γ·((1 − λ)·V(sₜ₊₁) + λ·Gₜ₊₁)

w and G count as constants. We bootstrap on truncation, not on termination.
"""

import math

import numpy as np

from rl_plugins.errors import NonFiniteError
from rl_plugins.kernels.jit import any_route, helper, kernel
from rl_plugins.networks.protocols import ActorCritic
from rl_plugins.training.on_policy.batch import RolloutBatch


@kernel
def compute_policy_gradient_loss(
    batch: RolloutBatch, n: float, shift: float, scale: float, ent_coef: float, vf_coef: float
) -> tuple[float, float, float]:
    """Return the sums of the three terms, for w = (advantage − shift)·scale. Fill in `batch.grad`."""
    new, grad = batch.evaluation, batch.grad
    policy_loss = entropy_loss = value_loss = 0.0
    for i, step in enumerate(batch.steps):
        weight, error = (step.advantage - shift) * scale, new.value[i] - step.lambda_return
        policy_loss -= step.valid * weight * new.log_prob[i]
        entropy_loss -= step.valid * new.entropy[i]
        value_loss += step.valid * np.float64(error) ** 2
        grad.log_prob[i] = -step.valid * weight / n
        grad.entropy[i] = -step.valid * ent_coef / n
        grad.value[i] = step.valid * vf_coef * 2 * error / n
    if not math.isfinite(policy_loss + entropy_loss + value_loss):
        raise NonFiniteError("non-finite loss")
    return policy_loss, entropy_loss, value_loss


@any_route
def compute_policy_gradient(
    actor_critic: ActorCritic,
    batch: RolloutBatch,
    n: float,
    shift: float,
    scale: float,
    ent_coef: float,
    vf_coef: float,
) -> tuple[float, float, float]:
    """Run the forward pass, the loss and the backward pass, but not the optimiser's step."""
    actor_critic.evaluate_actions(batch.obs, batch.actions, batch.evaluation)
    losses = compute_policy_gradient_loss(batch, n, shift, scale, ent_coef, vf_coef)
    actor_critic.backward(batch.grad)
    return losses


@kernel
def compute_valid_moments(values: np.ndarray, valid: np.ndarray) -> tuple[float, float, float]:
    """Return the number of valid steps, and the mean and the variance of their `values`."""
    count = total = squares = 0.0
    for i in range(len(values)):
        count += valid[i]
        total += valid[i] * values[i]
    mean = total / max(count, 1)
    for i in range(len(values)):
        squares += valid[i] * (values[i] - mean) ** 2
    return count, mean, squares / max(count, 1)


@helper
def compute_advantage_scaling(
    count: float, mean: float, variance: float, normalize: bool
) -> tuple[float, float]:
    """Return the shift and the scale that standardise advantages with these moments, if `normalize`."""
    if not normalize:
        return 0.0, 1.0
    return mean, 1 / (math.sqrt(variance * count / max(count - 1, 1)) + 1e-8)


@helper
def compute_explained_variance(steps: np.ndarray, advantage_variance: float) -> float:
    """Return 1 − Var(G − V) / Var(G), or NaN if the returns G are constant."""
    return_variance = compute_valid_moments(steps["lambda_return"], steps["valid"])[2]
    return 1 - advantage_variance / return_variance if return_variance else math.nan
