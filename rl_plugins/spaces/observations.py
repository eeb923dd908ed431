"""The layout of observations from any supported space as rows of one float32 array.

With one representation, the collectors, the replay buffer and the compiled route are each written and
compiled once. A row holds the float32 values first, followed by the raw bytes of any 8-bit and 16-bit
integers, so an image takes one byte per pixel. Rows hold what SB3's policies expect: categories count from 0,
and images are channel-first.
"""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecTransposeImage

FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass
class ObservationPart:
    """One entry of a Dict observation, or the whole observation of any other space."""

    key: str | None
    space: Any  # as the policy sees it
    start: int | np.ndarray = 0  # the env's first category
    channel_last: bool = False  # in the env
    offset: int = 0  # in the row: in bytes if `is_packed`, otherwise in float32s

    def __post_init__(self) -> None:
        self.shape: tuple[int, ...] = self.space.shape
        self.size = math.prod(self.shape)
        self.dtype: np.dtype = np.dtype(np.float32)  # in the row

    @property
    def is_packed(self) -> bool:
        return self.dtype.itemsize < 4

    @property
    def byte_offset(self) -> int:
        return self.offset * (1 if self.is_packed else 4)

    @property
    def category_counts(self) -> list[int]:
        """The number of categories of each entry, or an empty list if the part is not categorical."""
        if isinstance(self.space, spaces.Discrete):
            return [int(self.space.n)]
        return self.space.nvec.tolist() if isinstance(self.space, spaces.MultiDiscrete) else []

    def select_value(self, obs: Any) -> Any:
        """Return this part of `obs`, which is one observation or a batch."""
        return obs if self.key is None else obs[self.key]

    def get_view(self, rows: np.ndarray) -> np.ndarray:
        """Return a view of this part in `rows`, with shape `(len(rows), *shape)`."""
        if self.dtype == rows.dtype:
            return rows[:, self.offset : self.offset + self.size].reshape(len(rows), *self.shape)
        raw_bytes = rows.view(np.uint8)[
            :, self.byte_offset : self.byte_offset + self.size * self.dtype.itemsize
        ]
        return raw_bytes.view(self.dtype).reshape(len(rows), *self.shape)


