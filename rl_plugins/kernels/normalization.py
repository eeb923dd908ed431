"""Running normalisation of observations and rewards, and rescaling of actions.

x̂ = clip((x − mean) / √(var + ε))        G ← γ·G + r        r̂ = clip(r / √(var(G) + ε))
"""

import math
from typing import NamedTuple

import numpy as np

from rl_plugins.kernels.jit import helper, inline_helper, kernel
from rl_plugins_envs.structs import struct

SETTINGS = np.dtype(
    (np.record, [("gamma", "f8"), ("epsilon", "f8"), ("training", "?"), ("scales_rewards", "?")]), align=True
)
# The dtypes that a Box can have in a raw row.
RAW_DTYPES = tuple(map(np.dtype, ("f4", "f8", "u1", "i1", "i2", "u2")))


@struct
class RunningMoments(NamedTuple):
    """The running moments of a vector, as contiguous float64 arrays, so that loops over it vectorise."""

    sample_count: np.ndarray  # one element
    mean: np.ndarray
    var: np.ndarray
    clip: np.ndarray
    scale: np.ndarray  # 1 / √(var + ε)


@struct
class RowMapping(NamedTuple):
    """The tables and moments that convert a row of raw observations into a row for the network."""

    # For each normalised part: its index in RAW_DTYPES, its raw offset in items, its column, and its size.
    boxes: np.ndarray
    # For each other part, and the masks: the raw offset, the network's offset and the length, in bytes.
    copies: np.ndarray
    moments: RunningMoments  # of the entries of the normalised parts


@helper
def update_moments(moments: RunningMoments, rows: np.ndarray, epsilon: float) -> None:
    """Add each of `rows` to the running moments, by Welford's algorithm (1962)."""
    mean, var = moments.mean, moments.var
    for row in range(len(rows)):
        moments.sample_count[0] += 1
        values, weight = rows[row], 1 / moments.sample_count[0]
        for i in range(len(values)):
            deviation = values[i] - mean[i]
            mean[i] += weight * deviation
            var[i] = (1 - weight) * (var[i] + weight * deviation * deviation)
    for i in range(len(var)):
        moments.scale[i] = 1 / math.sqrt(var[i] + epsilon)


@inline_helper
def scale_and_clip(value: float, scale: float, clip: float) -> float:
    return min(max(np.float64(value) * scale, -clip), clip)


@inline_helper
def read_boxes(mapping: RowMapping, raw_row: np.ndarray, out: np.ndarray) -> None:
    """Copy the entries of the normalised parts into the float64 vector `out`."""
    start = 0
    for box in range(len(mapping.boxes)):
        dtype_index, offset, size = mapping.boxes[box, 0], mapping.boxes[box, 1], mapping.boxes[box, 3]
        if dtype_index == 0:
            copy_items(raw_row, offset, out, start, size)
        elif dtype_index == 1:
            copy_items(raw_row.view(np.float64), offset, out, start, size)
        elif dtype_index == 2:
            copy_items(raw_row.view(np.uint8), offset, out, start, size)
        elif dtype_index == 3:
            copy_items(raw_row.view(np.int8), offset, out, start, size)
        elif dtype_index == 4:
            copy_items(raw_row.view(np.int16), offset, out, start, size)
        else:
            copy_items(raw_row.view(np.uint16), offset, out, start, size)
        start += size


@inline_helper
def write_row(mapping: RowMapping, raw_row: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """Fill the network's row `out`. `values` is the result of `read_boxes` for `raw_row`."""
    start = 0
    for box in range(len(mapping.boxes)):
        column, size = mapping.boxes[box, 2], mapping.boxes[box, 3]
        stop, moments, entries = start + size, mapping.moments, out[column : column + size]
        raw, mean = values[start:stop], moments.mean[start:stop]
        scale, clip = moments.scale[start:stop], moments.clip[start:stop]
        for i in range(size):
            entries[i] = scale_and_clip(raw[i] - mean[i], scale[i], clip[i])
        start = stop
    for part in range(len(mapping.copies)):
        source, target, length = mapping.copies[part, 0], mapping.copies[part, 1], mapping.copies[part, 2]
        copy_items(raw_row.view(np.uint8), source, out.view(np.uint8), target, length)


@kernel
def normalize_rows(mapping: RowMapping, raw_rows: np.ndarray, values: np.ndarray, out: np.ndarray) -> bool:
    """Normalise `raw_rows` into `out`, and return whether all the raw values were finite.

    `values` is scratch space for one row.
    """
    non_finite_count = 0
    for i in range(len(raw_rows)):
        read_boxes(mapping, raw_rows[i], values)
        write_row(mapping, raw_rows[i], values, out[i])
        for j in range(len(values)):
            non_finite_count += not abs(values[j]) < math.inf
    return not non_finite_count


@kernel
def rescale_actions(actions: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
    """Map each row of `actions` from [−1, 1] to [bounds[0], bounds[1]]."""
    for row in range(len(actions)):
        for i in range(actions.shape[1]):
            low, high = bounds[0, i], bounds[1, i]
            out[row, i] = min(max(low + (np.float64(actions[row, i]) + 1) / 2 * (high - low), low), high)


@inline_helper
def copy_items(source: np.ndarray, offset: int, target: np.ndarray, start: int, length: int) -> None:
    """Copy `length` items from `source[offset:]` to `target[start:]`."""
    source_items, target_items = source[offset : offset + length], target[start : start + length]
    for i in range(length):
        target_items[i] = source_items[i]
