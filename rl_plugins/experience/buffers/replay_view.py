"""ReplayBuffer behind the methods of SB3's, for scripts and callbacks that use `model.replay_buffer`."""

import contextlib
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import obs_as_tensor

from rl_plugins.experience.batch import Batch
from rl_plugins.experience.buffers.replay_buffer import ReplayBuffer
from rl_plugins.experience.masks import MaskWriter
from rl_plugins.experience.normalizer import Statistics, get_normalizer
from rl_plugins.experience.transitions import Transitions, validate_transitions
from rl_plugins.returns import n_step_return
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.utils import interrupts


class ReplaySettings(Protocol):
    """The attributes of a model that a ReplayView reads on each use."""

    n_envs: int
    n_steps: int
    gamma: float
    device: torch.device
    action_space: spaces.Space


class ReplayView:
    """The object that `DQN.replay_buffer` returns.

    As in SB3, `size()`, `pos` and `buffer_size` count vector steps. `len` counts transitions.
    """

    __slots__ = ("_model", "replay")  # so that a replaced method is an error, and is not ignored

    def __init__(self, replay: ReplayBuffer, model: ReplaySettings) -> None:
        self.replay, self._model = replay, model

    def __len__(self) -> int:
        return len(self.replay)

    def size(self) -> int:
        return len(self.replay) // self._model.n_envs

    @property
    def buffer_size(self) -> int:
        return self.replay.capacity // self._model.n_envs

    @property
    def pos(self) -> int:
        return self.replay.added_count % self.replay.capacity // self._model.n_envs

    @property
    def full(self) -> bool:
        return len(self.replay) == self.replay.capacity

    @interrupts.defer_signals()
    def reset(self) -> None:
        self.replay.clear()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: list[dict],
        next_action_masks: Any = None,
    ) -> None:
        """Store one step of each env. Observations are as the policy sees them; actions count from 0.

        A masked DQN needs the masks of `next_obs` too.
        """
        layout = self.replay.layout
        step = Transitions.zeros(layout, len(infos))
        layout.pack_rows(obs, step.obs)
        layout.pack_rows(next_obs, step.next_obs)
        step.action[:], step.reward[:] = np.ravel(action), np.ravel(reward)
        timed_out = np.array([bool(info.get("TimeLimit.truncated")) for info in infos])
        step.terminated[:], step.truncated[:] = np.logical_and(np.ravel(done), [~timed_out, timed_out])
        if bool(layout.n_masks) != (next_action_masks is not None):
            raise ValueError(
                f"next_action_masks is {'missing' if layout.n_masks else 'given'}; "
                "expected it if and only if the DQN has masked=True"
            )
        if layout.n_masks:
            writer = MaskWriter(
                layout.get_illegal_view(step.next_obs), ActionLayout(self._model.action_space)
            )
            writer.write(next_action_masks, "given to the replay buffer", step.terminated > 0)
        validate_transitions(layout, step, "given to the replay buffer")
        if not np.isin(step.action, np.arange(self.replay.n_actions)).all():
            raise ValueError(f"actions must be from 0 to {self.replay.n_actions - 1}, not {action!r}")
        # A uniform replay without frames stores a step in one compiled call, which cannot be interrupted.
        is_atomic = type(self.replay) is ReplayBuffer and not self.replay.frames
        with contextlib.nullcontext() if is_atomic else interrupts.defer_signals():
            self.replay.add_rows(step.rows, np.ones(len(infos), dtype=bool))

    def sample(self, batch_size: int, env: Statistics | None = None, generator: Any = np.random) -> Any:
        """Return a uniform sample. The default `generator` is NumPy's global one, as in SB3.

        `learn` uses the model's own generator.
        """
        return self.convert_to_sb3_samples(self.sample_rows(batch_size, generator), env)

    def sample_rows(self, batch_size: int, generator: Any) -> Batch:
        """Return a uniform sample of raw windows, drawn with `generator.randint`."""
        if not len(self):
            raise ValueError("the replay buffer is empty")
        batch = Batch.zeros(self.replay.layout, batch_size, self._model.n_steps)
        batch.slot[:] = generator.randint(len(self), size=batch_size)
        self.replay.gather_windows(self._model.gamma, batch)
        return batch

    def convert_to_sb3_samples(self, batch: Batch, env: Statistics | None) -> Any:
        """Convert `batch` to SB3's tensors, normalised by `env` or else by the model's own normalizer."""
        model, layout, env = self._model, self.replay.layout, env or get_normalizer(self._model)
        obs, next_obs = layout.unpack_rows(batch.obs), layout.unpack_rows(batch.next_obs)
        if env is not None:
            obs, next_obs = env.normalize_obs(obs), env.normalize_obs(next_obs)
            batch.rewards[:] = env.normalize_reward(batch.rewards)
        discounts = batch.discounts.prod(axis=1)

        def make_column(values: np.ndarray) -> torch.Tensor:
            return torch.as_tensor(values, device=model.device)[:, None]

        samples_class: type = DictReplayBufferSamples if layout.is_dict else ReplayBufferSamples
        return samples_class(
            observations=obs_as_tensor(obs, model.device),
            actions=make_column(batch.action),
            next_observations=obs_as_tensor(next_obs, model.device),
            dones=make_column((discounts == 0).astype(np.float32)),
            rewards=make_column(n_step_return(batch.rewards.T, batch.discounts.T, np.float32(0))),
            discounts=make_column(discounts) if model.n_steps > 1 else None,
        )
