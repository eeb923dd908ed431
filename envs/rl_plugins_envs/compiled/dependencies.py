"""Detect, within one process, that a value which compiled code has frozen has changed."""

import functools
from collections.abc import Callable
from operator import call, is_
from typing import Any

import numpy as np

# An array of more bytes takes too long to compare at every step.
MAX_SMALL_ARRAY_BYTES = 4096
_generation = 0


def expire_large_arrays() -> None:
    """Make the next `is_current` of every Dependencies compare large arrays too."""
    global _generation
    _generation += 1


def get_generation() -> int:
    """Return the number of calls of `expire_large_arrays`."""
    return _generation


class Dependencies:
    """The variables and the array contents that were read to compile some functions."""

    def __init__(self) -> None:
        self._getters: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._small_arrays: list[tuple[np.ndarray, bytes]] = []
        self._large_arrays: list[tuple[np.ndarray, bytes]] = []
        self._generation = _generation

    def read_variable(self, getter: Callable[..., Any], *arguments: Any) -> Any:
        """Return `getter(*arguments)`, and record the result."""
        value = getter(*arguments)
        self._getters.append(functools.partial(getter, *arguments))
        self._values.append(value)
        return value

    def read_array(self, array: np.ndarray) -> bytes:
        """Return the contents of `array`, and record them."""
        arrays = self._large_arrays if array.nbytes > MAX_SMALL_ARRAY_BYTES else self._small_arrays
        arrays.append((array, contents := array.tobytes()))
        return contents

    def is_current(self) -> bool:
        """Return whether every recorded variable and array is unchanged."""
        if self._generation != _generation:
            if any(array.tobytes() != contents for array, contents in self._large_arrays):
                return False
            self._generation = _generation
        for array, contents in self._small_arrays:
            if array.tobytes() != contents:
                return False
        return all(map(is_, map(call, self._getters), self._values))  # noqa: B912  `strict=` is slow.
