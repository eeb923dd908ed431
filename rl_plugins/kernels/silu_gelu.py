"""SiLU and GELU for the compiled route. Their derivative needs the input, so each is a separate layer.

    y = x·g        g = (1 + tanh(x·P(x²))) / 2

P is ½ for SiLU. For GELU it is fitted so that the gate g is the normal CDF to within 7e-8.
"""

import numpy as np

from rl_plugins.kernels.activations import ONE, TANH_SATURATION, ZERO, tanh
from rl_plugins.kernels.jit import inline_helper, kernel, reshape_view

SILU, GELU = range(2)
HALF = np.float32(0.5)
# In descending powers. The fit is valid up to x² = MAX_FITTED_SQUARE, where g has reached 0 or 1.
_LEADING_COEFFICIENTS = (
    1.80794325e-9,
    -1.33589828e-7,
    3.97228441e-6,
    -5.5272508e-5,
    -3.29710759e-5,
    0.0363339313,
)
_GELU_COEFFICIENTS = tuple(map(np.float32, (*_LEADING_COEFFICIENTS, 0.797884486)))
MAX_FITTED_SQUARE = np.float32(36)


@kernel
def apply_silu_gelu(activation: int, x: np.ndarray, y: np.ndarray) -> None:
    flat_x, flat_y = reshape_view(x, (x.size,)), reshape_view(y, (x.size,))
    for i in range(len(flat_x)):
        flat_y[i] = flat_x[i] * _compute_gate(activation, flat_x[i])[0]


@kernel
def backpropagate_silu_gelu(activation: int, x: np.ndarray, grad_y: np.ndarray, grad_x: np.ndarray) -> None:
    flat_x = reshape_view(x, (x.size,))
    flat_grad_y, flat_grad_x = reshape_view(grad_y, (x.size,)), reshape_view(grad_x, (x.size,))
    for i in range(len(flat_x)):
        gate, derivative = _compute_gate(activation, flat_x[i])
        flat_grad_x[i] = flat_grad_y[i] * (gate + flat_x[i] * derivative)


@inline_helper
def _compute_gate(activation: int, x: np.float32) -> tuple[np.float32, np.float32]:
    """Return the gate g(x) and its derivative."""
    square, p, p_derivative = min(x * x, MAX_FITTED_SQUARE), HALF, ZERO
    if activation == GELU:
        p = ZERO
        for i in range(len(_GELU_COEFFICIENTS)):
            p, p_derivative = p * square + _GELU_COEFFICIENTS[i], p_derivative * square + p
    u = x * p
    # Saturate to exactly ±1, or the rounding error of tanh would be multiplied by an unbounded x.
    t = tanh(u)
    t = np.copysign(ONE, t) if abs(u) >= TANH_SATURATION else t
    return HALF + HALF * t, HALF * (ONE - t * t) * (p + (square + square) * p_derivative)
