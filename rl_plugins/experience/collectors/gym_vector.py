"""Collecting from Gymnasium's vector envs, in any autoreset mode."""

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from rl_plugins.experience.collectors.base import EnvCollector
from rl_plugins.experience.gymnasium_vec_env import GymnasiumVecEnv
from rl_plugins.spaces.observations import ObservationLayout


class GymnasiumCollector(EnvCollector):
    """A collector for a GymnasiumVecEnv without SB3 wrappers."""

    venv: GymnasiumVecEnv

    def __init__(self, venv: GymnasiumVecEnv, layout: ObservationLayout) -> None:
        super().__init__(venv, layout, venv.valid)
        self._env_rewards, self._env_done_flags = venv.results[0], venv.results[1:].T

    def _step(self, actions: np.ndarray) -> None:
        venv = self.venv
        obs, final_infos = venv.step_envs(actions.copy())
        self._rewards[:], self._next_obs_writer[:], self.valid_count = (
            self._env_rewards,
            obs,
            venv.valid_count,
        )
        if final_infos:
            self._reset_obs_writer[:], self._done_flags[:] = obs, self._env_done_flags
            for i, final_info in final_infos.items():
                self._next_obs_writer[i] = final_info["terminal_observation"]
                self.final_infos.append(final_info)

    def get_step_result(self) -> VecEnvStepReturn:
        return self.venv.get_step_result()

    def keep_final_masks(self) -> None:
        self.venv.keep_final_masks()

    def _get_reset_only_envs(self) -> np.ndarray | None:
        return (
            self._done_flags.any(axis=1)
            if self.final_infos and self.venv.mode is AutoresetMode.NEXT_STEP
            else None
        )
