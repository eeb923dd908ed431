"""Deduplicated storage of image observations.

A frame is one channel of an image. A slot holds references to the frames of its obs and its next_obs. A frame
that equals one of the same env's latest image is referenced again instead of being stored again. Nothing is
assumed about stacking or padding, so a slot always returns exactly what was stored. Python frees a frame when
the last slot that references it is overwritten.
"""

import functools
import math
from collections.abc import Hashable, Iterator
from types import ModuleType
from typing import Any, TypeGuard

import numpy as np
import psutil
from gymnasium import spaces

from rl_plugins_envs import optional

# For smaller frames, the overhead of deduplication exceeds the memory that it saves.
MIN_FRAME_PIXELS = 1024
# What Python and its allocator add to each stored frame.
FRAME_OVERHEAD_BYTES = 48
# After this many transitions, their mean size is used to estimate the memory of a full buffer.
ESTIMATE_TRANSITIONS = 256


def is_frame_space(space: spaces.Space) -> TypeGuard[spaces.Box]:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3


def get_available_memory() -> int:
    return psutil.virtual_memory().available


def require_memory(buffer_size: int, item_count: int, item_bytes: float, qualifier: str) -> None:
    """Raise MemoryError unless `item_count` more items of `item_bytes` bytes fit in memory.

    `buffer_size` and `qualifier`, such as "at least", are for the message.
    """
    required, available = item_count * item_bytes, get_available_memory()
    if required > available:
        raise MemoryError(
            f"buffer_size={buffer_size:,} needs {qualifier} {required / 1e9:,.1f} GB, at "
            f"{item_bytes:,.0f} bytes a transition, and {available / 1e9:,.1f} GB is available: "
            "choose a smaller buffer_size"
        )


