"""Collecting from any SB3 VecEnv through its own `step`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from rl_plugins.experience.collectors.base import EnvCollector
from rl_plugins.experience.env_wrappers import preserve_final_steps
from rl_plugins.experience.gymnasium_vec_env import GymnasiumVecEnv
from rl_plugins.experience.normalizer import has_obs_statistics, make_network_layout
from rl_plugins.experience.sb3_wrappers.vec_normalize_state import get_moments
from rl_plugins.spaces.observations import ObservationLayout


class VecEnvCollector(EnvCollector):
    """The general collector, for a VecEnv that no faster one supports."""

    def __init__(self, venv: VecEnv, layout: ObservationLayout) -> None:
        super().__init__(venv, layout)
        self._step_venv = preserve_final_steps(lambda actions: venv.step(actions), venv.unwrapped)

    def keep_final_masks(self) -> None:
        venv, base = self.venv, self.venv.unwrapped
        self._step_venv = preserve_final_steps(lambda actions: venv.step(actions), base, masks=True)
        if isinstance(base, GymnasiumVecEnv):
            base.keep_final_masks()

    def _step(self, actions: np.ndarray) -> None:
        self._step_result = obs, rewards, dones, infos = self._step_venv(actions.copy())
        transitions = self.transitions
        obs, self._rewards[:] = self._get_raw_step(obs, rewards)
        self._next_obs_writer[:] = self._reset_obs_writer[:] = obs
        for i in np.asarray(dones).nonzero()[0]:
            info = infos[i]
            if info.get("TimeLimit.truncated"):
                transitions.truncated[i] = 1.0
            else:
                transitions.terminated[i] = 1.0
            if info.get("terminal_observation") is not None:
                self._next_obs_writer[i] = self._get_raw_final_obs(info["terminal_observation"])
            elif transitions.truncated[i]:
                raise ValueError(f'env {i} hit its time limit, but its info has no "terminal_observation"')
            self.final_infos.append(info)

    def get_step_result(self) -> VecEnvStepReturn:
        return self._step_result

    def _get_raw_step(self, obs: Any, rewards: np.ndarray) -> tuple[Any, np.ndarray]:
        return obs, rewards

    def _get_raw_final_obs(self, obs: Any) -> Any:
        return obs


class VecNormalizeFallbackCollector(VecEnvCollector):
    """A collector that records normalised steps, for a VecNormalize that the kernels do not support."""

    def __init__(self, venv: VecEnv, vec_normalize: VecNormalize, layout: ObservationLayout) -> None:
        super().__init__(venv, layout)
        self._vec_normalize = vec_normalize

    def reset(self, timestep: int) -> Any:
        return self._call_with_rollback(super().reset, timestep)

    def step(self, timestep: int) -> None:
        self._call_with_rollback(super().step, timestep)

    def _call_with_rollback(self, method: Callable[[int], Any], timestep: int) -> Any:
        """Call `method(timestep)`, and restore VecNormalize's statistics if it raises.

        VecNormalize sees a NaN before the collector does, and would keep it in its statistics.
        """
        snapshots = [(moments, vars(moments).copy()) for moments in get_moments(self._vec_normalize).values()]
        try:
            return method(timestep)
        except BaseException:
            for moments, saved in snapshots:
                vars(moments).update(saved)
            raise


class RawVecNormalizeFallbackCollector(VecNormalizeFallbackCollector):
    """A collector whose `obs` are normalised and whose `transitions` are raw, for a replay buffer.

    The statistics keep changing, so a replay buffer normalises each batch when it is sampled.
    """

    def __init__(self, venv: VecEnv, vec_normalize: VecNormalize, n_masks: int) -> None:
        layout = ObservationLayout(
            venv.observation_space, exact=has_obs_statistics(vec_normalize), n_masks=n_masks
        )
        super().__init__(venv, vec_normalize, layout)
        if vec_normalize.norm_obs and venv.observation_space != vec_normalize.observation_space:
            raise ValueError(
                "a wrapper outside VecNormalize changes the observations, so they could not be normalised "
                "again when they are replayed: make VecNormalize the outermost wrapper"
            )
        self._network_layout = make_network_layout(venv.observation_space, vec_normalize, n_masks)
        self.obs, self._previous_obs = (self._network_layout.allocate_rows(venv.num_envs) for _ in range(2))
        self._obs_writer = self._network_layout.make_writer(self.obs)

    def read_masks(self, timestep: int) -> None:
        super().read_masks(timestep)
        self._network_layout.get_illegal_view(self.obs)[:] = self.layout.get_illegal_view(self._current_obs)

    def get_last_obs(self, before_step: bool) -> Any:
        return self._network_layout.copy_observations(self._previous_obs if before_step else self.obs)

    def _reset_envs(self) -> Any:
        return self._get_raw_step(self.venv.reset(), np.zeros(0))[0]

    def _get_raw_step(self, obs: Any, rewards: np.ndarray) -> tuple[Any, np.ndarray]:
        self._previous_obs[:] = self.obs
        self._obs_writer[:] = obs
        return (
            self._vec_normalize.old_obs if self._vec_normalize.norm_obs else obs,
            self._vec_normalize.old_reward,
        )

    def _get_raw_final_obs(self, obs: Any) -> Any:
        raw = self._vec_normalize.unnormalize_obs(obs)
        parts = {part.key: _round_to_space(part.select_value(raw), part.space) for part in self.layout.parts}
        return parts if self.layout.is_dict else parts[None]


def _round_to_space(values: Any, space: spaces.Space) -> Any:
    """Round `values` if `space` is an integer Box: unnormalising gives 2.9999 for 3, and a cast gives 2."""
    if isinstance(space, spaces.Box) and space.dtype.kind != "f" and np.asarray(values).dtype.kind == "f":
        return np.clip(np.rint(values), space.low.min(), space.high.max())
    return values
