"""A pole on a cart (Barto, Sutton and Anderson, 1983), by Euler's method. The state is x, ẋ, θ and θ̇."""

import math

import numpy as np
from gymnasium import spaces

from rl_plugins_envs.compiled.dynamics import Dynamics, Params

MAX_POSITION, MAX_ANGLE = 2.4, math.radians(12)


def reset(state: np.ndarray, params: Params, rng: np.random.Generator) -> None:
    for i in range(4):
        state[i] = rng.uniform(-0.05, 0.05)


def step(state: np.ndarray, action: int, params: Params, rng: np.random.Generator) -> tuple[float, bool]:
    """Advance by `params.dt`. `omega` and `alpha` are the pole's angular velocity and acceleration."""
    x, velocity, angle, omega = state[0], state[1], state[2], state[3]
    sin, cos, mass = math.sin(angle), math.cos(angle), params.cart_mass + params.pole_mass
    mass_ratio, length = params.pole_mass / mass, params.half_length
    base_acceleration = params.force * (2 * action - 1) / mass + mass_ratio * length * omega * omega * sin
    alpha = (params.gravity * sin - cos * base_acceleration) / (length * (4 / 3 - mass_ratio * cos * cos))
    acceleration = base_acceleration - mass_ratio * length * alpha * cos
    state[0], state[1] = x + params.dt * velocity, velocity + params.dt * acceleration
    state[2], state[3] = angle + params.dt * omega, omega + params.dt * alpha
    return 1.0, abs(state[0]) > MAX_POSITION or abs(state[2]) > MAX_ANGLE


_HIGH = np.array([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)
_PARAMS = {"gravity": 9.8, "cart_mass": 1.0, "pole_mass": 0.1, "half_length": 0.5, "force": 10.0, "dt": 0.02}
DYNAMICS = Dynamics(reset, step, spaces.Box(-_HIGH, _HIGH), spaces.Discrete(2), params=_PARAMS)
