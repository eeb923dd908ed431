"""What callbacks find in `self.locals`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

# By a local's name, a function that computes it for the latest step, perhaps with others.
type LocalSources = dict[str, Callable[[], dict[str, Any]]]


class StepLocals(dict):
    """A step's locals are computed when one is first read, since most callbacks read few or none."""

    # dict's own methods would miss the locals that are not computed yet.
    get, keys, items, values = Mapping.get, Mapping.keys, Mapping.items, Mapping.values  # type: ignore[assignment]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.sources: LocalSources = {}
        self.computed: dict[str, Any] = {}
        self._contents: list[bytes] = []

    def __missing__(self, name: str) -> Any:
        values = self.sources[name]()
        self.computed |= values
        self._contents += map(_copy_bytes, values.values())
        dict.update(self, values)
        return values[name]

    def __contains__(self, name: object) -> bool:
        return name in self.sources or super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*super().__iter__(), *self.sources]))

    def __len__(self) -> int:
        return len([*self.__iter__()])

    def __reduce__(self) -> tuple:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self}

    def update(self, other: Any = (), /, **kwargs: Any) -> None:
        if other is not self:  # SB3's `update_locals` passes this very dict.
            super().update(other, **kwargs)

    def clear_computed(self) -> None:
        for name in self.computed:
            self.pop(name, None)
        self.computed, self._contents = {}, []

    def list_edited(self) -> list[str]:
        """Return the names of the locals whose arrays a callback has changed in place."""
        if (contents := [*map(_copy_bytes, self.computed.values())]) == self._contents:
            return []
        return [name for name, a, b in zip(self.computed, contents, self._contents, strict=False) if a != b]


def _copy_bytes(value: Any) -> bytes:
    """Return the bytes of the arrays in `value`."""
    if (cls := type(value)) is np.ndarray:
        return value.tobytes()
    if cls is list:
        return b""
    if isinstance(value, dict):
        return b"".join(map(_copy_bytes, value.values()))
    return value.numpy(force=True).tobytes() if cls is torch.Tensor else b""
