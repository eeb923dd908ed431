"""Two hanging links, with a motor at the joint between them (Sutton, 1996). The state is θ₁, θ₂, θ̇₁ and θ̇₂.

Each link has a mass, a length and a moment of inertia of 1, and its centre of mass halfway along.
"""

import math

import numpy as np
from gymnasium import spaces

from rl_plugins_envs.compiled.dynamics import Dynamics, Params

type StateDerivative = tuple[float, float, float, float]
MAX_ANGULAR_VELOCITIES = 4 * math.pi, 9 * math.pi


def reset(state: np.ndarray, params: Params, rng: np.random.Generator) -> None:
    for i in range(4):
        state[i] = np.float32(rng.uniform(-0.1, 0.1))


def step(state: np.ndarray, action: int, params: Params, rng: np.random.Generator) -> tuple[float, bool]:
    """Integrate the state over `params.dt`, with one fourth-order Runge–Kutta step."""
    dt, torque = params.dt, action - 1.0
    k1 = _compute_derivative(state, (0.0, 0.0, 0.0, 0.0), 0.0, torque, params.gravity)
    k2 = _compute_derivative(state, k1, dt / 2, torque, params.gravity)
    k3 = _compute_derivative(state, k2, dt / 2, torque, params.gravity)
    k4 = _compute_derivative(state, k3, dt, torque, params.gravity)
    for i in range(4):
        state[i] += dt / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i])
    for i in range(2):
        state[i] = (state[i] + math.pi) % math.tau - math.pi
        state[2 + i] = min(max(state[2 + i], -MAX_ANGULAR_VELOCITIES[i]), MAX_ANGULAR_VELOCITIES[i])
    terminated = -math.cos(state[0]) - math.cos(state[0] + state[1]) > 1
    return 0.0 if terminated else -1.0, terminated


def observe(state: np.ndarray, params: Params, obs: np.ndarray) -> None:
    for i in range(2):
        obs[2 * i], obs[2 * i + 1], obs[4 + i] = math.cos(state[i]), math.sin(state[i]), state[2 + i]


def _compute_derivative(
    state: np.ndarray, k: StateDerivative, dt: float, torque: float, gravity: float
) -> StateDerivative:
    """Return the derivative at `state + dt·k`, by solving M·θ̈ = (0, torque) − forces."""
    theta_1, theta_2 = state[0] + dt * k[0], state[1] + dt * k[1]
    omega_1, omega_2 = state[2] + dt * k[2], state[3] + dt * k[3]
    sin, cos = math.sin(theta_2), math.cos(theta_2)
    m_11, m_12, m_22 = 3.5 + cos, 1.25 + cos / 2, 1.25
    gravity_term = gravity / 2 * math.sin(theta_1 + theta_2)
    force_1 = 1.5 * gravity * math.sin(theta_1) + gravity_term - sin * omega_2 * (omega_1 + omega_2 / 2)
    force_2 = gravity_term + sin * omega_1 * omega_1 / 2
    alpha_2 = (torque - force_2 + m_12 / m_11 * force_1) / (m_22 - m_12 * m_12 / m_11)
    return omega_1, omega_2, -(m_12 * alpha_2 + force_1) / m_11, alpha_2


_HIGH = np.array([1, 1, 1, 1, *MAX_ANGULAR_VELOCITIES], np.float32)
_SPACES = spaces.Box(-_HIGH, _HIGH), spaces.Discrete(3)
DYNAMICS = Dynamics(reset, step, *_SPACES, 4, observe, params={"gravity": 9.8, "dt": 0.2})
