"""Detecting that something which was built from a user's objects is stale."""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import numpy as np
import torch

TRAINING_FLAG = "training"
PLAIN_DATA_TYPES = (
    torch.Tensor,
    np.ndarray,
    int,
    float,
    list,
    tuple,
    torch.distributions.Distribution,
    type(None),
)


class Fingerprint:
    """The contents of some dicts, and of the dicts among their values.

    Given the `vars` of a network's modules, that covers their layers, weights, hooks, options and replaced
    methods. `read` returns any other state. In the `loose` dicts, an attribute that holds plain data may
    change, as it may in a module that torch itself runs.
    """

    def __init__(self, exact: Sequence[Any], loose: Sequence[Any], read: Callable[[], Any] = tuple) -> None:
        self._tables, self._exact_count, self._read = [*exact, *loose], len(exact), read
        self._values_read = read()
        self._copy_tables()

    def is_current(self) -> bool:
        try:
            if self._read() != self._values_read or any(self._empty_dicts):
                return False
            if self._copies == self._tables:
                return True
        except RuntimeError, ValueError:  # A tensor or an array was replaced, and compared by its values.
            pass
        # Most often, only the flag of the training mode has changed.
        old, new = self._list_tracked_objects(self._copies), self._list_tracked_objects(self._tables)
        if is_same := len(old) == len(new) and all(map(is_, old, new, strict=True)):
            self._copy_tables()
        return is_same

    def _copy_tables(self) -> None:
        self._empty_dicts = [
            x for table in self._tables for x in table.values() if isinstance(x, dict) and not x
        ]
        self._copies = [*map(_copy_table, self._tables)]

    def _list_tracked_objects(self, tables: list[Any]) -> list[Any]:
        """Return the objects in `tables` whose identity must not change."""
        objects = []
        for i, table in enumerate(tables):
            for name, value in table.items():
                if isinstance(value, dict):
                    objects += [*value.keys(), *map(_unwrap_value, value.values())]
                elif not (
                    name is TRAINING_FLAG
                    or (i >= self._exact_count and isinstance(_unwrap_value(value), PLAIN_DATA_TYPES))
                ):
                    objects.append(_unwrap_value(value))
        return objects


class _IdentityWrapper:
    """Compares by identity alone. A dict also tries `==`, which a new one-element tensor could pass."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


def _copy_table(table: dict, is_nested: bool = False) -> dict:
    copy = dict(table)
    for name, value in table.items():
        if isinstance(value, dict):
            if value and not is_nested:  # Empty dicts are faster to test separately.
                copy[name] = _copy_table(value, is_nested=True)
        elif isinstance(value, torch.Tensor) and value.numel() == 1:
            copy[name] = _IdentityWrapper(value)
    return copy


def _unwrap_value(value: Any) -> Any:
    return value.value if isinstance(value, _IdentityWrapper) else value


class Cache:
    """Keeps each function's latest result, for as long as it is called with the very is_same objects.

    The function must read nothing but its arguments. Then nothing that it has built can be stale.
    """

    def __init__(self) -> None:
        self._entries: dict[Callable, tuple[tuple, Any]] = {}

    def __call__[Result](self, build: Callable[..., Result], *arguments: Any) -> Result:
        entry = self._entries.get(build)
        if entry is None or not all(map(is_, arguments, entry[0])):  # noqa: B912  A keyword argument is slow.
            entry = self._entries[build] = arguments, build(*arguments)
        return entry[1]

    def __reduce__(self) -> tuple:
        return Cache, ()  # In a copy, views would no longer share memory with their arrays.
