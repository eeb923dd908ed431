"""Atari envs in several processes, as a Gymnasium vector env."""

from typing import Any, override

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rl_plugins.atari import shard
from rl_plugins.atari.pool import AtariEnvPool
from rl_plugins.atari.shard import AtariEnvFactory


class AtariVectorEnv(VectorEnv):
    """`num_envs` copies of `make_atari(game, **options)` in `n_workers` processes, this one included."""

    def __init__(
        self,
        game: str,
        num_envs: int = 1,
        *,
        n_workers: int | None = None,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        **options: Any,
    ) -> None:
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self._pool = pool = AtariEnvPool(AtariEnvFactory(game, **options), num_envs, n_workers)
        self.num_envs = pool.n_envs
        self.render_mode, self.spec = pool.first_env.render_mode, pool.first_env.spec
        self.metadata = pool.first_env.metadata | {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space = pool.first_env.observation_space
        self.single_action_space = pool.first_env.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._ended = np.zeros(self.num_envs, dtype=bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start new games. With a "reset_mask", reset only those envs, which continue after a lost life."""
        env_count, options = self.num_envs, dict(options or {})
        mask = options.pop("reset_mask", None)
        seeds = (
            list(seed)
            if np.iterable(seed)
            else [None if seed is None else seed + i for i in range(env_count)]
        )
        if len(seeds) != env_count:
            raise ValueError(f"seed has {len(seeds)} elements; expected an integer or {env_count} elements")
        if mask is not None and np.shape(mask) != (env_count,):
            raise ValueError(f"reset_mask must have the shape ({env_count},), not {np.shape(mask)}")
        indices = range(env_count) if mask is None else np.flatnonzero(mask).tolist()
        infos = self._pool.reset_envs({i: (seeds[i], options) for i in indices}, new_games=mask is None)
        self._ended[indices] = False
        return self._pool.batch.copy(), self._merge_infos(infos)

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        calls = self._pool.make_step_calls(actions, self.autoreset_mode is AutoresetMode.SAME_STEP)
        ended_indices = self._ended.nonzero()[0].tolist()
        if ended_indices and self.autoreset_mode is AutoresetMode.DISABLED:
            raise gym.error.ResetNeeded(
                f"the episodes of envs {ended_indices} have ended; call reset before step"
            )
        infos = self._pool.run_calls(
            calls | dict.fromkeys(ended_indices, (shard.reset_env, None, None, False))
        )

        rewards, (terminated, truncated) = np.zeros(self.num_envs), np.zeros((2, self.num_envs), dtype=bool)
        for i in infos.keys() - ended_indices:
            rewards[i], terminated[i], truncated[i], infos[i], autoreset_result = infos[i]
            if autoreset_result:
                infos[i] = {"final_obs": autoreset_result[0], "final_info": infos[i], **autoreset_result[1]}
        if self.autoreset_mode is not AutoresetMode.SAME_STEP:
            self._ended = terminated | truncated
        return self._pool.batch.copy(), rewards, terminated, truncated, self._merge_infos(infos)

    def render(self) -> tuple[Any, ...]:
        return tuple(self._pool.call_on_envs(range(self.num_envs), shard.call_env_method, "render", (), {}))

    @override
    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()

    def _merge_infos(self, infos: dict[int, dict[str, Any]]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for i, info in infos.items():
            merged = self._add_info(merged, info, i)
        return merged
