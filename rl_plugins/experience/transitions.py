"""Transitions as rows of one float32 array, and their validation."""

from typing import Any

import numpy as np

from rl_plugins.errors import NonFiniteError
from rl_plugins.kernels.jit import helper, inline_helper, kernel
from rl_plugins.spaces.observations import ObservationLayout

# A transition's row begins with these fields. Its obs starts at column OBS_OFFSET, followed by next_obs.
FIELDS_DTYPE = np.dtype(
    (np.record, [(name, "f4") for name in ("action", "reward", "terminated", "truncated")])
)
OBS_OFFSET = 4


class Transitions:
    """Rows of (action, reward, terminated, truncated, obs, next_obs), with a view of each field.

    `next_obs` is the true successor, never the first observation of the next episode.
    """

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        self.action, self.reward, self.terminated, self.truncated = self.rows[:, :OBS_OFFSET].T
        self.obs, self.next_obs = np.hsplit(self.rows[:, OBS_OFFSET:], 2)

    def __reduce__(self) -> tuple[type, tuple[np.ndarray]]:
        return Transitions, (self.rows,)  # Views that are copied separately no longer share memory.

    @classmethod
    def zeros(cls, layout: ObservationLayout, row_count: int) -> Transitions:
        return cls(np.zeros((row_count, OBS_OFFSET + 2 * layout.width), dtype=np.float32))


@inline_helper
def get_fields(row: np.ndarray) -> Any:
    """Return a record view of the action, reward and done flags of a transition's `row`."""
    return row[:OBS_OFFSET].view(FIELDS_DTYPE)[0]


@helper
def is_in_bounds(obs: np.ndarray, bounds: np.ndarray) -> bool:
    is_valid = True
    for i in range(bounds.shape[1]):
        is_valid &= (bounds[0, i] <= obs[i]) & (obs[i] <= bounds[1, i])
    return is_valid


@kernel
def find_invalid_row(rows: np.ndarray, bounds: np.ndarray) -> int:
    """Return the index of the first row with a non-finite reward or a value outside `bounds`, or −1."""
    width = (rows.shape[1] - OBS_OFFSET) // 2
    for i, row in enumerate(rows):
        is_valid = is_in_bounds(row[OBS_OFFSET:], bounds) and is_in_bounds(row[OBS_OFFSET + width :], bounds)
        if not (is_valid and np.isfinite(get_fields(row).reward)):
            return i
    return -1


def validate_observations(layout: ObservationLayout, rows: np.ndarray, context: str) -> None:
    """Raise an error for the first value in `rows` that is non-finite or outside `layout.bounds`.

    `context` is inserted into the message, for example "at step 4".
    """
    for part in layout.float32_parts + layout.float64_parts:
        values = part.get_view(rows).reshape(len(rows), part.size)
        if part.dtype == np.float64:
            is_valid = np.isfinite(values)
        else:
            low, high = layout.bounds[:, part.offset : part.offset + part.size]
            is_valid = (low <= values) & (values <= high)
        if not is_valid.all():
            row, column = np.argwhere(~is_valid)[0]
            name = "observation" if part.key is None else f"observation {part.key!r}"
            value = values[row, column] + np.broadcast_to(part.start, part.size)[column]
            if not np.isfinite(value):
                raise NonFiniteError(f"non-finite {name} {context}: entry {column} is {value}")
            raise ValueError(f"{name} {context} is outside its space: entry {column} is {value:g}")


def validate_transitions(layout: ObservationLayout, transitions: Transitions, context: str) -> None:
    validate_observations(layout, transitions.obs, context)
    validate_observations(layout, transitions.next_obs, context)
    if len(non_finite := transitions.reward[~np.isfinite(transitions.reward)]):
        raise NonFiniteError(f"non-finite reward {context}: {non_finite[0]}")
