"""Base classes of collectors that apply a wrapper's transformation to the steps of an inner collector."""

from typing import Any, override

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.transitions import OBS_OFFSET, Transitions
from rl_plugins.kernels.jit import helper
from rl_plugins.spaces.observations import ObservationLayout, copy_masks


def is_flat_float_box(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 1 and space.dtype in (np.float32, np.float64)


class LayeredCollector[Venv: VecEnv](Collector):
    """A collector that delegates to `inner`, and shares its arrays."""

    venv: Venv

    def __init__(self, venv: Venv, layout: ObservationLayout, inner: Collector) -> None:
        super().__init__(venv, layout)
        self.inner, self.actions, self.episode_stats = inner, inner.actions, inner.episode_stats
        self.transitions, self.obs = inner.transitions, inner.obs
        self.valid, self.valid_count = inner.valid, inner.valid_count

    @override
    def read_masks(self, timestep: int) -> None:
        self.inner.read_masks(timestep)

    @override
    def read_next_masks(self, timestep: int) -> None:
        self.inner.read_next_masks(timestep)

    @override
    def keep_final_masks(self) -> None:
        self.inner.keep_final_masks()

    @override
    def sync_with_env(self) -> bool:
        wraps_inner = isinstance(self.venv, VecEnvWrapper) and self.venv.venv is self.inner.venv
        return wraps_inner and self.inner.sync_with_env()

    @override
    def get_last_obs(self, before_step: bool) -> Any:
        return self.inner.get_last_obs(before_step)

    @override
    def get_step_result(self) -> VecEnvStepReturn:
        return self.inner.get_step_result()


class ConvertingCollector[Venv: VecEnv](LayeredCollector[Venv]):
    """A LayeredCollector that transforms observations. `_converted` holds the transformed steps."""

    def __init__(self, venv: Venv, layout: ObservationLayout, inner: Collector) -> None:
        super().__init__(venv, layout, inner)
        self.transitions = self._converted = Transitions.zeros(layout, venv.num_envs)
        self._converted_layout, self.obs = layout, layout.allocate_rows(venv.num_envs)

    @override
    def read_masks(self, timestep: int) -> None:
        self.inner.read_masks(timestep)
        copy_masks(self.inner.layout, self.inner.obs, self._converted_layout, self.obs)

    @override
    def read_next_masks(self, timestep: int) -> None:
        self.inner.read_next_masks(timestep)
        copy_masks(self.inner.layout, self.inner.obs, self._converted_layout, self.obs)
        raw_next_obs = self.inner.transitions.next_obs
        copy_masks(self.inner.layout, raw_next_obs, self._converted_layout, self._converted.next_obs)

    @override
    def get_last_obs(self, before_step: bool) -> Any:
        return self._converted_layout.copy_observations(self._converted.obs if before_step else self.obs)

    def _write_reset_obs(self, obs: Any) -> Any:
        """Write the transformed `obs` of a reset into `self.obs`, and return `obs`."""
        self.obs[:] = 0
        self._converted_layout.make_writer(self.obs)[:] = obs
        return obs


@helper
def copy_step_prefix(inner_rows: np.ndarray, rows: np.ndarray, current_obs: np.ndarray) -> None:
    """Fill `rows` up to next_obs from `inner_rows` and `current_obs`, which is then zeroed.

    Zeroing `current_obs` clears its action masks, which are stale after a step.
    """
    for env in range(len(rows)):
        for i in range(OBS_OFFSET):
            rows[env, i] = inner_rows[env, i]
        for i in range(current_obs.shape[1]):
            rows[env, OBS_OFFSET + i], current_obs[env, i] = current_obs[env, i], 0
