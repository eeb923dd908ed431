"""The buffer for the steps between two updates of an on-policy algorithm."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBufferSamples, MaskableRolloutBufferSamples
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples
from stable_baselines3.common.utils import obs_as_tensor

from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.transitions import OBS_OFFSET, get_fields
from rl_plugins.kernels.jit import bind, helper, kernel
from rl_plugins.returns import compute_lambda_terms
from rl_plugins.spaces.observations import ObservationLayout

# A step is not `valid` if it only reset its env, or if its episode is not in the batch.
_FLAG_FIELDS = ("terminated", "truncated", "episode_start", "valid")
_VALUE_FIELDS = ("reward", "value", "next_value", "log_prob", "lambda_return", "baseline", "advantage")
# The diagnostics count the first entry of each action.
STEP_DTYPE = np.dtype((np.record, [(name, "f4") for name in (*_VALUE_FIELDS, *_FLAG_FIELDS, "action")]))
MAX_ROLLOUT_STEPS, MAX_ROLLOUT_BYTES = 2**22, 2**33


def _make_field_property(name: str) -> Any:
    def set_field(self: RolloutBuffer, values: Any) -> None:
        self.steps[name][: self.pos] = values

    return property(lambda self: self.steps[name][: self.pos], set_field)


class RolloutBuffer:
    """A rollout with the attributes and methods of SB3's RolloutBuffer.

    `steps[time, env]` holds the scalars of each step, and `rows[time, env]` its observation.
    """

    # With slots, a replaced method or a misspelt name is an error, and is not ignored.
    __slots__ = (
        *("layout", "n_envs", "gamma", "gae_lambda", "device", "rows", "unclipped_actions"),
        *(
            "steps",
            "pos",
            "full",
            "was_truncated",
            "activations_valid",
            "at_episode_start",
            "_in_batch",
            "episodes_to_start",
        ),
        *("running_episodes", "valid_count", "_max_length", "_bound_values", "_add_step", "_compute_returns"),
    )
    rows: np.ndarray
    unclipped_actions: np.ndarray
    steps: np.ndarray
    gamma: float
    gae_lambda: float
    device: torch.device

    rewards, values, next_values, returns = map(
        _make_field_property, ("reward", "value", "next_value", "lambda_return")
    )
    advantages, episode_starts, truncated = map(
        _make_field_property, ("advantage", "episode_start", "truncated")
    )
    log_probs = _make_field_property("log_prob")

    def __init__(self, layout: ObservationLayout, action_width: int, length: int, n_envs: int) -> None:
        self.layout, self.n_envs = layout, n_envs
        self._max_length = min(MAX_ROLLOUT_STEPS, MAX_ROLLOUT_BYTES // (4 * layout.width)) // n_envs
        self._validate_length(length)
        self.rows = np.zeros((length, n_envs, layout.width), dtype=np.float32)
        self.unclipped_actions = np.zeros((length, n_envs, action_width), dtype=np.float32)
        self.steps = np.zeros((length, n_envs), STEP_DTYPE)
        # For each env, whether its next step begins an episode, and whether its episode is in the batch.
        self.at_episode_start, self._in_batch = np.zeros((2, n_envs), dtype=bool)
        # Counters that kernels update: the episodes that the batch still takes, those of the batch that
        # have not ended, and its valid steps.
        self.episodes_to_start, self.running_episodes, self.valid_count = np.zeros((3, 1), dtype=np.int64)
        self._bound_values: np.ndarray | None = None  # the array to which `_add_step` is bound
        self._compute_returns: Callable[[int, float, float], None] | None = None
        # Whether an update may reuse the activations from collection: no user code can have changed the
        # policy or the steps since the first step.
        self.activations_valid = False
        self.restart_episodes()

    @property
    def observations(self) -> Any:
        batch = self.layout.unpack_rows(self.rows[: self.pos].reshape(-1, self.layout.width))
        shaped = {
            p.key: p.select_value(batch).reshape(self.pos, self.n_envs, *p.shape) for p in self.layout.parts
        }
        return shaped if self.layout.is_dict else shaped[None]

    @property
    def actions(self) -> np.ndarray:
        return self.unclipped_actions[: self.pos]

    @property
    def action_masks(self) -> np.ndarray:
        legal = ~self.layout.get_illegal_view(self.get_flat_views(slice(self.pos))[0])
        return legal.reshape(self.pos, self.n_envs, self.layout.n_masks)

    @property
    def buffer_size(self) -> int:
        return self.pos if self.full and self.pos else len(self.steps)

    @property
    def n_valid(self) -> int:
        return self.valid_count.item()

    @property
    def has_all_episodes(self) -> bool:
        return self.episodes_to_start.item() == self.running_episodes.item() == 0

    def get_flat_views(self, times: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the observations and actions in `times`, with a row for each step of each env."""
        rows, actions = self.rows[times], self.unclipped_actions[times]
        return rows.reshape(-1, rows.shape[2]), actions.reshape(-1, actions.shape[2])

    def __bytes__(self) -> bytes:
        return self.steps[: self.pos].tobytes()

    def size(self) -> int:
        return self.pos

    def get(self, batch_size: int | None = None) -> Iterator[Any]:
        """Yield the valid steps in a random order, as SB3's minibatches of tensors."""
        rows, actions = self.get_flat_views(slice(self.pos))
        columns = [actions, *map(np.ravel, (self.values, self.log_probs, self.advantages, self.returns))]
        order = np.random.permutation(np.flatnonzero(self.steps["valid"][: self.pos]))
        samples_class: type = DictRolloutBufferSamples if self.layout.is_dict else RolloutBufferSamples
        if self.layout.n_masks:
            samples_class = (
                MaskableDictRolloutBufferSamples if self.layout.is_dict else MaskableRolloutBufferSamples
            )
            columns.append(~self.layout.get_illegal_view(rows))
        for start in range(0, len(order), batch_size or max(len(order), 1)):
            index = order[start:][:batch_size]
            obs = obs_as_tensor(self.layout.unpack_rows(rows[index]), self.device)
            yield samples_class(
                obs, *(torch.as_tensor(column[index], device=self.device) for column in columns)
            )

    def compute_returns_and_advantage(self, last_values: Any = None, dones: Any = None) -> None:
        """Compute the λ-return G, the baseline V(s) and the advantage G − V(s) of every step.

        The arguments are optional. As in SB3, `last_values` and `dones` replace V after the last step.
        """
        if last_values is not None:
            last, ended = self.steps[self.pos - 1], np.asarray(False if dones is None else dones, bool)
            running = last["terminated"] + last["truncated"] == 0
            values = np.where(ended, 0, torch.as_tensor(last_values).numpy(force=True).ravel())
            last["next_value"][running] = values[running]
        if self._compute_returns is None:
            self._compute_returns = bind(compute_returns, self.steps, example_args=(0, 1.0, 1.0))
        self._compute_returns(self.pos, self.gamma, self.gae_lambda)

    def restart_episodes(self) -> None:
        """Discard the stored steps, after every env has been reset."""
        self.pos, self.full = 0, True
        self.truncate_episodes(np.zeros(self.n_envs))

    def truncate_episodes(self, values: np.ndarray) -> None:
        """Truncate the running episodes. `values` holds V of each env's last observation."""
        if self.pos:
            last = self.steps[self.pos - 1]
            running = last["terminated"] + last["truncated"] == 0
            last["truncated"][running], last["next_value"][running] = 1, values[running]
        self.at_episode_start[:], self._in_batch[:], self.running_episodes[0], self.was_truncated = (
            True,
            False,
            0,
            True,
        )

    def begin_batch(self, n_episodes: int = 2**62) -> None:
        """Start a batch, which takes the next `n_episodes` that begin."""
        self.pos, self.full, self.activations_valid, self.was_truncated = 0, False, True, False
        self.episodes_to_start[0], self.valid_count[0] = n_episodes, 0

    def add_step(
        self, collector: Collector, unclipped_actions: np.ndarray, values: np.ndarray, log_probs: np.ndarray
    ) -> bool:
        """Store the latest step of `collector`. Return whether it truncated any episode."""
        t = self.pos
        if t == len(self.steps) or self._bound_values is not values:
            self.bind_add_step(collector, unclipped_actions, values, log_probs)
        self.pos = t + 1
        return self._add_step(t)

    def bind_add_step(
        self, collector: Collector, unclipped_actions: np.ndarray, values: np.ndarray, log_probs: np.ndarray
    ) -> Callable[[int], bool]:
        """Return `add_step` as a kernel that takes the time index. It is valid until the arrays grow."""
        if self.pos == len(self.steps):
            self._grow_arrays()
        if self._bound_values is not values:
            arrays = self.rows, self.unclipped_actions, self.steps
            state = (
                self.at_episode_start,
                self._in_batch,
                self.episodes_to_start,
                self.running_episodes,
                self.valid_count,
            )
            step = collector.transitions.rows, collector.valid, unclipped_actions, values, log_probs
            self._bound_values, self._add_step = (
                values,
                bind(_add_step, *arrays, *state, *step, example_args=(0,)),
            )
        return self._add_step

    def _grow_arrays(self) -> None:
        self._validate_length(self.pos + 1)
        extra_length = min(self.pos, self._max_length - self.pos)
        self.rows, self.unclipped_actions, self.steps = (
            np.concatenate([array, np.zeros_like(array[:extra_length])], dtype=array.dtype)
            for array in (self.rows, self.unclipped_actions, self.steps)
        )
        self._bound_values = self._compute_returns = None

    def _validate_length(self, length: int) -> None:
        if length > self._max_length:
            raise ValueError(
                f"a rollout may hold {self._max_length:,} steps of each env, and this one needs {length:,}: "
                "make n_steps or n_episodes smaller, or give the env a time limit"
            )


