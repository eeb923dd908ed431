"""Activation functions and their derivatives, computed in place on [unit, sample] arrays."""

import numpy as np

from rl_plugins.kernels.jit import helper, reshape_view

LINEAR, RELU, LEAKY_RELU, TANH, ELU, DUELING = range(6)

# A Python 0 or 1 would widen the arithmetic to float64, at half the speed.
ZERO, ONE, NEGATIVE_SLOPE = np.float32(0), np.float32(1), np.float32(0.01)


@helper
def apply_activation(activation: int, y: np.ndarray) -> None:
    flat = reshape_view(y, (y.size,))
    if activation == RELU:
        for i in range(len(flat)):
            # Multiply, because a conditional compiles to masked stores, which are slow on some CPUs.
            flat[i] *= np.float32(flat[i] > 0)
    elif activation == LEAKY_RELU:
        for i in range(len(flat)):
            flat[i] *= NEGATIVE_SLOPE if flat[i] < 0 else ONE
    elif activation == TANH:
        for i in range(len(flat)):
            flat[i] = tanh(flat[i])
    elif activation == ELU:
        for i in range(len(flat)):
            half_tanh = tanh(flat[i] / np.float32(2))  # eˣ − 1 = 2·tanh(x/2) / (1 − tanh(x/2))
            flat[i] = (half_tanh + half_tanh) / (ONE - half_tanh) if flat[i] < 0 else flat[i]
    elif activation == DUELING:  # The first unit is V and the rest are A; they become Q = V + A − mean A.
        for sample in range(y.shape[1]):
            shift = y[0, sample] - _sum_advantages(y, sample) / (len(y) - 1)
            for i in range(1, len(y)):
                y[i, sample] += shift


@helper
def backpropagate_activation(activation: int, y: np.ndarray, grad: np.ndarray) -> None:
    """Convert `grad` in place from ∂loss/∂y, where `y` is the activation's output, to ∂loss/∂input."""
    flat_y, flat_grad = reshape_view(y, (y.size,)), reshape_view(grad, (y.size,))
    if activation == RELU:
        for i in range(len(flat_y)):
            flat_grad[i] *= ONE if flat_y[i] > 0 else ZERO
    elif activation == LEAKY_RELU:
        for i in range(len(flat_y)):
            flat_grad[i] *= ONE if flat_y[i] > 0 else NEGATIVE_SLOPE
    elif activation == TANH:
        for i in range(len(flat_y)):
            flat_grad[i] *= ONE - flat_y[i] * flat_y[i]
    elif activation == ELU:
        for i in range(len(flat_y)):
            flat_grad[i] *= ONE if flat_y[i] > 0 else flat_y[i] + ONE
    elif activation == DUELING:
        for sample in range(y.shape[1]):
            grad[0, sample] = total = _sum_advantages(grad, sample)
            for i in range(1, len(y)):
                grad[i, sample] -= total / (len(y) - 1)


@helper
def _sum_advantages(y: np.ndarray, sample: int) -> np.float32:
    total = ZERO
    for i in range(1, len(y)):
        total += y[i, sample]
    return total


# tanh x ≈ x·P(x²)/Q(x²). The relative error of the fit is 2.2e-8 for |x| ≤ TANH_SATURATION, beyond which
# float32 rounds tanh to ±1. The coefficients are in descending powers.
_NUMERATOR = tuple(map(np.float32, (1.34198244e-08, 2.06612641e-05, 0.00349899616, 0.133839803, 1)))
_DENOMINATOR = tuple(map(np.float32, (7.80473031e-07, 0.000329103852, 0.0258902067, 0.467173018, 1)))
TANH_SATURATION = np.float32(9)


@helper
def tanh(x: np.float32) -> np.float32:
    """Compute tanh to float32 accuracy. numba's version calls libm for each value and cannot vectorise."""
    x = TANH_SATURATION if x > TANH_SATURATION else x  # Unlike min and max, this propagates NaN.
    x = -TANH_SATURATION if x < -TANH_SATURATION else x
    return x * _evaluate_polynomial(_NUMERATOR, x * x) / _evaluate_polynomial(_DENOMINATOR, x * x)


@helper
def _evaluate_polynomial(c: tuple, x: np.float32) -> np.float32:
    return (((c[0] * x + c[1]) * x + c[2]) * x + c[3]) * x + c[4]


@helper
def argmax(x: np.ndarray) -> int:
    """Return the index of the maximum of `x`, or of a NaN. numba's `np.argmax` is slow to compile."""
    max_index = 0
    for i in range(1, len(x)):
        if x[i] > x[max_index] or x[i] != x[i]:
            max_index = i
    return max_index