class FrameStore:
    """Frames by slot: `slots[slot, 0]` holds those of obs, and `slots[slot, 1]` those of next_obs."""

    def __init__(self, shape: tuple[int, ...], capacity: int, compress: bool) -> None:
        _import_lz4()  # A missing lz4 must fail now, not at the first save.
        self.shape, self.compress, self._capacity = shape, compress, capacity
        self._frame_size, index_bytes = math.prod(shape[1:]), 2 * shape[0] * 8
        require_memory(
            capacity,
            capacity,
            index_bytes + (0 if compress else self._frame_size + FRAME_OVERHEAD_BYTES),
            "at least",
        )
        self.slots = np.empty((capacity, 2, shape[0]), dtype=object)
        # For each stream, the frames of its latest image: uncompressed, and as they are stored.
        self._latest_frames: dict[Hashable, tuple[list[bytes], list[bytes]]] = {}
        self._stored_count = self._stored_bytes = 0

    def store_transition(self, slot: int, stream: Hashable, obs: np.ndarray, next_obs: np.ndarray) -> bool:
        """Store `obs` and `next_obs` in `slot`. Return whether `obs` is the last next_obs of `stream`."""
        if self._stored_count == ESTIMATE_TRANSITIONS and self._capacity > ESTIMATE_TRANSITIONS:
            require_memory(
                self._capacity,
                self._capacity - ESTIMATE_TRANSITIONS,
                self._stored_bytes / ESTIMATE_TRANSITIONS,
                "about another",
            )
        previous, stored = self._latest_frames.get(stream, ([], []))
        raw = [frame.tobytes() for image in (obs, next_obs) for frame in image]
        candidates, stored, new_bytes = previous + raw, stored.copy(), 0
        for index, frame in enumerate(raw, len(previous)):
            first_index = candidates.index(frame)
            if first_index == index:
                stored.append(_compress_frame(frame) if self.compress else frame)
                new_bytes += len(stored[-1]) + FRAME_OVERHEAD_BYTES
            else:
                stored.append(stored[first_index])
        depth = len(obs)
        # Without dtype=object, NumPy would convert the frames to strings and drop their trailing zeros.
        self.slots[slot] = np.array(stored[-2 * depth :], dtype=object).reshape(2, depth)
        self._latest_frames[stream] = raw[depth:], stored[-depth:]
        if previous:  # A stream's first step shares no frames, so it would bias the estimate.
            self._stored_count, self._stored_bytes = self._stored_count + 1, self._stored_bytes + new_bytes
        return raw[:depth] == previous

    def decode_images(
        self, obs_frames: np.ndarray, next_obs_frames: np.ndarray, obs: np.ndarray, next_obs: np.ndarray
    ) -> None:
        """Decode each row of frame references into that row of the contiguous `obs` or `next_obs`."""
        frames = np.concatenate([obs_frames, next_obs_frames], axis=1).ravel().tolist()
        slices = _compute_frame_slices(len(obs), obs.strides[0], self.shape[0], self._frame_size)
        targets = obs.data.cast("B"), next_obs.data.cast("B")
        if self.compress:
            frames = self._decompress_frames(frames)
        for frame, (target_index, byte_slice) in zip(frames, slices, strict=True):
            targets[target_index][byte_slice] = frame

    def _decompress_frames(self, frames: list[bytes]) -> Iterator[bytes]:
        """Yield `frames` decompressed, one sample at a time.

        A sample's two images may share frames, and memory that is freed soon stays in the CPU cache.
        """
        decompress, size, frames_per_sample = _import_lz4().decompress, self._frame_size, 2 * self.shape[0]
        for start in range(0, len(frames), frames_per_sample):
            decompressed: dict[int, bytes] = {}
            for frame in frames[start : start + frames_per_sample]:
                if (raw := decompressed.get(key := id(frame))) is None:
                    raw = decompressed[key] = decompress(frame, size)
                yield raw

    def state_dict(self, slot_count: int) -> dict[str, Any]:
        """Return the first `slot_count` slots as arrays, always compressed.

        `data` is the concatenated frames, `lengths` their sizes, and `index` the frame numbers of each slot.
        """
        frame_indices: dict[bytes, int] = {}
        used = self.slots[:slot_count]
        index = np.fromiter(
            (frame_indices.setdefault(frame, len(frame_indices)) for frame in used.flat), np.int64, used.size
        )
        frames = list(frame_indices if self.compress else map(_compress_frame, frame_indices))
        return {
            "index": index.reshape(used.shape),
            "lengths": np.fromiter(map(len, frames), np.int64, len(frames)),
            "data": np.frombuffer(b"".join(frames), np.uint8),
        }

    def parse_state(self, state: dict[str, Any], slot_count: int) -> np.ndarray:
        """Validate `state`, from `state_dict`, and return its `slot_count` slots for `replace_slots`."""
        index, lengths, data = state["index"], state["lengths"], state["data"]
        if (
            index.shape != (slot_count, *self.slots.shape[1:])
            or not ((index >= 0) & (index < len(lengths))).all()
        ):
            raise ValueError(
                f"the frame index has shape {index.shape}; expected {(slot_count, *self.slots.shape[1:])}, "
                f"with values below {len(lengths)}"
            )
        if data.dtype != np.uint8 or lengths.min(initial=1) < 1 or lengths.sum() != data.size:
            raise ValueError(
                f"the frame lengths sum to {lengths.sum()}, and data has {data.size} {data.dtype} values; "
                "expected positive lengths that sum to the size of uint8 data"
            )
        if not self.compress:
            require_memory(self._capacity, len(lengths), self._frame_size + FRAME_OVERHEAD_BYTES, "at least")
        frames, ends, view = np.empty(len(lengths), dtype=object), lengths.cumsum().tolist(), data.data
        for i, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            frame = bytes(view[start:end])
            try:
                raw = _import_lz4().decompress(frame, self._frame_size)
            except _import_lz4().LZ4BlockError:
                raw = b""
            if len(raw) != self._frame_size:
                raise ValueError(f"frame {i} does not decompress to {self._frame_size} pixels")
            frames[i] = frame if self.compress else raw
        return frames[index]

    def replace_slots(self, slots: np.ndarray) -> None:
        self.slots[: len(slots)], self.slots[len(slots) :] = slots, None
        self._stored_count = (
            ESTIMATE_TRANSITIONS + 1 if len(slots) > ESTIMATE_TRANSITIONS else self._stored_count
        )


@functools.lru_cache(maxsize=8)
def _compute_frame_slices(
    sample_count: int, row_bytes: int, depth: int, frame_size: int
) -> list[tuple[int, slice]]:
    """Return the target (0 for obs, 1 for next_obs) and the byte slice of each frame of a batch."""
    starts = (
        (target_index, i * row_bytes + k * frame_size)
        for i in range(sample_count)
        for target_index in (0, 1)
        for k in range(depth)
    )
    return [(target_index, slice(start, start + frame_size)) for target_index, start in starts]


@functools.cache
def _import_lz4() -> ModuleType:
    optional.require_feature("Frame storage")
    import lz4.block

    return lz4.block


def _compress_frame(frame: bytes) -> bytes:
    return _import_lz4().compress(frame, store_size=False)
