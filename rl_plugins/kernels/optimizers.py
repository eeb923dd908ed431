"""Gradient clipping as in torch's `clip_grad_norm_`, and one step of Adam or RMSprop, on flat arrays."""

import math
from typing import NamedTuple

import numpy as np

from rl_plugins.errors import NonFiniteError
from rl_plugins.kernels.jit import helper, kernel
from rl_plugins.kernels.threads import make_fork_join
from rl_plugins_envs.structs import struct

# The moments of a dead unit decay into denormal numbers, which can be a hundred times slower. Moments below
# MIN_MOMENT are set to zero, which has no effect on a step whose epsilon is at least MIN_EPSILON.
MIN_MOMENT = np.float32(1e-34)
MIN_EPSILON = 1e-10
# Weight decay also makes a dead unit's weights denormal.
MIN_WEIGHT = np.float32(1e-20)
MIN_WEIGHTS_FOR_THREAD = 4096

SETTINGS_DTYPE = np.dtype(
    (
        np.record,
        [
            ("learning_rate", "f8"),
            ("max_norm", "f8"),
            ("epsilon", "f8"),
            ("weight_decay", "f8"),  # the L2 coefficient: weight_decay·weight is added to the gradient
            ("shrink", "f8"),  # the factor of decoupled weight decay
            ("beta1", "f8"),
            ("beta2", "f8"),  # RMSprop's α
            ("rule", "i8"),
            # The index of the weight to update first, or −1. It keeps A3C's workers on different cache lines.
            ("first", "i8"),
        ],
    )
)
ADAM, RMSPROP, TENSORFLOW_RMSPROP = range(3)


@struct
class Optimizer(NamedTuple):
    """The arrays that `step_optimizer` reads and updates."""

    weights: np.ndarray
    moments: np.ndarray  # [moment, weight]
    steps: np.ndarray  # torch keeps a step count for each tensor
    gradient: np.ndarray
    settings: np.ndarray  # one SETTINGS_DTYPE record
    squares: np.ndarray  # scratch space: the sums of squares of the gradient's two halves


@kernel
def step_optimizer(optimizer: Optimizer) -> float:
    """Clip the gradient and update the weights. Return the gradient's norm before clipping."""
    gradient, settings, squares = optimizer.gradient, optimizer.settings[0], optimizer.squares
    middle, is_parallel = len(gradient) // 128 * 64, len(gradient) >= MIN_WEIGHTS_FOR_THREAD
    _sum_both_halves(is_parallel, (gradient[middle:], squares[:1]), (gradient[:middle], squares[1:]))
    norm = math.sqrt(squares[0] + squares[1])
    if not math.isfinite(norm):
        raise NonFiniteError("non-finite gradient of the loss")
    for i in range(len(optimizer.steps)):
        optimizer.steps[i] += 1
    clip_factor = np.float32(min(1.0, settings.max_norm / (norm + 1e-6)))
    # Unsigned, or numba would test each index for being negative, and the loops would not vectorise.
    split, end = np.uint64(middle if settings.first < 0 else settings.first), np.uint64(len(gradient))
    _update_both_halves(
        is_parallel, (optimizer, clip_factor, split, end), (optimizer, clip_factor, np.uint64(0), split)
    )
    return norm


@helper
def _sum_squares(x: np.ndarray, out: np.ndarray) -> None:
    total = np.float32(0)
    for i in range(len(x)):
        total += x[i] * x[i]
    out[0] = total


@helper
def _update_weights(optimizer: Optimizer, clip_factor: np.float32, start: np.uint64, stop: np.uint64) -> None:
    settings = optimizer.settings[0]
    if settings.rule == ADAM:
        _apply_adam(optimizer, settings, clip_factor, start, stop)
    else:
        _apply_rmsprop(optimizer, settings, clip_factor, start, stop)


_sum_both_halves, _update_both_halves = make_fork_join(_sum_squares), make_fork_join(_update_weights)


@helper
def _apply_adam(
    optimizer: Optimizer, settings: np.record, clip_factor: np.float32, start: np.uint64, stop: np.uint64
) -> None:
    """Apply Adam (Kingma and Ba, 2015) to `weights[start:stop]`."""
    weights, gradient, step_count = optimizer.weights, optimizer.gradient, float(optimizer.steps[0])
    mean, square = optimizer.moments[0], optimizer.moments[1]
    step_size = np.float32(settings.learning_rate / (1 - settings.beta1**step_count))
    bias_correction, eps = (
        np.float32(1 / math.sqrt(1 - settings.beta2**step_count)),
        np.float32(settings.epsilon),
    )
    mean_rate, square_rate = np.float32(1 - settings.beta1), np.float32(1 - settings.beta2)
    decay, shrink = np.float32(settings.weight_decay), settings.shrink
    for i in range(start, stop):
        g = _clip_and_regularize(gradient[i], clip_factor, weights[i], decay)
        mean[i] = m = _flush_to_zero(mean[i] + mean_rate * (g - mean[i]))
        square[i] = v = _flush_to_zero(square[i] + square_rate * (g * g - square[i]))
        weights[i] = _decay_weight(weights[i], shrink) - step_size * m / (np.sqrt(v) * bias_correction + eps)


@helper
def _apply_rmsprop(
    optimizer: Optimizer, settings: np.record, clip_factor: np.float32, start: np.uint64, stop: np.uint64
) -> None:
    """Apply RMSprop (Tieleman and Hinton, 2012) to `weights[start:stop]`.

    torch adds ε outside the square root, and TensorFlow inside.
    """
    weights, gradient, square = optimizer.weights, optimizer.gradient, optimizer.moments[0]
    step_size, square_rate = np.float32(settings.learning_rate), np.float32(1 - settings.beta2)
    inner_eps = np.float32(settings.epsilon if settings.rule == TENSORFLOW_RMSPROP else 0)
    outer_eps, decay = np.float32(settings.epsilon) - inner_eps, np.float32(settings.weight_decay)
    for i in range(start, stop):
        g = _clip_and_regularize(gradient[i], clip_factor, weights[i], decay)
        square[i] = v = _flush_to_zero(square[i] + square_rate * (g * g - square[i]))
        weights[i] = _decay_weight(weights[i], 1.0) - step_size * g / (np.sqrt(v + inner_eps) + outer_eps)


@helper
def _clip_and_regularize(
    gradient: np.float32, clip_factor: np.float32, weight: np.float32, weight_decay: np.float32
) -> np.float32:
    return gradient * clip_factor + weight_decay * weight


@helper
def _decay_weight(weight: np.float32, factor: float) -> np.float32:
    return np.float32(0) if abs(weight) < MIN_WEIGHT else weight * np.float32(factor)


@helper
def _flush_to_zero(x: np.float32) -> np.float32:
    return x if abs(x) > MIN_MOMENT else np.float32(0)
