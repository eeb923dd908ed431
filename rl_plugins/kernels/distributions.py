"""The distribution π(a|s) that a network's outputs describe: sampling, log π, the entropy H, and gradients.

    softmax    outputs z, for each choice     ∂log π/∂z = onehot(a) − π    ∂H/∂z = −π·(log π + H)
    Bernoulli  outputs z, one for each bit    ∂log π/∂z = a − π            ∂H/∂z = −π·(1 − π)·z
    Gaussian   outputs μ and then log σ       ∂log π/∂μ = u/σ              with u = (a − μ)/σ
                                              ∂log π/∂log σ = u² − 1       ∂H/∂log σ = 1

An illegal choice has z = −∞. The components of an action are independent, so their log π and H are summed.
"""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from rl_plugins.kernels.activations import ONE, ZERO, argmax
from rl_plugins.kernels.jit import helper, inline_helper, kernel
from rl_plugins.kernels.masks import ILLEGAL
from rl_plugins.kernels.rng import sample_uniform
from rl_plugins.spaces.actions import ActionLayout

SOFTMAX, BERNOULLI, GAUSSIAN = range(3)
LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2
# Smaller gradients are set to 0. They would become denormal numbers in the backward pass, which are slow.
MIN_GRADIENT = 1e-25
MIN_LOG_PROB = np.float32(-1e30)  # replaces −∞, because −∞·0 is NaN


class Distribution(NamedTuple):
    """The family and the shape of an action distribution."""

    family: int
    sizes: np.ndarray  # the number of choices for each component of an action
    bounds: np.ndarray
    n_parameters: int  # the number of network outputs that parameterise it

    @classmethod
    def from_space(cls, space: spaces.Space, masked: bool = False) -> Distribution:
        """Describe the distribution for `space`. As in sb3-contrib, a masked bit is a two-way softmax."""
        actions = ActionLayout(space)
        if masked or isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return cls(SOFTMAX, actions.choice_counts, actions.bounds, int(actions.choice_counts.sum()))
        family, parameters_per_component = (GAUSSIAN, 2) if isinstance(space, spaces.Box) else (BERNOULLI, 1)
        return cls(
            family,
            np.ones(actions.width, dtype=np.int64),
            actions.bounds,
            parameters_per_component * actions.width,
        )


class Evaluation(NamedTuple):
    """Arrays of log π(a|s), the entropy of π(·|s) and V(s), or of a loss's gradient with respect to them."""

    log_prob: np.ndarray
    entropy: np.ndarray
    value: np.ndarray

    @classmethod
    def zeros(cls, n: int) -> Evaluation:
        return cls(*np.zeros((3, n), dtype=np.float32))


@kernel
def sample_distribution(
    distribution: Distribution,
    outputs: np.ndarray,
    rng: np.ndarray,
    unclipped: np.ndarray,
    clipped: np.ndarray,
    log_probs: np.ndarray,
    deterministic: bool,
) -> None:
    """Sample an action and its log π for each row of `outputs`. The logits in `outputs` are overwritten.

    If `deterministic`, the action is the mode, and `log_probs` is undefined.
    """
    family, sizes, bounds, _ = distribution
    for i in range(len(outputs)):
        z, start, log_prob = outputs[i], 0, 0.0
        for component, size in enumerate(sizes):
            if family == SOFTMAX:
                logits = z[start : start + size]
                choice, component_log_prob = (
                    (argmax(logits), 0.0) if deterministic else _sample_softmax(logits, rng)
                )
                unclipped[i, component], start = choice, start + size
            elif family == BERNOULLI:
                unclipped[i, component] = (
                    z[component] > 0
                    if deterministic
                    else sample_uniform(rng) < _compute_sigmoid(z[component])
                )
                component_log_prob = unclipped[i, component] * z[component] - _compute_softplus(z[component])
            else:
                log_sigma = z[len(sizes) + component]
                unclipped[i, component] = z[component] + (
                    0.0 if deterministic else math.exp(log_sigma) * _sample_normal(rng)
                )
                component_log_prob = compute_gaussian_log_prob(
                    (unclipped[i, component] - z[component]) / math.exp(np.float64(log_sigma)), log_sigma
                )
            clipped[i, component] = min(
                max(unclipped[i, component], bounds[0, component]), bounds[1, component]
            )
            log_prob += component_log_prob
        log_probs[i] = log_prob


