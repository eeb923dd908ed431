"""Stepping the envs inside an unmodified DummyVecEnv, whose own copying costs more than a CartPole step."""

from typing import Any, override

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from rl_plugins.experience.collectors.base import EnvCollector
from rl_plugins.experience.masks import get_final_mask_info
from rl_plugins.experience.monitors import InMemoryMonitor
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.utils.copying import copy_data
from rl_plugins.utils.interrupts import interruptible
from rl_plugins.utils.overrides import is_unmodified


class DirectCollector(EnvCollector):
    """A collector that calls `step` and `reset` on each env of a DummyVecEnv itself."""

    venv: DummyVecEnv

    def __init__(self, venv: DummyVecEnv, layout: ObservationLayout) -> None:
        super().__init__(venv, layout)
        self._dict_keys = [key for key in layout.keys if key is not None]
        self._results: list[tuple] = [()] * venv.num_envs
        self._ended_episodes: list[tuple[int, InMemoryMonitor, dict]] = []  # (env, monitor, info)
        self._outer_envs: list[gym.Env] = []

    @override
    def sync_with_env(self) -> bool:
        if (envs := self.venv.envs) != self._outer_envs:
            self._outer_envs = envs.copy()
            self._envs = list(enumerate(map(_unwrap_in_memory_monitor, envs)))
        return is_unmodified(self.venv, DummyVecEnv)

    @override
    def _reset_envs(self) -> Any:
        self._outer_envs = []
        self._ended_episodes.clear()
        self.sync_with_env()
        return super()._reset_envs()

    @interruptible
    @override
    def _step(self, actions: np.ndarray) -> None:
        for i, env in self._envs:
            self._results[i] = obs, reward, terminated, truncated, info = env.step(actions[i])
            self._next_obs_writer[i], self._rewards[i] = obs, reward
            if terminated or truncated:
                self._done_flags[i, 0], self._done_flags[i, 1] = bool(terminated), bool(truncated)
                # The reset may write to the same arrays.
                info = copy_data(info)
                info["terminal_observation"] = copy_data(obs)
                if self._keeps_final_masks and not terminated:
                    info |= get_final_mask_info(self._outer_envs[i])
                if env is not (monitor := self._outer_envs[i]) and isinstance(monitor, InMemoryMonitor):
                    self._ended_episodes.append((i, monitor, info))
                self.final_infos.append(info)
                obs, self.venv.reset_infos[i] = env.reset()
                self._reset_obs_writer[i] = obs
                self._results[i] = obs, reward, terminated, truncated, info

    @override
    def _on_episodes_ended(self) -> None:
        for i, monitor, info in self._ended_episodes:
            info["episode"] = monitor.record_episode(self.episode_stats, i)
        self._ended_episodes.clear()

    @override
    def get_step_result(self) -> VecEnvStepReturn:
        observations, dones, infos = [], [], []
        for obs, _, terminated, truncated, info in self._results:
            observations.append(obs)
            dones.append(bool(terminated or truncated))
            infos.append(info_copy := copy_data(dict(info)) if info else {})
            info_copy["TimeLimit.truncated"] = bool(truncated and not terminated)
        if self.layout.is_dict:
            batch: VecEnvObs = {key: np.array([obs[key] for obs in observations]) for key in self._dict_keys}
        else:
            batch = np.array(observations)
        return batch, self.transitions.reward.copy(), np.array(dones), infos


def _unwrap_in_memory_monitor(env: gym.Env) -> gym.Env:
    """Return the env inside an unmodified InMemoryMonitor, whose episodes the collector records, or `env`."""
    if isinstance(env, InMemoryMonitor) and vars(env).keys().isdisjoint(("step", "reset")):
        return env.env
    return env
