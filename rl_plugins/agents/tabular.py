"""Tabular methods, for envs with Discrete observations and actions.

    TD(0)         V(s)    ← V(s)    + α·(r + γ·V(s′) − V(s))                after every step
    Monte Carlo   V(s)    ← V(s)    + α·(G − V(s))                          after the episode
    Q-learning    Q(s, a) ← Q(s, a) + α·(r + γ·maxₐ′ Q(s′, a′) − Q(s, a))   after every step

Sutton and Barto, "Reinforcement Learning: An Introduction", chapters 5 and 6.

α is `step_size`. Each method starts from `initial`, a number or a table, and calls `on_episode` with a copy
of its table after each episode.
"""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from rl_plugins.experience.tabular_episodes import generate_episodes, get_table_shape, make_policy_sampler
from rl_plugins.returns import lambda_returns, td_error
from rl_plugins_envs import checks

type EpisodeCallback = Callable[[np.ndarray], object]


def td_zero(
    env: gym.Env,
    policy: ArrayLike,
    episodes: int,
    step_size: float = 0.1,
    gamma: float = 1.0,
    initial: ArrayLike = 0.0,
    seed: int | None = None,
    on_episode: EpisodeCallback | None = None,
) -> np.ndarray:
    """Estimate V of `policy`, a [state, action] table of probabilities, by TD(0)."""
    step_size = checks.validate_number("step_size", step_size, 0, 1)
    values = np.full(get_table_shape(env)[0], initial, dtype=float)
    for episode in generate_episodes(env, make_policy_sampler(env, policy), episodes, gamma, seed):
        for state, _, reward, discount, next_state in episode:
            values[state] += step_size * td_error(values[state], reward, discount, values[next_state])
        if on_episode is not None:
            on_episode(values.copy())
    return values


def monte_carlo(
    env: gym.Env,
    policy: ArrayLike,
    episodes: int,
    step_size: float = 0.1,
    gamma: float = 1.0,
    initial: ArrayLike = 0.0,
    seed: int | None = None,
    on_episode: EpisodeCallback | None = None,
) -> np.ndarray:
    """Estimate V of `policy` by every-visit Monte Carlo. A truncated episode bootstraps from the table."""
    step_size = checks.validate_number("step_size", step_size, 0, 1)
    values = np.full(get_table_shape(env)[0], initial, dtype=float)
    for episode in generate_episodes(env, make_policy_sampler(env, policy), episodes, gamma, seed):
        states, _, rewards, discounts, next_states = zip(*episode, strict=True)
        returns = lambda_returns(rewards, discounts, values[list(next_states)], lam=1.0)
        for state, target in zip(states, returns, strict=True):
            values[state] += step_size * (target - values[state])
        if on_episode is not None:
            on_episode(values.copy())
    return values


def q_learning(
    env: gym.Env,
    episodes: int,
    step_size: float = 0.1,
    gamma: float = 1.0,
    epsilon: float = 0.1,
    initial: ArrayLike = 0.0,
    seed: int | None = None,
    on_episode: EpisodeCallback | None = None,
) -> np.ndarray:
    """Estimate the optimal Q[state, action], while acting at random with probability `epsilon`."""
    step_size = checks.validate_number("step_size", step_size, 0, 1)
    epsilon = checks.validate_number("epsilon", epsilon, 0, 1)
    q = np.full(get_table_shape(env), initial, dtype=float)

    def select_action(state: int, rng: np.random.Generator) -> int:
        # Break ties at random, since a constant table would otherwise always select action 0.
        candidates = ((q[state] == q[state].max()) | (rng.random() < epsilon)).nonzero()[0]
        return candidates[int(rng.random() * len(candidates))]

    for episode in generate_episodes(env, select_action, episodes, gamma, seed):
        for state, action, reward, discount, next_state in episode:
            q[state, action] += step_size * td_error(q[state, action], reward, discount, q[next_state].max())
        if on_episode is not None:
            on_episode(q.copy())
    return q
