"""The step of an unmodified VecFrameStack as one kernel, for observations that are a flat float Box."""

from typing import Any, TypeGuard, override

import numpy as np
from stable_baselines3.common.vec_env import StackedObservations, VecEnv, VecFrameStack
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.collectors.layered import ConvertingCollector, copy_step_prefix, is_flat_float_box
from rl_plugins.experience.transitions import get_fields
from rl_plugins.kernels.jit import bind, kernel
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.utils.overrides import is_unmodified


def is_supported_frame_stack(venv: VecEnv) -> TypeGuard[VecFrameStack]:
    return (
        isinstance(venv, VecFrameStack)
        and is_unmodified(venv, VecFrameStack)
        and is_unmodified(venv.stacked_obs, StackedObservations)
        and is_flat_float_box(venv.observation_space)
    )


class VecFrameStackCollector(ConvertingCollector[VecFrameStack]):
    """A collector that replaces the wrapper's stack with a new array on each step, as its `step` does."""

    def __init__(self, venv: VecFrameStack, layout: ObservationLayout, inner: Collector) -> None:
        super().__init__(venv, layout, inner)
        self._dtype, self._stack = venv.observation_space.dtype, venv.stacked_obs
        self._frames = inner.layout.unpack_rows(inner.obs)
        frames = self._frames, inner.layout.unpack_rows(inner.transitions.next_obs)
        stacks = layout.unpack_rows(self.obs), layout.unpack_rows(self.transitions.next_obs)
        rows = inner.transitions.rows, self.transitions.rows, self.obs
        self._final_stack = np.zeros(stacks[0].shape, self._dtype)
        self._push_frames = bind(
            _push_frames, *rows, *frames, *stacks, self._final_stack, example_args=(self._final_stack,)
        )

    @override
    def reset(self, timestep: int) -> Any:
        self.inner.reset(timestep)
        return self._write_reset_obs(self._stack.reset(self._frames).copy())

    @override
    def step(self, timestep: int) -> None:
        self.inner.step(timestep)
        self._stack.stacked_obs = stack = self._stack.stacked_obs.astype(self._dtype, "C")
        self._push_frames(stack)
        self.final_infos = self.inner.final_infos
        for env, info in self.iter_final_infos():
            if "terminal_observation" in info:
                info["terminal_observation"] = self._final_stack[env].copy()

    @override
    def sync_with_env(self) -> bool:
        is_same = self.venv.stacked_obs is self._stack
        return is_same and is_supported_frame_stack(self.venv) and super().sync_with_env()

    @override
    def get_step_result(self) -> VecEnvStepReturn:
        return self._stack.stacked_obs.copy(), *self.inner.get_step_result()[1:]


@kernel
def _push_frames(
    inner_rows: np.ndarray,
    rows: np.ndarray,
    current_obs: np.ndarray,
    frames: np.ndarray,
    next_frames: np.ndarray,
    obs: np.ndarray,
    next_obs: np.ndarray,
    final_stack: np.ndarray,
    stack: np.ndarray,
) -> None:
    """Drop each env's oldest frame from `stack`, and append its newest. A reset zeroes the older ones."""
    if len(stack) != len(final_stack) or stack.shape[1] != final_stack.shape[1]:
        raise ValueError("VecFrameStack's stack does not have the shape of its observations")
    copy_step_prefix(inner_rows, rows, current_obs)
    frame_size, kept_size = frames.shape[1], stack.shape[1] - frames.shape[1]
    for env in range(len(stack)):
        done = get_fields(rows[env]).terminated or get_fields(rows[env]).truncated
        for i in range(kept_size):
            final_stack[env, i] = stack[env, i + frame_size]
            stack[env, i] = 0 if done else final_stack[env, i]
        for i in range(frame_size):
            final_stack[env, kept_size + i], stack[env, kept_size + i] = next_frames[env, i], frames[env, i]
        for i in range(kept_size + frame_size):
            obs[env, i], next_obs[env, i] = stack[env, i], final_stack[env, i]