class ObservationLayout:
    """The offset and dtype of each part of an observation in a row.

    `space` is `env_space` as the policy sees it.

    :param normalized: Store 8-bit and 16-bit Boxes as float32, because normalised values are not integers.
    :param exact: Store a Box as float64 if float32 would round it. Normalisation would amplify that error.
    :param bytes_only: Pack only uint8 and bool, as replay files before version 3 do.
    :param n_masks: The length of the action mask, which follows the observation in the same row.
    """

    def __init__(
        self,
        env_space: spaces.Space,
        normalized: bool = False,
        exact: bool = False,
        bytes_only: bool = False,
        n_masks: int = 0,
    ) -> None:
        self.env_space = env_space
        entries = env_space.spaces.items() if isinstance(env_space, spaces.Dict) else [(None, env_space)]
        self.parts = [_make_part(key, space) for key, space in entries]
        self.keys, self.is_dict = [part.key for part in self.parts], isinstance(env_space, spaces.Dict)
        # A list of pairs keeps the env's order of keys, which a dict would have sorted.
        pairs = [(part.key, part.space) for part in self.parts if part.key is not None]
        self.space = spaces.Dict(pairs) if self.is_dict else self.parts[0].space
        self.starts = [(part.key, np.ravel(part.start).tolist()) for part in self.parts]
        self.has_nonzero_start = any(any(starts) for _, starts in self.starts)

        for part in self.parts:
            dtype, is_box = part.space.dtype, isinstance(part.space, spaces.Box)
            if isinstance(part.space, spaces.MultiBinary) or is_image_space(part.space):
                # VecNormalize changes the space of an image that it normalises.
                part.dtype = np.dtype(np.uint8)
            elif is_box and exact and not np.can_cast(dtype, np.float32):
                part.dtype = np.dtype(np.float64)
            elif is_box and not normalized and dtype in (np.uint8, np.bool_):
                part.dtype = np.dtype(np.uint8)
            elif is_box and not (normalized or bytes_only) and dtype in (np.int8, np.int16, np.uint16):
                part.dtype = dtype
        self.dtypes = [part.dtype for part in self.parts]
        self.float32_parts = [part for part in self.parts if part.dtype == np.float32]
        self.float64_parts = [part for part in self.parts if part.dtype == np.float64]
        low: list[float] = []
        high: list[float] = []
        for part in self.float32_parts:
            part.offset = len(low)
            low += [0 if part.category_counts else -FLOAT32_MAX] * part.size
            high += [n - 1 for n in part.category_counts] or [FLOAT32_MAX] * part.size
        # The minimum and the maximum valid value of each float32 in a row.
        self.bounds = np.array([low, high], dtype=np.float32)
        end = 4 * len(low)
        for part in self.parts:
            if part.is_packed:
                part.offset = end + end % part.dtype.itemsize
                end = part.offset + part.size * part.dtype.itemsize
        self.width = math.ceil(end / 4)
        for part in self.float64_parts:
            part.offset = self.width + self.width % 2
            self.width = part.offset + 2 * part.size
        self.n_masks, self.mask_offset = n_masks, 4 * self.width  # in bytes
        self.width += 2 * math.ceil(n_masks / 8)

    def matches(self, other: ObservationLayout) -> bool:
        """Return whether `other` has the same `space` and key order, which Dict equality ignores."""
        return self.space == other.space and [p.key for p in self.parts] == [p.key for p in other.parts]

    def allocate_rows(self, row_count: int) -> np.ndarray:
        return np.zeros((row_count, self.width), dtype=np.float32)

    def get_illegal_view(self, rows: np.ndarray) -> np.ndarray:
        """Return a view of the masks in `rows`. True means illegal, so a zeroed row allows every action."""
        return rows.view(np.bool_)[:, self.mask_offset : self.mask_offset + self.n_masks]

    def get_mask_kwargs(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the `action_masks` keyword for sb3-contrib's policies, or {} if `n_masks` is 0."""
        return {"action_masks": ~self.get_illegal_view(rows)} if self.n_masks else {}

    def make_writer(self, rows: np.ndarray) -> Any:
        """Return an object whose `[i] = obs` and `[:] = batch` pack an env's observations into `rows`."""
        writer = _PartsWriter(self.parts, rows)
        return writer if self.is_dict or self.has_nonzero_start else writer.views[0]

    def unpack_rows(self, rows: np.ndarray) -> Any:
        """Return `rows` as the batch that the policy expects, without copying."""
        return {p.key: p.get_view(rows) for p in self.parts} if self.is_dict else self.parts[0].get_view(rows)

    def pack_rows(self, batch: Any, rows: np.ndarray) -> None:
        """Write `batch`, in the format that `unpack_rows` returns, into `rows`."""
        for part in self.parts:
            view = part.get_view(rows)
            view[...] = np.asarray(part.select_value(batch)).reshape(view.shape)

    def copy_observations(self, rows: np.ndarray) -> Any:
        """Return a copy of `rows` as a batch that `predict` accepts."""
        parts = {}
        for part in self.parts:
            view = part.get_view(rows)
            values = view.astype(np.int64) + part.start if part.category_counts else view
            is_exact = np.array_equal(cast := values.astype(part.space.dtype), values)
            parts[part.key] = cast if is_exact else values.copy()  # as after VecNormalize on integers
        return parts if self.is_dict else parts[None]

    def subtract_start(self, obs: Any) -> Any:
        """Return the env's `obs` with its categories counted from 0."""
        if not self.has_nonzero_start:
            return obs
        parts = {part.key: np.asarray(part.select_value(obs)) - part.start for part in self.parts}
        return parts if self.is_dict else parts[None]


class _PartsWriter:
    """A writer for Dict observations and for spaces with a non-zero `start`."""

    def __init__(self, parts: list[ObservationPart], rows: np.ndarray) -> None:
        self.parts = parts
        self.views = [
            np.moveaxis(p.get_view(rows), 1, -1) if p.channel_last else p.get_view(rows) for p in parts
        ]
        self.starts = [part.start if np.any(part.start) else None for part in parts]

    def __setitem__(self, index: int | slice, obs: Any) -> None:
        for part, view, start in zip(self.parts, self.views, self.starts, strict=True):
            view[index] = part.select_value(obs) if start is None else part.select_value(obs) - start


def copy_masks(
    source_layout: ObservationLayout, source: np.ndarray, target_layout: ObservationLayout, target: np.ndarray
) -> None:
    """Copy the action masks of the rows `source` into the rows `target`."""
    target_layout.get_illegal_view(target)[:] = source_layout.get_illegal_view(source)


def keep_channel_order(space: spaces.Space) -> spaces.Space:
    """Return a space equal to `space` whose images an ObservationLayout will not transpose."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, keep_channel_order(part)) for key, part in space.items()])
    if _has_channels_last(space):
        space = copy.copy(space)
        space.channels_first = True  # type: ignore[attr-defined]
    return space


def _has_channels_last(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box) or hasattr(space, "channels_first"):
        return False
    return is_image_space(space) and not is_image_space_channels_first(space)


def _make_part(key: str | None, space: spaces.Space) -> ObservationPart:
    if isinstance(space, spaces.Discrete):
        return ObservationPart(key, spaces.Discrete(int(space.n)), int(space.start))
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        return ObservationPart(key, spaces.MultiDiscrete(space.nvec), space.start)
    if isinstance(space, spaces.Box) and _has_channels_last(space):
        return ObservationPart(
            key, keep_channel_order(VecTransposeImage.transpose_space(space)), channel_last=True
        )
    if isinstance(space, spaces.Box | spaces.MultiBinary) and space.shape:
        return ObservationPart(key, space)
    location, advice = "", "gymnasium.wrappers.FlattenObservation turns most others into a Box"
    if key is not None:
        location, advice = f" in the entry {key!r}", f"FilterObservation leaves an entry out, and {advice}"
    raise ValueError(
        f"observations of {space}{location} are not supported: use Box, Discrete, a flat MultiDiscrete, "
        f"MultiBinary or one Dict of those. {advice}"
    )
