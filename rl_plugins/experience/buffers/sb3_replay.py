"""An adapter from SB3's replay buffers, such as HER's or a user's, to ReplayBuffer's interface."""

import inspect
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from rl_plugins.experience.batch import Batch
from rl_plugins.experience.buffers.replay_buffer import EMPTY_BUFFER_MESSAGE
from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.envs import has_reset_only_steps
from rl_plugins.experience.normalizer import Statistics, make_network_layout
from rl_plugins.experience.transitions import validate_observations
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins_envs import checks


class SB3ReplayAdapter:
    def __init__(self, buffer: ReplayBuffer, space: spaces.Space) -> None:
        self.buffer, self._space = buffer, space
        self.capacity = buffer.buffer_size * buffer.n_envs
        self._action_count = int(ActionLayout(buffer.action_space).choice_counts[0])

    def __len__(self) -> int:
        return self.buffer.size() * self.buffer.n_envs

    def truncate_episodes(self) -> None:
        """Mark each env's last step as truncated, so that the buffer does not join it to the next episode."""
        buffer = self.buffer
        if isinstance(buffer, HerReplayBuffer):
            buffer.truncate_last_trajectory()
        elif len(self) and (buffer.handle_timeout_termination or buffer.optimize_memory_usage):
            last = buffer.pos - 1
            buffer.timeouts[last, buffer.dones[last] == 0] = buffer.handle_timeout_termination
            buffer.dones[last] = 1

    def attach_collector(self, collector: Collector | None, statistics: Statistics | None) -> None:
        if collector and (n_envs := collector.venv.num_envs) != self.buffer.n_envs:
            raise ValueError(
                f"{type(self.buffer).__name__} was made for {self.buffer.n_envs} envs, not {n_envs}"
            )
        if collector and has_reset_only_steps(collector.venv):
            raise ValueError("SB3's buffers need a vector env with same-step or disabled autoreset")
        self._collector = collector
        self._statistics, self._layout = statistics, make_network_layout(self._space, statistics)

    def add(self) -> None:
        assert self._collector is not None
        step, layout = self._collector.transitions, self._collector.layout
        _, _, dones, infos = self._collector.get_step_result()
        obs, next_obs = layout.unpack_rows(step.obs), layout.unpack_rows(step.next_obs)
        self.buffer.add(obs, next_obs, step.action.astype(np.int64), step.reward.copy(), dones, infos)

    def set_last_rewards(self, rewards: np.ndarray) -> None:
        self.buffer.rewards[self.buffer.pos - 1] = rewards

    def sample(self, rng: np.ndarray, gamma: float, out: Batch) -> None:
        if not len(self):
            raise ValueError(EMPTY_BUFFER_MESSAGE)
        layout, batch = self._layout, out
        # A Normalizer has the methods of VecNormalize that SB3's buffers call.
        sample = self.buffer.sample(len(batch.action), env=cast("VecNormalize | None", self._statistics))
        layout.pack_rows(_convert_to_numpy(sample.observations), batch.obs)
        layout.pack_rows(_convert_to_numpy(sample.next_observations), batch.next_obs)
        batch.action[:] = _convert_to_numpy(sample.actions).ravel()
        batch.rewards[:] = _convert_to_numpy(sample.rewards)
        batch.discounts[:] = _convert_to_numpy(
            (1 - sample.dones) * (gamma if sample.discounts is None else sample.discounts)
        )
        # Compiled code indexes with these values unchecked, and a user's buffer may return invalid ones.
        validate_observations(layout, np.concatenate([batch.obs, batch.next_obs]), "from the replay buffer")
        if batch.action.min() < 0 or batch.action.max() >= self._action_count:
            raise ValueError(
                "the replay buffer returned an action outside the action space; "
                f"expected 0 to {self._action_count - 1}"
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the buffer's counters and arrays, without the rows that have never been written."""
        used_count = self.buffer.buffer_size if self.buffer.full else self.buffer.pos + 1

        def trim_rows(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: trim_rows(part) for key, part in value.items()}
            return value[:used_count] if len(value) == self.buffer.buffer_size else value

        arrays = {name: trim_rows(value) for name, value in self._get_arrays().items()}
        return {
            "pos": self.buffer.pos,
            "full": self.buffer.full,
            "shape": self._get_signature(),
            "arrays": arrays,
        }

    def accepts_state(self, state: dict[str, Any]) -> bool:
        return state.get("shape") == self._get_signature()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Validate all of `state`, and then copy it into the buffer."""
        pos = checks.validate_int("pos", state["pos"], 0, self.buffer.buffer_size - 1)
        full, pairs = checks.validate_bool("full", state["full"]), []
        for name, value in self._get_arrays().items():
            saved = state["arrays"][name]
            for key, array in value.items() if isinstance(value, dict) else [(None, value)]:
                saved_array = saved if key is None else saved[key]
                min_length = len(array) if full else min(pos, len(array))
                has_valid_shape = saved_array.shape[1:] == array.shape[1:] and min_length <= len(
                    saved_array
                ) <= len(array)
                if not (has_valid_shape and np.can_cast(saved_array.dtype, array.dtype, "same_kind")):
                    raise ValueError(
                        f"{name} has shape {saved_array.shape} and dtype {saved_array.dtype}; "
                        f"expected {min_length} to {len(array)} rows of shape {array.shape[1:]} "
                        f"and dtype {array.dtype}"
                    )
                pairs.append((array, saved_array))
        for array, saved_array in pairs:
            array[: len(saved_array)] = saved_array
        self.buffer.pos, self.buffer.full = pos, full

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_collector": None}

    def _get_signature(self) -> list[Any]:
        return [type(self.buffer).__name__, self.buffer.buffer_size, self.buffer.n_envs]

    def _get_arrays(self) -> dict[str, Any]:
        def has_arrays(value: Any) -> bool:
            parts = list(value.values()) if isinstance(value, dict) else [value]
            return bool(parts) and all(isinstance(part, np.ndarray) and part.ndim for part in parts)

        # HER has an array for infos even when it keeps none.
        unused = () if getattr(self.buffer, "copy_info_dict", True) else ("infos",)
        return {name: v for name, v in vars(self.buffer).items() if has_arrays(v) and name not in unused}


def get_buffer_settings(buffer: ReplayBuffer) -> dict[str, Any]:
    """Return the model settings that recreate `buffer`, from the arguments that it keeps as attributes."""
    model_arguments = {*inspect.signature(BaseBuffer).parameters, "optimize_memory_usage", "env"}
    names = (inspect.signature(type(buffer)).parameters.keys() - model_arguments) & vars(buffer).keys()
    options = {name: getattr(buffer, name) for name in sorted(names)}
    if isinstance(buffer, HerReplayBuffer):
        options["goal_selection_strategy"] = buffer.goal_selection_strategy.name
    return {
        "buffer_size": buffer.buffer_size * buffer.n_envs,
        "optimize_memory_usage": buffer.optimize_memory_usage,
        "replay_buffer_class": type(buffer),
        "replay_buffer_kwargs": options,
    }


def _convert_to_numpy(tensors: Any) -> Any:
    if isinstance(tensors, dict):
        return {key: _convert_to_numpy(tensor) for key, tensor in tensors.items()}
    return tensors.cpu().numpy()
