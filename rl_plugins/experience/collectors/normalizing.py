"""The collector of a model with `normalize=True`."""

from collections.abc import Callable
from typing import Any, NamedTuple, override

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.collectors.layered import ConvertingCollector
from rl_plugins.experience.normalizer import Normalizer
from rl_plugins.experience.transitions import OBS_OFFSET, get_fields
from rl_plugins.kernels.jit import bind, kernel
from rl_plugins.kernels.normalization import (
    RowMapping,
    RunningMoments,
    copy_items,
    read_boxes,
    scale_and_clip,
    update_moments,
    write_row,
)
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins_envs.structs import struct


class NormalizingCollector(ConvertingCollector[VecEnv]):
    """A collector that normalises the steps of `inner` for the policy. Callbacks and the env see raw ones.

    With `raw`, `transitions` stays raw too, for a replay buffer that normalises each batch.
    """

    def __init__(
        self, inner: Collector, layout: ObservationLayout, normalizer: Normalizer, raw: bool
    ) -> None:
        self.inner, env_count = inner, inner.venv.num_envs
        super().__init__(inner.venv, layout, inner)
        if raw:
            self.layout, self.transitions = inner.layout, inner.transitions
        self.rescale_actions: Callable[[], None] | None = None
        if normalizer.action_bounds is not None:
            self.actions = np.zeros_like(inner.actions)
            self.rescale_actions = normalizer.bind_rescale(self.actions, inner.actions)
        self._state = _StepState(
            normalizer.make_mapping(inner.layout, layout),
            normalizer.return_moments,
            normalizer.settings,
            inner.transitions.rows,
            inner.obs,
            inner.valid,
            self._converted.rows[: 0 if raw else env_count],
            self.obs,
            np.zeros((env_count, len(normalizer.obs_moments.mean))),
            np.zeros(env_count),
            np.zeros((env_count, 1)),
        )
        self.normalize_step = bind(_normalize_step, self._state)
        self._normalize_obs = bind(_normalize_obs, self._state)

    @property
    def final_infos(self) -> list[dict[str, Any]]:
        return self.inner.final_infos

    @final_infos.setter
    def final_infos(self, infos: list[dict[str, Any]]) -> None:
        self.inner.final_infos = infos

    @override
    def reset(self, timestep: int) -> Any:
        obs = self.inner.reset(timestep)
        self._state.returns.fill(0)
        self._normalize_obs()
        return obs

    @override
    def step(self, timestep: int) -> None:
        if self.rescale_actions:
            self.rescale_actions()
        self.inner.step(timestep)  # It raises on a NaN, before the statistics are updated.
        self.valid_count = self.inner.valid_count
        self.normalize_step()

    @override
    def sync_with_env(self) -> bool:
        return self.inner.sync_with_env()

    @override
    def get_last_obs(self, before_step: bool) -> Any:
        return self.inner.get_last_obs(before_step)


@struct
class _StepState(NamedTuple):
    mapping: RowMapping
    return_moments: RunningMoments
    settings: np.ndarray
    raw_transitions: np.ndarray
    raw_obs: np.ndarray
    valid: np.ndarray
    transitions: np.ndarray  # empty if only the raw ones are recorded
    obs: np.ndarray
    values: np.ndarray  # scratch space: [env, normalised entry]
    returns: np.ndarray  # each env's discounted return so far
    valid_returns: np.ndarray  # scratch space


@kernel
def _normalize_obs(state: _StepState) -> None:
    """Add the envs' current observations to the statistics, and write them normalised to `state.obs`."""
    mapping, settings = state.mapping, state.settings[0]
    for env in range(len(state.obs)):
        read_boxes(mapping, state.raw_obs[env], state.values[env])
    if settings.training:
        update_moments(mapping.moments, state.values, settings.epsilon)
    for env in range(len(state.obs)):
        write_row(mapping, state.raw_obs[env], state.values[env], state.obs[env])


@kernel
def _normalize_step(state: _StepState) -> None:
    """Update the statistics with the latest step, and write its normalised observations and rewards."""
    settings, valid_count = state.settings[0], 0
    for env in range(len(state.returns)):
        if state.valid[env]:
            step = get_fields(state.raw_transitions[env])
            state.valid_returns[valid_count, 0] = total = settings.gamma * state.returns[env] + step.reward
            state.returns[env] = 0.0 if step.terminated or step.truncated else total
            valid_count += 1
    if settings.training and settings.scales_rewards and valid_count:
        update_moments(state.return_moments, state.valid_returns[:valid_count], settings.epsilon)

    width, raw_width = state.obs.shape[1], state.raw_obs.shape[1]
    for env in range(len(state.transitions)):
        row, obs = state.transitions[env], state.obs[env]
        copy_items(state.raw_transitions[env], 0, row, 0, OBS_OFFSET)
        copy_items(obs, 0, row, OBS_OFFSET, width)
        if settings.scales_rewards:
            step, moments = get_fields(row), state.return_moments
            step.reward = scale_and_clip(step.reward, moments.scale[0], moments.clip[0])
    _normalize_obs(state)
    for env in range(len(state.transitions)):
        row = state.transitions[env]
        if get_fields(row).terminated or get_fields(row).truncated:
            raw_next_obs = state.raw_transitions[env, OBS_OFFSET + raw_width :]
            read_boxes(state.mapping, raw_next_obs, state.values[env])
            write_row(state.mapping, raw_next_obs, state.values[env], row[OBS_OFFSET + width :])
        else:
            copy_items(state.obs[env], 0, row, OBS_OFFSET + width, width)
