"""A car too weak to drive straight up the hill (Moore, 1990). The state is its position and velocity."""

import math

import numpy as np
from gymnasium import spaces

from rl_plugins_envs.compiled.dynamics import Dynamics, Params

MIN_POSITION, MAX_POSITION, GOAL_POSITION, MAX_SPEED = -1.2, 0.6, 0.5, 0.07


def reset(state: np.ndarray, params: Params, rng: np.random.Generator) -> None:
    state[0] = rng.uniform(-0.6, -0.4)


def step(state: np.ndarray, action: int, params: Params, rng: np.random.Generator) -> tuple[float, bool]:
    velocity = state[1] + (action - 1) * params.force - params.gravity * math.cos(3 * state[0])
    velocity = min(max(velocity, -MAX_SPEED), MAX_SPEED)
    state[0] = min(max(state[0] + velocity, MIN_POSITION), MAX_POSITION)
    state[1] = max(velocity, 0.0) if state[0] == MIN_POSITION else velocity  # an inelastic collision
    return -1.0, state[0] >= GOAL_POSITION and state[1] >= 0


_OBSERVATION_SPACE = spaces.Box(
    np.array([MIN_POSITION, -MAX_SPEED], np.float32), np.array([MAX_POSITION, MAX_SPEED], np.float32)
)
DYNAMICS = Dynamics(
    reset, step, _OBSERVATION_SPACE, spaces.Discrete(3), params={"force": 0.001, "gravity": 0.0025}
)
