"""A rod on a pivot, to be swung upright by a weak motor. The state is θ, from the top, and θ̇.

θ̈ = 3g/(2l)·sin θ + 3u/(ml²)        reward = −(θ² + 0.1·θ̇² + 0.001·u²)
"""

import math

import numpy as np
from gymnasium import spaces

from rl_plugins_envs.compiled.dynamics import Dynamics, Params

MAX_ANGULAR_VELOCITY, MAX_TORQUE = 8.0, 2.0


def reset(state: np.ndarray, params: Params, rng: np.random.Generator) -> None:
    state[0] = rng.uniform(-math.pi, math.pi)
    state[1] = rng.uniform(-1.0, 1.0)


def step(
    state: np.ndarray, action: np.ndarray, params: Params, rng: np.random.Generator
) -> tuple[float, bool]:
    """Advance by `params.dt`. `omega` and `alpha` are the angular velocity and acceleration."""
    angle, omega, torque = state[0], state[1], min(max(action[0], -MAX_TORQUE), MAX_TORQUE)
    alpha = 3 / params.length * (params.g / 2 * math.sin(angle) + torque / (params.mass * params.length))
    state[1] = min(max(omega + params.dt * alpha, -MAX_ANGULAR_VELOCITY), MAX_ANGULAR_VELOCITY)
    state[0] = angle + params.dt * state[1]
    wrapped_angle = (angle + math.pi) % math.tau - math.pi
    return -(wrapped_angle * wrapped_angle + 0.1 * omega * omega + 0.001 * torque * torque), False


def observe(state: np.ndarray, params: Params, obs: np.ndarray) -> None:
    obs[0], obs[1], obs[2] = math.cos(state[0]), math.sin(state[0]), state[1]


_HIGH = np.array([1, 1, MAX_ANGULAR_VELOCITY], np.float32)
_SPACES = spaces.Box(-_HIGH, _HIGH), spaces.Box(-MAX_TORQUE, MAX_TORQUE, (1,))
DYNAMICS = Dynamics(
    reset, step, *_SPACES, 2, observe, params={"g": 10.0, "mass": 1.0, "length": 1.0, "dt": 0.05}
)
