"""Evaluation episodes of a run's model, in an env that returns raw observations."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.experience.masks import get_predict_kwargs
from rl_plugins.training.agent import Agent
from rl_plugins_envs.atari.games import is_game
from rl_plugins_envs.atari.options import EVALUATION_OPTIONS

# The limit for an env that has none, in which a deterministic policy may never end an episode.
MAX_EPISODE_STEPS = 100_000


def validate_game_arguments(env_id: str, arguments: dict[str, Any]) -> None:
    """Refuse `arguments` that would override the evaluation mode of an Atari game."""
    if is_game(env_id) and (fixed_options := sorted(EVALUATION_OPTIONS.keys() & arguments)):
        raise ValueError(f"eval scores whole games and clips nothing: leave out {fixed_options[0]}")


def make_time_limited_env(spec: RunSpec, **overrides: Any) -> gym.Env:
    """Make an env of `spec`, limited to MAX_EPISODE_STEPS if it has no time limit of its own."""
    env = spec.make_env(**overrides)
    has_limit = is_game(spec.env) or (env.spec is not None and env.spec.max_episode_steps is not None)
    return env if has_limit else gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS)


def iter_episode_steps(
    model: Agent, env: gym.Env, seed: int | None, stochastic: bool, rewards: list[float]
) -> Iterator[None]:
    """Run one episode, yielding after the reset and after each step. Append its rewards to `rewards`."""
    obs, _ = env.reset(seed=seed)
    terminated = truncated = False
    yield
    while not (terminated or truncated):
        masks = get_predict_kwargs(model, env)
        action, _ = model.predict(model.normalize_obs(obs), deterministic=not stochastic, **masks)
        obs, reward, terminated, truncated, _ = env.step(action[()])
        rewards.append(float(reward))
        yield


def run_episodes(
    model: Agent, env: gym.Env, episode_count: int, seed: int | None, stochastic: bool
) -> list[list[float]]:
    """Return the rewards of each of `episode_count` episodes. `seed` is passed to the first reset."""
    episode_rewards: list[list[float]] = [[] for _ in range(episode_count)]
    for index, rewards in enumerate(episode_rewards):
        for _ in iter_episode_steps(model, env, None if index else seed, stochastic, rewards):
            pass
    return episode_rewards
