"""Episodes of an env with Discrete observations and actions, as transitions between table indices."""

from collections.abc import Callable, Iterator

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import ArrayLike

from rl_plugins_envs import checks

type Transition = tuple[int, int, float, float, int]  # state, action, reward, discount, next state
type ActionSelector = Callable[[int, np.random.Generator], int]


def generate_episodes(
    env: gym.Env, select_action: ActionSelector, episodes: int, gamma: float, seed: int | None
) -> Iterator[Iterator[Transition]]:
    """Yield `episodes` iterators over transitions, whose discount is `gamma`, or 0 at a termination.

    Each step is taken only when it is read, so `select_action` sees every update made before it.
    """
    gamma = checks.validate_number("gamma", gamma, 0, 1)
    # With the env's own seed, the actions would use the same random numbers as the env's noise.
    rng = np.random.default_rng(seed).spawn(1)[0]
    first_state, first_action = (int(space.start) for space in _get_discrete_spaces(env))

    def generate_transitions(state: int) -> Iterator[Transition]:
        terminated = truncated = False
        while not (terminated or truncated):
            action = select_action(state, rng)
            obs, reward, terminated, truncated, _ = env.step(first_action + action)
            yield state, action, float(reward), 0.0 if terminated else gamma, obs - first_state
            state = obs - first_state

    for index in range(checks.validate_int("episodes", episodes)):
        yield generate_transitions(env.reset(seed=seed if index == 0 else None)[0] - first_state)


def make_policy_sampler(env: gym.Env, policy: ArrayLike) -> ActionSelector:
    """Return a function that samples from `policy`, a [state, action] table of probabilities.

    A row is validated when its state is visited, so the rows of terminal states may hold anything.
    """
    probabilities, expected_shape = np.asarray(policy, dtype=float), get_table_shape(env)
    if probabilities.shape != expected_shape:
        raise ValueError(
            f"policy has shape {probabilities.shape}; expected [state, action] probabilities of shape "
            f"{expected_shape}"
        )
    cumulative = probabilities.cumsum(axis=1)
    is_valid = (probabilities >= 0).all(axis=1) & (np.abs(cumulative[:, -1] - 1) <= 1e-5)

    def sample_action(state: int, rng: np.random.Generator) -> int:
        if not is_valid[state]:
            raise ValueError(
                f"row {state} of policy is {probabilities[state].tolist()}; expected probabilities that "
                "sum to 1"
            )
        return int(cumulative[state].searchsorted(rng.random() * cumulative[state, -1], side="right"))

    return sample_action


def get_table_shape(env: gym.Env) -> tuple[int, int]:
    """Return the numbers of states and of actions."""
    observation_space, action_space = _get_discrete_spaces(env)
    return int(observation_space.n), int(action_space.n)


def _get_discrete_spaces(env: gym.Env) -> tuple[Discrete, Discrete]:
    observation_space, action_space = env.observation_space, env.action_space
    if not (isinstance(observation_space, Discrete) and isinstance(action_space, Discrete)):
        raise ValueError(
            f"env has observation space {observation_space} and action space {action_space}; expected both "
            "to be Discrete"
        )
    return observation_space, action_space
