"""SB3's replay buffer on a `FrameStore`. SB3's files name this module, so it cannot move."""

from typing import Any, override

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins.errors import ModelFileError
from rl_plugins.experience.buffers.frames import FrameStore, is_frame_space
from rl_plugins_envs import checks

VERSION = 1
# SB3's constructor allocates every observation, so it gets a space of size 0.
_EMPTY_SPACE = spaces.Box(0, 255, (0,), np.uint8)


class FrameReplayBuffer(NStepReplayBuffer):
    """A replay buffer that returns the same samples as SB3's, but stores each image frame only once.

    SB3 passes no `n_steps` to a buffer class: give `n_steps` and `gamma` in `replay_buffer_kwargs`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,  # No effect: frames are always deduplicated.
        handle_timeout_termination: bool = True,
        *,
        compress: bool = True,
        n_steps: int = 1,
        gamma: float | None = None,
    ) -> None:
        if not is_frame_space(observation_space):
            raise ValueError(
                f"FrameReplayBuffer needs images, a uint8 Box with three axes, not {observation_space}"
            )
        shape = observation_space.shape
        if shape[2] < min(shape[:2]):
            raise ValueError(
                f"FrameReplayBuffer needs the channels first, not {shape}: use VecTransposeImage"
            )
        if (checks.validate_int("n_steps", n_steps, 1) > 1) != (gamma is not None):
            raise ValueError(
                f"got n_steps={n_steps} and gamma={gamma}; "
                "expected the model's gamma if n_steps > 1, and otherwise gamma=None"
            )
        buffer_size = checks.validate_int("buffer_size", buffer_size, 1)
        frames = FrameStore(
            shape, max(buffer_size // n_envs, 1) * n_envs, checks.validate_bool("compress", compress)
        )
        super().__init__(
            buffer_size,
            _EMPTY_SPACE,
            action_space,
            device,
            n_envs,
            handle_timeout_termination=handle_timeout_termination,
            n_steps=int(n_steps),
            gamma=1.0 if gamma is None else checks.validate_number("gamma", gamma, 0, 1),
        )
        self.observation_space, self.obs_shape = observation_space, shape
        self._attach_frames(frames)

    def add(
        self, obs: np.ndarray, next_obs: np.ndarray, action: Any, reward: Any, done: Any, infos: list[dict]
    ) -> None:
        shape = (self.n_envs, *self._frames.shape)
        obs, next_obs = (np.broadcast_to(np.asarray(images, np.uint8), shape) for images in (obs, next_obs))
        last = self.pos - 1
        for env in range(self.n_envs):
            is_continuation = self._frames.store_transition(
                self.pos * self.n_envs + env, env, obs[env], next_obs[env]
            )
            # A second `learn` resets the env without notifying the buffer. An n-step sum must stop there.
            if not is_continuation and self.n_steps > 1 and self.size() and not self.dones[last, env]:
                self.dones[last, env] = self.timeouts[last, env] = 1
        if not self.handle_timeout_termination:
            self.timeouts[self.pos] = 0  # SB3 would not overwrite a flag that was set above.
        super().add(
            self.observations[self.pos], self.next_observations[self.pos], action, reward, done, infos
        )

    @override
    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Let SB3 index the stored frame references as if they were images, and then decode them."""
        base_class = NStepReplayBuffer if self.n_steps > 1 else ReplayBuffer
        samples = base_class._get_samples(self, batch_inds, env)
        images = self._decode_images(np.asarray(samples.observations), np.asarray(samples.next_observations))
        obs, next_obs = (
            self.to_torch(batch if env is None else env.normalize_obs(batch)) for batch in images
        )
        return samples._replace(observations=obs, next_observations=next_obs)

    @staticmethod
    @override
    def _normalize_obs(obs: Any, env: VecNormalize | None = None) -> Any:
        return obs

    @override
    def to_torch(self, array: Any, copy: bool = False) -> Any:
        """Convert `array` without a copy, since a sample's arrays are new. Frame references pass through."""
        return array if array.dtype == object else super().to_torch(array, copy)

    def _decode_images(self, obs_frames: np.ndarray, next_obs_frames: np.ndarray) -> np.ndarray:
        images = np.empty((2, len(obs_frames), *self._frames.shape), dtype=np.uint8)
        self._frames.decode_images(obs_frames, next_obs_frames, *images)
        return images

    def __getstate__(self) -> dict[str, Any]:
        frames, excluded = self._frames, ("_frames", "observations", "next_observations")
        state = {name: value for name, value in vars(self).items() if name not in excluded}
        return state | {
            "version": VERSION,
            "compress": frames.compress,
            "frames": frames.state_dict(self.size() * self.n_envs),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("version")) > VERSION:
            raise ModelFileError(f"the buffer's version is {version}: a newer rl_plugins may open it")
        saved, compress = state.pop("frames"), state.pop("compress")
        vars(self).update(state)
        self._attach_frames(
            frames := FrameStore(state["obs_shape"], self.buffer_size * self.n_envs, compress)
        )
        frames.replace_slots(frames.parse_state(saved, self.size() * self.n_envs))
        if self.size():  # Store the last step again, so that `add` detects whether the next one continues it.
            last = (self.pos - 1) % self.buffer_size
            obs, next_obs = self._decode_images(self.observations[last], self.next_observations[last])
            for env in range(self.n_envs):
                frames.store_transition(last * self.n_envs + env, env, obs[env], next_obs[env])

    def _attach_frames(self, frames: FrameStore) -> None:
        self._frames, slots = frames, frames.slots.reshape(self.buffer_size, self.n_envs, 2, -1)
        self.observations, self.next_observations = slots[:, :, 0], slots[:, :, 1]
