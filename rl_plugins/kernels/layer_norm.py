"""Layer normalisation (Ba et al., 2016) for the compiled route, on [unit, sample] arrays.

x̂ = (x − mean) / √(variance + ε),  y = gain·x̂ + bias        mean and variance are over the units
"""

import numpy as np

from rl_plugins.kernels.activations import ONE, ZERO
from rl_plugins.kernels.jit import helper, kernel

EPSILON = 1e-5  # torch's default
SCRATCH_ROWS = 4


@kernel
def apply_layer_norm(
    gain: np.ndarray, bias: np.ndarray, x: np.ndarray, y: np.ndarray, scratch: np.ndarray
) -> None:
    mean, inverse_std = scratch[0], scratch[1]
    _compute_moments(x, mean, inverse_std)
    for i in range(len(x)):
        unit_gain, unit_bias = gain[i], bias[i]
        for sample in range(x.shape[1]):
            y[i, sample] = unit_gain * (x[i, sample] - mean[sample]) * inverse_std[sample] + unit_bias


@kernel
def backpropagate_layer_norm(
    gain: np.ndarray,
    x: np.ndarray,
    grad_y: np.ndarray,
    grad_gain: np.ndarray,
    grad_x: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Fill `grad_gain` and `grad_x` from `grad_y`.

    With d = gain·∂loss/∂y:  ∂loss/∂x = (d − mean d − x̂·mean(d·x̂)) / √(variance + ε)
    """
    mean, inverse_std, mean_d, mean_d_x_hat = scratch[0], scratch[1], scratch[2], scratch[3]
    _compute_moments(x, mean, inverse_std)
    scratch[2:].fill(0)
    for i in range(len(x)):
        scaled_gain, total = gain[i] / np.float32(len(x)), ZERO
        for sample in range(x.shape[1]):
            grad_x[i, sample] = x_hat = (x[i, sample] - mean[sample]) * inverse_std[sample]
            total += grad_y[i, sample] * x_hat
            mean_d[sample] += scaled_gain * grad_y[i, sample]
            mean_d_x_hat[sample] += scaled_gain * grad_y[i, sample] * x_hat
        grad_gain[i] = total
    for i in range(len(x)):
        unit_gain = gain[i]
        for sample in range(x.shape[1]):
            d, x_hat = unit_gain * grad_y[i, sample], grad_x[i, sample]
            grad_x[i, sample] = (d - mean_d[sample] - x_hat * mean_d_x_hat[sample]) * inverse_std[sample]


@helper
def _compute_moments(x: np.ndarray, mean: np.ndarray, inverse_std: np.ndarray) -> None:
    """Fill `mean` and `inverse_std`, which is 1 / √(variance + ε), for each sample of `x`."""
    unit_count = np.float32(len(x))
    mean.fill(0)
    inverse_std.fill(0)
    for i in range(len(x)):
        for sample in range(x.shape[1]):
            mean[sample] += x[i, sample]
    for sample in range(x.shape[1]):
        mean[sample] /= unit_count
    for i in range(len(x)):
        for sample in range(x.shape[1]):
            deviation = x[i, sample] - mean[sample]
            inverse_std[sample] += deviation * deviation
    for sample in range(x.shape[1]):
        inverse_std[sample] = ONE / np.sqrt(inverse_std[sample] / unit_count + np.float32(EPSILON))
