"""Recording an expert's episodes."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from rl_plugins.experience.env_wrappers import preserve_final_steps
from rl_plugins.experience.envs import convert_to_vec_env, has_reset_only_steps
from rl_plugins.experience.masks import get_predict_kwargs
from rl_plugins.imitation.validation import get_spaces, select_steps, validate_values
from rl_plugins.training.agent import Agent
from rl_plugins.utils.copying import copy_data
from rl_plugins_envs import checks

MAX_EPISODE_STEPS = 1_000_000


def record_episodes(
    expert: Any, env: Any, n_episodes: int, deterministic: bool, seed: int | None
) -> tuple[Any, list]:
    """Return the spaces of `env`, and `n_episodes` episodes of `expert` in it."""
    n_episodes, venv = checks.validate_int("n_episodes", n_episodes, 1), convert_to_vec_env(env)
    with contextlib.closing(venv) if isinstance(env, str) else contextlib.nullcontext():
        if has_reset_only_steps(venv):
            raise ValueError("recording needs a vector env with same-step or disabled autoreset")
        if seed is not None:
            venv.seed(checks.validate_int("seed", seed))
        return get_spaces(venv), _collect_episodes(
            _make_expert_policy(expert, venv, deterministic), venv, n_episodes
        )


def _collect_episodes(select_actions: Callable, venv: VecEnv, n_episodes: int) -> list[dict[str, Any]]:
    # Each env has a fixed quota, since taking the first episodes to end would favour short ones.
    env_count, obs = venv.num_envs, venv.reset()
    remaining, done = (n_episodes + np.arange(env_count)[::-1]) // env_count, np.ones(env_count, dtype=bool)
    running_steps: list[list[tuple]] = [[] for _ in range(env_count)]
    episodes: list[dict[str, Any]] = []
    step = preserve_final_steps(venv.step, venv.unwrapped)

    def locate_step(i: int) -> str:
        return f"episode {len(episodes) + i}, step {len(running_steps[i])}"

    while remaining.any():
        previous_obs = copy_data(obs)
        actions = validate_values(
            "the expert's actions",
            select_actions(obs, done),
            venv.action_space,
            env_count,
            locate_step,
            bounded=True,
        )
        obs, rewards, done, infos = step(actions.copy())
        for i in remaining.nonzero()[0]:
            running_steps[i].append((select_steps(previous_obs, i), actions[i], rewards[i]))
            if done[i]:
                observations, episode_actions, episode_rewards = zip(*running_steps[i], strict=True)
                final_obs = copy_data(infos[i]["terminal_observation"])
                timed_out = infos[i].get("TimeLimit.truncated")
                episodes.append(
                    {
                        "obs": [*observations, final_obs],
                        "actions": episode_actions,
                        "rewards": episode_rewards,
                        "terminated": not timed_out,
                    }
                )
                running_steps[i], remaining[i] = [], remaining[i] - 1
            elif len(running_steps[i]) >= MAX_EPISODE_STEPS:
                raise ValueError(
                    f"an episode has lasted {MAX_EPISODE_STEPS:,} steps: give the env a time limit"
                )
    return episodes


def _make_expert_policy(expert: Any, venv: VecEnv, deterministic: bool) -> Callable[[Any, np.ndarray], Any]:
    """Return a function from a batch of observations and episode-start flags to the expert's actions."""
    if not hasattr(expert, "predict"):
        if not callable(expert) or not deterministic:
            raise ValueError(
                f"teacher must have `predict`, or be a function with deterministic=True; got {expert!r} "
                f"with deterministic={deterministic}"
            )
        return lambda obs, _: [copy_data(expert(select_steps(obs, i))) for i in range(venv.num_envs)]
    # An expert that was trained under VecNormalize needs its statistics. Raw observations are recorded.
    needs_normalization = hasattr(expert, "get_vec_normalize_env") and not unwrap_vec_normalize(venv)
    # Our models raise an error in `normalize_obs` if their file lacked the statistics.
    statistics = (
        (expert if isinstance(expert, Agent) else expert.get_vec_normalize_env())
        if needs_normalization
        else None
    )
    state = None

    def select_actions(obs: Any, episode_starts: np.ndarray) -> Any:
        nonlocal state
        obs = statistics.normalize_obs(obs) if statistics else obs
        masks = get_predict_kwargs(expert, venv)
        actions, state = expert.predict(
            obs, state=state, episode_start=episode_starts, deterministic=deterministic, **masks
        )
        return actions

    return select_actions
