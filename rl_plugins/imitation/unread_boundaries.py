"""Detecting episode boundaries in columns that an importer does not read, which would merge episodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

TRUE_WORDS, FALSE_WORDS = ("1", "1.0", "1,0", "true", "yes", "x"), ("0", "0.0", "0,0", "false", "no", "")


def has_all_boundaries(arrays: Mapping[str, Any]) -> bool:
    """Return whether arrays of these names mark the end of every episode, whatever its cause."""
    names = arrays.keys()
    return bool(names & {"episodes", "episode_starts", "dones"}) or names >= {"terminated", "truncated"}


def find_boundary_column(arrays: Mapping[str, Any], unread: Mapping[str, pl.Series]) -> str | None:
    """Return the name of an `unread` column that marks episode boundaries which `arrays` lack."""
    known_ends = np.zeros(len(arrays["actions"]) - 1, dtype=bool)
    for name in arrays.keys() & {"terminated", "truncated"}:
        known_ends |= np.ravel(arrays[name])[:-1] != 0
    if "steps" in arrays:
        known_ends |= np.diff(np.ravel(arrays["steps"])) <= 0
    for name, column in unread.items():
        interpretations = _infer_episode_ends(column.cast(pl.String).fill_null("").str.to_lowercase())
        if interpretations and all((ends & ~known_ends).any() for ends in interpretations):
            return name
    return None


def _infer_episode_ends(cells: pl.Series) -> list[np.ndarray]:
    """Return each plausible interpretation of a column, as a mask of episode ends without the last row."""
    if cells.is_in(TRUE_WORDS + FALSE_WORDS).all():
        flags = cells.is_in(TRUE_WORDS).to_numpy()
        # Isolated flags mark either the last row of each episode or the first.
        if not (flags[1:] & flags[:-1]).any():
            return [flags[:-1], flags[1:]] if flags[0] else [flags[:-1]]
    changes = (cells[1:] != cells[:-1]).to_numpy()
    if changes.sum() + 1 == cells.n_unique() <= len(cells) / 2:  # Each label has one block of rows.
        return [changes]
    numbers = cells.str.replace(",", ".").cast(pl.Float64, strict=False).to_numpy()
    restarts = numbers[1:] == numbers[0]
    is_counter = ((np.diff(numbers) > 0) | restarts).all() and restarts.mean() < 0.5 and changes.all()
    return [restarts] if is_counter else []
