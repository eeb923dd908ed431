"""Atari envs in several processes, as an SB3 VecEnv."""

import os
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from rl_plugins.atari import shard
from rl_plugins.atari.pool import AtariEnvPool
from rl_plugins.atari.shard import AtariEnvFactory
from rl_plugins.atari.single import Ending
from rl_plugins_envs import checks


class AtariVecEnv(VecEnv):
    """An SB3 VecEnv for an AtariEnvPool. `results_writer` receives the statistics of each whole game."""

    def __init__(self, pool: AtariEnvPool, results_writer: ResultsWriter | None) -> None:
        self._pool, self._results_writer = pool, results_writer
        super().__init__(pool.n_envs, pool.first_env.observation_space, pool.first_env.action_space)
        self.metadata = pool.first_env.metadata

    def reset(self) -> np.ndarray:
        infos = self._pool.reset_envs(
            dict(enumerate(zip(self._seeds, self._options, strict=True))), new_games=True
        )
        self.reset_infos = [infos[i] for i in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return self._pool.batch.copy()

    def step_async(self, actions: np.ndarray) -> None:
        self._pool.submit_calls(self._pool.make_step_calls(actions, autoreset=True))

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        if not (results := self._pool.collect_results()):
            raise ValueError("step_wait was called without a preceding step_async")
        rewards, dones, infos = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool), []
        for i in range(self.num_envs):
            rewards[i], terminated, truncated, info, autoreset_result = results[i]
            info["TimeLimit.truncated"] = truncated and not terminated
            if autoreset_result:
                dones[i], (info["terminal_observation"], self.reset_infos[i]) = True, autoreset_result
                if self._results_writer and "episode" in info:
                    self._results_writer.write_row(info["episode"])
            infos.append(Ending(info) if autoreset_result else info)
        return self._pool.batch.copy(), rewards, dones, infos

    def close(self) -> None:
        self._pool.close()
        if self._results_writer:
            self._results_writer.close()

    def get_images(self) -> list[np.ndarray]:
        return self.env_method("render")

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._pool.call_on_envs(self._get_indices(indices), gym.Wrapper.get_wrapper_attr, attr_name)

    def has_attr(self, attr_name: str) -> bool:
        return self._pool.first_env.has_wrapper_attr(attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._pool.call_on_envs(self._get_indices(indices), gym.Wrapper.set_wrapper_attr, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list:
        return self._pool.call_on_envs(
            self._get_indices(indices), shard.call_env_method, method_name, args, kwargs
        )

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """Report only Monitor as a wrapper, so that `evaluate_policy` counts whole games."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]


def make_atari_vec(
    game: str,
    n_envs: int = 1,
    seed: int | None = None,
    *,
    n_workers: int | None = None,
    monitor_dir: str | os.PathLike | None = None,
    **options: Any,
) -> VecEnv:
    """Return `n_envs` copies of `make_atari(game, **options)` in `n_workers` processes, this one included."""
    seed = None if seed is None else checks.validate_int("seed", seed)
    pool, results_writer = AtariEnvPool(AtariEnvFactory(game, **options), n_envs, n_workers), None
    if monitor_dir is not None:
        Path(monitor_dir).mkdir(parents=True, exist_ok=True)
        results_writer = ResultsWriter(os.fspath(monitor_dir), {"t_start": time.time(), "env_id": game})
    envs = AtariVecEnv(pool, results_writer)
    if seed is not None:
        envs.seed(seed)
    return envs
