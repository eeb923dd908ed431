"""A uniform replay buffer with n-step windows.

The transitions of all envs share one ring buffer. Each row stores the offset to the next step of its episode.
That step is newer, so it is overwritten later than the row. A window therefore never includes stale data,
another episode, or steps after `truncate_episodes`.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rl_plugins.experience.batch import Batch
from rl_plugins.experience.buffers.frames import FrameStore, get_available_memory
from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.normalizer import Normalizer, Statistics, make_network_layout
from rl_plugins.experience.sb3_wrappers.vec_normalize_kernels import bind_vec_normalize_batch
from rl_plugins.experience.transitions import (
    OBS_OFFSET,
    Transitions,
    find_invalid_row,
    get_fields,
    validate_transitions,
)
from rl_plugins.kernels.chain import chain_calls
from rl_plugins.kernels.jit import bind, get_compiled_call, kernel
from rl_plugins.kernels.rng import sample_uniform
from rl_plugins.spaces.observations import ObservationLayout, copy_masks
from rl_plugins_envs import checks, optional

EMPTY_BUFFER_MESSAGE = "the replay buffer is empty: there is nothing to train on yet"


class ReplayBuffer:
    """A ring buffer of transitions. With `frames`, observations are stored there, not in the rows."""

    _bound_batches: tuple[Batch, Batch] | None = None  # the output and the input of `_normalize_batch`
    _normalize_batch: Callable[[], None]

    def __init__(
        self, layout: ObservationLayout, capacity: int, n_actions: int, frames: FrameStore | None = None
    ) -> None:
        self.layout, self.capacity, self.n_actions, self.frames = layout, capacity, n_actions, frames
        try:
            width = OBS_OFFSET if frames else OBS_OFFSET + 2 * layout.width
            self.transitions = Transitions(np.zeros((capacity, width), dtype=np.float32))
        except MemoryError as error:
            raise MemoryError(f"buffer_size={capacity:,} does not fit in memory: {error}") from None
        if (size := self.transitions.rows.nbytes) > 2**26 and size > (available := get_available_memory()):
            warnings.warn(
                f"buffer_size={capacity:,} takes {size / 1e9:.1f} GB once it is full, and only "
                f"{available / 1e9:.1f} GB of memory is available",
                stacklevel=2,
            )
        self._next_offsets = np.zeros(capacity, dtype=np.int32)  # 0 where no next step is stored
        self._added_count = np.zeros(1, dtype=np.int64)
        # The index of the latest step of each env's running episode, or −1, by (stream, number of envs).
        # Steps from the collector and steps from `add_rows` are separate streams.
        self._latest_steps: dict[tuple[str, int], np.ndarray] = {}
        self._statistics: Statistics | None = None

    @property
    def added_count(self) -> int:
        return self._added_count.item()

    def __len__(self) -> int:
        return min(self._added_count.item(), self.capacity)

    def truncate_episodes(self) -> None:
        """End the running episodes, so that no window joins earlier steps to later ones."""
        for steps in self._latest_steps.values():
            steps.fill(-1)

    def attach_collector(self, collector: Collector | None, statistics: Statistics | None) -> None:
        """Bind `add` to store the latest step of `collector`, and `sample` to normalise with `statistics`."""
        self._statistics, self._bound_batches = statistics, None
        self._network_layout = make_network_layout(self.layout.space, statistics, self.layout.n_masks)
        if collector is not None:
            self.add = self._bind_add(collector.transitions.rows, collector.valid, "collected")

    def add_rows(self, rows: np.ndarray, valid: np.ndarray) -> None:
        self._bind_add(rows, valid, "given")()

    def set_last_rewards(self, rewards: np.ndarray) -> None:
        slots = np.arange(self.added_count - len(rewards), self.added_count) % self.capacity
        self.transitions.reward[slots] = rewards

    def sample(self, rng: np.ndarray, gamma: float, out: Batch) -> None:
        """Fill `out` with random windows, normalised by the attached statistics."""
        self._sample_slots(rng, out)
        if self._statistics is not None:
            self.gather_windows(gamma, self._bind_normalization(self._statistics, out))
            self._normalize_batch()
        elif self.frames:
            self.gather_windows(gamma, out)
        else:
            self._gather_rows(gamma, out)

    def _bind_normalization(self, statistics: Statistics, out: Batch) -> Batch:
        """Bind `_normalize_batch` to write `out`, if it does not yet. Return the raw batch that it reads."""
        if self._bound_batches is None or self._bound_batches[0] is not out:
            raw, layout, row_count = out, self.layout, len(out.obs)
            if layout.dtypes != self._network_layout.dtypes:
                raw = out._replace(
                    obs=layout.allocate_rows(row_count), next_obs=layout.allocate_rows(row_count)
                )
            if isinstance(statistics, Normalizer):
                self._normalize_batch = statistics.bind_batch(layout, raw, self._network_layout, out)
            else:
                self._normalize_batch = bind_vec_normalize_batch(
                    statistics, layout, raw, self._network_layout, out
                )
            self._bound_batches = out, raw
        return self._bound_batches[1]

    def get_sample_kernels(self, rng: np.ndarray, gamma: float, out: Batch) -> tuple[Callable[[], None], ...]:
        """Return the two kernels that together do `sample`, if there are no frames and no VecNormalize."""
        sample_slots = functools.partial(self._sample_slots, rng, out)
        if self._statistics is None:
            return sample_slots, functools.partial(self._gather_rows, gamma, out)
        gather = functools.partial(self._gather_rows, gamma, self._bind_normalization(self._statistics, out))
        return sample_slots, chain_calls(get_compiled_call(gather), get_compiled_call(self._normalize_batch))

    def gather_windows(self, gamma: float, out: Batch) -> None:
        """Fill `out` with the raw windows that start at `out.slot`."""
        self._gather_rows(gamma, out)
        if frames := self.frames:
            frames.decode_images(
                frames.slots[out.slot, 0], frames.slots[out.last_slot, 1], out.obs, out.next_obs
            )

    def clear(self) -> None:
        self._added_count[0] = 0
        self.truncate_episodes()

    def state_dict(self) -> dict[str, Any]:
        return {
            "added": self.added_count,
            "rows": self.transitions.rows[: len(self)],
            "ahead": self._next_offsets[: len(self)],
            "exact": bool(self.layout.float64_parts),
            "packed": True,
            "n_masks": self.layout.n_masks,
        } | ({"frames": self.frames.state_dict(len(self))} if self.frames else {})

    def accepts_state(self, state: dict[str, Any]) -> bool:
        return "shape" not in state  # Only SB3ReplayAdapter's state has that key.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Validate and load `state`. If it exceeds `capacity`, its newest transitions are kept."""
        added_count = checks.validate_int("added", state["added"])
        rows, next_offsets = state["rows"], state["ahead"]
        if "frames" in state:
            optional.require_feature("Frame storage")
        # Kernels index with these values unchecked. All are validated before anything is overwritten.
        exact, packed = (checks.validate_bool(name, state.get(name, False)) for name in ("exact", "packed"))
        if (n_masks := self.layout.n_masks) != state.get("n_masks", 0):
            raise ValueError(
                f"the replay has {state.get('n_masks', 0)} entries in its action masks; expected {n_masks}"
            )
        layout = ObservationLayout(self.layout.space, exact=exact, bytes_only=not packed, n_masks=n_masks)
        width = OBS_OFFSET if self.frames and "frames" in state else OBS_OFFSET + 2 * layout.width
        if rows.dtype != np.float32 or rows.shape[1:] != (width,):
            raise ValueError(
                f"rows has shape {rows.shape} and dtype {rows.dtype}; expected float32 rows of width {width}"
            )
        if len(rows) > added_count or (added_count and not len(rows)):
            raise ValueError(
                f"rows holds {len(rows)} transitions, which is inconsistent with added={added_count}"
            )
        newer_counts = np.roll(np.arange(len(rows), dtype=np.int32)[::-1], added_count % max(len(rows), 1))
        if (
            next_offsets.shape != newer_counts.shape
            or not ((next_offsets >= 0) & (next_offsets <= newer_counts)).all()
        ):
            raise ValueError(
                "ahead refers to a step that is not stored; expected an offset to a newer row, or 0"
            )
        if not (((actions := Transitions(rows).action) >= 0) & (actions <= self.n_actions - 1)).all():
            raise ValueError(
                f"rows holds an action outside the action space; expected 0 to {self.n_actions - 1}"
            )
        if layout.dtypes != self.layout.dtypes:
            state = state | {"rows": (rows := self._convert_rows(Transitions(rows), layout))}
        if self.layout.float64_parts:
            validate_transitions(self.layout, Transitions(rows), "in the replay")
        elif (invalid_index := find_invalid_row(np.ascontiguousarray(rows), self.layout.bounds)) >= 0:
            validate_transitions(
                self.layout, Transitions(rows[invalid_index : invalid_index + 1]), "in the replay"
            )
        if self.frames:
            state = state | {
                "rows": rows[:, :OBS_OFFSET],
                "frames": self._parse_saved_frames(self.frames, state),
            }

        self.clear()
        self._added_count[0] = added_count if len(rows) == self.capacity else min(len(rows), self.capacity)
        order = slice(None) if len(rows) == self.capacity else np.argsort(-newer_counts)[-self.capacity :]
        self._copy_from_state(state, order)

    def _convert_rows(self, steps: Transitions, layout: ObservationLayout) -> np.ndarray:
        """Return the rows of `steps`, which have `layout`, in this buffer's layout."""
        converted = Transitions.zeros(self.layout, len(steps.rows))
        converted.rows[:, :OBS_OFFSET] = steps.rows[:, :OBS_OFFSET]
        self.layout.pack_rows(layout.unpack_rows(steps.obs), converted.obs)
        self.layout.pack_rows(layout.unpack_rows(steps.next_obs), converted.next_obs)
        copy_masks(layout, steps.obs, self.layout, converted.obs)
        copy_masks(layout, steps.next_obs, self.layout, converted.next_obs)
        return converted.rows

    def _copy_from_state(self, state: dict[str, Any], order: slice | np.ndarray) -> None:
        self.transitions.rows[: len(self)] = state["rows"][order]
        self._next_offsets[: len(self)] = state["ahead"][order]
        if self.frames:
            self.frames.replace_slots(state["frames"][order])

    def _parse_saved_frames(self, frames: FrameStore, state: dict[str, Any]) -> np.ndarray:
        row_count = len(state["rows"])
        if "frames" in state:
            return frames.parse_state(state["frames"], row_count)
        # Version 1 has the images in its rows.
        converted = FrameStore(frames.shape, row_count, compress=True)
        for slot, images in enumerate(zip(*self._unpack_images(state["rows"]), strict=True)):
            converted.store_transition(slot, None, *images)
        # The round trip merges equal frames.
        return frames.parse_state(converted.state_dict(row_count), row_count)

    def _unpack_images(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        steps = Transitions(rows)
        return self.layout.unpack_rows(steps.obs), self.layout.unpack_rows(steps.next_obs)

    def _bind_add(self, rows: np.ndarray, valid: np.ndarray, stream: str) -> Callable[[], object]:
        latest_steps = self._latest_steps.setdefault((stream, len(rows)), np.full(len(rows), -1))
        add = bind(
            _add_rows, self.transitions.rows, self._next_offsets, latest_steps, self._added_count, rows, valid
        )
        if (frames := self.frames) is None:
            return add
        (obs, next_obs), capacity, added_count = self._unpack_images(rows), self.capacity, self._added_count

        def add_with_frames() -> None:
            for step_index, env in enumerate(valid.nonzero()[0].tolist(), added_count.item()):
                frames.store_transition(step_index % capacity, (stream, env), obs[env], next_obs[env])
            add()

        return add_with_frames

    @functools.cached_property
    def _sample_slots(self) -> Callable[[np.ndarray, Batch], None]:
        return bind(
            _sample_uniformly, self._added_count, self.capacity, example_args=self._make_example_args()
        )

    @functools.cached_property
    def _gather_rows(self) -> Callable[[float, Batch], None]:
        return bind(
            _gather_rows,
            self.transitions.rows,
            self._next_offsets,
            example_args=(1.0, self._make_example_args()[1]),
        )

    def _make_example_args(self) -> tuple[np.ndarray, Batch]:
        return np.zeros(1, np.uint64), Batch.zeros(self.layout, 1, 1)

    def __getstate__(self) -> dict[str, Any]:
        # The callables are bound kernels, which are bound again on demand.
        state = {name: value for name, value in vars(self).items() if not callable(value)}
        return state | {"_bound_batches": None}


@kernel
def _add_rows(
    ring: np.ndarray,
    next_offsets: np.ndarray,
    latest_steps: np.ndarray,
    added_count: np.ndarray,
    rows: np.ndarray,
    valid: np.ndarray,
) -> None:
    for env in range(len(rows)):
        if valid[env]:
            step_index, previous = added_count[0], latest_steps[env]
            slot = step_index % len(ring)
            for i in range(ring.shape[1]):
                ring[slot, i] = rows[env, i]
            next_offsets[slot] = 0
            if previous >= 0 and step_index - previous < len(ring):
                next_offsets[previous % len(ring)] = step_index - previous
            step = get_fields(rows[env])
            latest_steps[env] = -1 if step.terminated or step.truncated else step_index
            added_count[0] += 1


@kernel
def _sample_uniformly(added_count: np.ndarray, capacity: int, rng: np.ndarray, out: Batch) -> None:
    if not added_count[0]:
        raise ValueError(EMPTY_BUFFER_MESSAGE)
    for i in range(len(out.slot)):
        out.slot[i] = int(sample_uniform(rng) * min(added_count[0], capacity))


@kernel
def _gather_rows(ring: np.ndarray, next_offsets: np.ndarray, gamma: float, batch: Batch) -> None:
    width, n_steps = (ring.shape[1] - OBS_OFFSET) // 2, batch.rewards.shape[1]
    # This is a separate loop, so that the cache misses of these scattered rows overlap.
    for i, slot in enumerate(batch.slot):
        batch.action[i] = int(get_fields(ring[slot]).action)
    for i, first in enumerate(batch.slot):
        last, has_step = first, True
        for step in range(n_steps):
            if step > 0:
                has_step = next_offsets[last] > 0
                last = (last + next_offsets[last]) % len(ring)
            batch.rewards[i, step] = get_fields(ring[last]).reward if has_step else 0.0
            batch.discounts[i, step] = (
                1.0 if not has_step else 0.0 if get_fields(ring[last]).terminated else gamma
            )
        batch.last_slot[i] = last
        obs, next_obs = ring[first, OBS_OFFSET:], ring[last, OBS_OFFSET + width :]
        for j in range(width):
            batch.obs[i, j], batch.next_obs[i, j] = obs[j], next_obs[j]