@kernel
def evaluate_distribution(
    distribution: Distribution,
    outputs: np.ndarray,
    actions: np.ndarray,
    out: Evaluation,
    grad_log_prob: np.ndarray,
    grad_entropy: np.ndarray,
) -> None:
    """Fill `out`, and `grad_log_prob` and `grad_entropy` with ∂log π/∂outputs and ∂H/∂outputs."""
    family, sizes, batch_size = distribution.family, distribution.sizes, len(outputs)
    if not (len(actions) == len(out.log_prob) == len(out.entropy) == len(out.value) == batch_size):
        raise ValueError("actions and each array of out must have one row for each observation")
    for i in range(batch_size):
        z, grad_log, grad_h = outputs[i], grad_log_prob[i], grad_entropy[i]
        log_prob, entropy, start = 0.0, 0.0, 0
        for component, size in enumerate(sizes):
            if component >= actions.shape[1] or (family == SOFTMAX and not 0 <= actions[i, component] < size):
                raise ValueError("an action is outside the action space")
            action = actions[i, component]
            if family == SOFTMAX:
                component_log_prob, component_entropy = _evaluate_softmax(
                    z, start, start + size, start + int(action), grad_log, grad_h
                )
                start += size
            elif family == BERNOULLI:
                p, log_normalizer = _compute_sigmoid(z[component]), _compute_softplus(z[component])
                component_log_prob, component_entropy = (
                    action * z[component] - log_normalizer,
                    log_normalizer - p * z[component],
                )
                grad_log[component], grad_h[component] = action - p, -p * (1 - p) * z[component]
            else:
                log_sigma = np.float64(z[len(sizes) + component])
                sigma = math.exp(log_sigma)
                u = (action - z[component]) / sigma
                component_log_prob, component_entropy = (
                    compute_gaussian_log_prob(u, log_sigma),
                    0.5 + log_sigma + LOG_SQRT_TWO_PI,
                )
                grad_log[component], grad_log[len(sizes) + component] = u / sigma, u * u - 1
                grad_h[component], grad_h[len(sizes) + component] = 0, 1
            log_prob, entropy = log_prob + component_log_prob, entropy + component_entropy
        out.log_prob[i], out.entropy[i], out.value[i] = log_prob, entropy, z[len(z) - 1]


@kernel
def backpropagate_evaluation(
    grad: Evaluation, grad_log_prob: np.ndarray, grad_entropy: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with ∂loss/∂outputs, from `grad`, the loss's gradient with respect to the Evaluation."""
    if not (len(grad.log_prob) == len(grad.entropy) == len(grad.value) == len(out)):
        raise ValueError("each array of grad_output must have one entry for each observation")
    for i in range(len(out)):
        for j in range(out.shape[1] - 1):
            total = grad.log_prob[i] * grad_log_prob[i, j] + grad.entropy[i] * grad_entropy[i, j]
            out[i, j] = 0 if abs(total) < MIN_GRADIENT else total
        out[i, out.shape[1] - 1] = grad.value[i]


@inline_helper
def _evaluate_softmax(
    z: np.ndarray, start: int, stop: int, action: int, grad_log: np.ndarray, grad_h: np.ndarray
) -> tuple:
    """Return log π(action) and the entropy of softmax(z[start:stop]), and write their gradients.

    It takes indices because, for a few actions, slicing would take as long as the arithmetic.
    """
    max_logit, total = _compute_exponentials(z, start, stop, grad_log)
    log_normalizer, inverse_total, entropy = max_logit + math.log(total), ONE / total, ZERO
    for i in range(np.uint64(start), np.uint64(stop)):
        entropy -= grad_log[i] * inverse_total * max(z[i] - log_normalizer, MIN_LOG_PROB)
    for i in range(np.uint64(start), np.uint64(stop)):
        p, log_p = grad_log[i] * inverse_total, max(z[i] - log_normalizer, MIN_LOG_PROB)
        grad_log[i], grad_h[i] = -p, -p * (log_p + entropy)
    grad_log[action] += ONE
    return z[action] - log_normalizer, entropy


@helper
def _sample_softmax(z: np.ndarray, rng: np.ndarray) -> tuple[int, float]:
    """Return a sample of softmax(z) and its log π. `z` is overwritten."""
    total = _compute_exponentials(z, 0, len(z), z)[1]
    remainder, choice = sample_uniform(rng) * total - z[0], 0
    while remainder >= 0 and choice < len(z) - 1:
        choice += 1
        remainder -= z[choice]
    while choice and z[choice] == 0:  # Rounding error selected a choice with probability 0.
        choice -= 1
    return choice, float(math.log(z[choice] / total))


@inline_helper
def _compute_exponentials(
    z: np.ndarray, start: int, stop: int, out: np.ndarray
) -> tuple[np.float32, np.float32]:
    """Fill `out[start:stop]` with exp(z − max z), which cannot overflow. Return max z and the sum."""
    max_index, total = start, ONE
    for i in range(start + 1, stop):
        max_index += (i - max_index) * (z[i] > z[max_index])  # A branch would be mispredicted.
    max_logit = z[max_index]
    for other in range(start, stop - 1):  # Skipping exp(0) halves the cost for two choices.
        j = np.uint64(other + (other >= max_index))
        out[j] = ZERO if z[j] == ILLEGAL else math.exp(z[j] - max_logit)
        total += out[j]
    out[max_index] = 1
    return max_logit, total


@helper
def _compute_sigmoid(z: float) -> float:
    return 1 / (1 + math.exp(-np.float64(z)))


@helper
def _compute_softplus(z: float) -> float:
    return max(z, 0) + math.log1p(math.exp(-abs(z)))


@helper
def compute_gaussian_log_prob(u: float, log_sigma: float) -> float:
    """Return the log density of a Gaussian at `u` standard deviations from its mean."""
    return -u * u / 2 - log_sigma - LOG_SQRT_TWO_PI


@helper
def _sample_normal(rng: np.ndarray) -> float:
    """Return a standard normal sample, by the Box–Muller transform (1958)."""
    return math.sqrt(-2 * math.log(1 - sample_uniform(rng))) * math.cos(2 * math.pi * sample_uniform(rng))