@kernel
def _add_step(
    all_rows: np.ndarray,
    all_actions: np.ndarray,
    steps: np.ndarray,
    at_episode_start: np.ndarray,
    in_batch: np.ndarray,
    episodes_to_start: np.ndarray,
    running_episodes: np.ndarray,
    valid_count: np.ndarray,
    transitions: np.ndarray,
    valid: np.ndarray,
    actions: np.ndarray,
    values: np.ndarray,
    log_probs: np.ndarray,
    t: int,
) -> bool:
    any_truncated = False
    if t:
        set_next_values(steps, values, t)
    for env in range(len(transitions)):
        for i in range(all_rows.shape[2]):
            all_rows[t, env, i] = transitions[env, OBS_OFFSET + i]
        for i in range(actions.shape[1]):
            all_actions[t, env, i] = actions[env, i]
        step, transition = steps[t, env], get_fields(transitions[env])
        terminated = transition.terminated > 0
        truncated = transition.truncated > 0 and not terminated
        is_first = at_episode_start[env] and valid[env]
        # An episode joins the batch as it begins. Taking the first to end would favour short ones.
        if is_first and episodes_to_start[0]:
            in_batch[env], episodes_to_start[0], running_episodes[0] = (
                True,
                episodes_to_start[0] - 1,
                running_episodes[0] + 1,
            )
        step.reward, step.value, step.next_value, step.log_prob = (
            transition.reward,
            values[env],
            0,
            log_probs[env],
        )
        step.action, step.terminated, step.truncated = actions[env, 0], terminated, truncated
        step.episode_start, step.valid = is_first, in_batch[env]
        valid_count[0] += in_batch[env]
        at_episode_start[env] = terminated or truncated or not valid[env]
        if at_episode_start[env] and in_batch[env]:
            in_batch[env], running_episodes[0] = False, running_episodes[0] - 1
        any_truncated |= truncated
    return any_truncated


@helper
def set_next_values(steps: np.ndarray, values: np.ndarray, t: int) -> None:
    """Store `values`, from time `t`, as the next values of step `t − 1` unless it ended its episode."""
    for env in range(len(values)):
        step = steps[t - 1, env]
        if not (step.terminated or step.truncated):
            step.next_value = values[env]


@kernel
def compute_returns(steps: np.ndarray, length: int, gamma: float, lam: float) -> None:
    """Compute the λ-returns of `steps[:length]`, bootstrapping on truncation and after the last step."""
    for t in range(min(length, len(steps)) - 1, -1, -1):
        for env in range(steps.shape[1]):
            step = steps[t, env]
            has_next_return = t + 1 < length and not step.truncated
            discount = gamma * (1 - step.terminated)
            x, c = compute_lambda_terms(
                step.reward, discount, step.next_value, lam if has_next_return else 0.0
            )
            step.lambda_return = x + c * steps[t + 1, env].lambda_return if has_next_return else x
            step.baseline, step.advantage = step.value, step.lambda_return - step.value
