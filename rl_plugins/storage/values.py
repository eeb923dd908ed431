"""Converting Python values to and from JSON.

A type that JSON lacks is written as {"$type": ...}. Arrays are stored separately, and referred to by name.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl_plugins.spaces.observations import keep_channel_order
from rl_plugins.storage.classes import find_class, get_qualified_name

# The file's size bounds every other space: by its arrays of bounds, or by the weights that it needs.
MAX_MULTI_BINARY_SIZE = 2**24
PRIMITIVE_TYPES = {int, float, str}
LEAF_TYPES = {
    *PRIMITIVE_TYPES,
    bool,
    type(None),
    spaces.Box,
    spaces.Discrete,
    spaces.MultiDiscrete,
    spaces.MultiBinary,
}
TENSOR_TYPES = {
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.float32,
    torch.float64,
}
MAX_DEPTH = 20


@dataclass(frozen=True)
class Unavailable:
    """A placeholder for a value that cannot be read from a file, so that the caller must supply it."""

    reason: str


def encode_value(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Return `value` as JSON data, and add the arrays that it contains to `arrays`."""

    def encode_item(item: Any) -> Any:
        return encode_value(item, arrays)

    match value:
        case np.generic():
            return encode_item(value.item())
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [item if type(item) in PRIMITIVE_TYPES else encode_item(item) for item in value]
        case tuple():
            return {"$tuple": encode_item(list(value))}
        case set():
            return {"$set": encode_item(list(value))}
        case deque():
            return {"$deque": [encode_item(list(value)), value.maxlen]}
        case np.ndarray() if value.dtype == object:
            return {"$objects": [encode_item(value.shape), encode_item(value.ravel().tolist())]}
        case np.ndarray():
            name = f"{len(arrays)}.npy"
            arrays[name] = value
            return {"$array": name}
        case torch.Tensor():
            return {"$tensor": encode_item(value.detach().cpu().numpy())}
        case spaces.Dict():
            return {"$Dict": encode_item(list(value.spaces.items()))}
        case spaces.Box():
            return {
                "$Box": encode_item(
                    [value.low, value.high, *["channels first"] * hasattr(value, "channels_first")]
                )
            }
        case spaces.Discrete():
            return {"$Discrete": encode_item([value.n, value.start, value.dtype.name])}
        case spaces.MultiDiscrete():
            return {"$MultiDiscrete": encode_item([value.nvec, value.start])}
        case spaces.MultiBinary():
            return {"$MultiBinary": encode_item(value.n)}
        case Mapping() if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode_item(item) for key, item in value.items()}
        case Mapping():
            return {"$pairs": encode_item([list(pair) for pair in value.items()])}
        case type():
            return {"$class": get_qualified_name(value)}
        case _:
            return {"$unsaved": type(value).__name__}


def decode_value(value: Any, read_array: Callable[[str], np.ndarray]) -> Any:
    """Invert `encode_value`. `read_array` returns the array with a given name."""
    if isinstance(value, list):
        return [item if type(item) in PRIMITIVE_TYPES else decode_value(item, read_array) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: decode_value(item, read_array) for key, item in value.items()}
    match list(fields.items()):
        case [("$tuple", items)]:
            return tuple(items)
        case [("$set", items)]:
            return set(items)
        case [("$deque", [items, max_length])]:
            return deque(items, max_length)
        case [("$objects", [shape, items])]:
            return np.fromiter(items, dtype=object).reshape(shape)
        case [("$array", name)]:
            return read_array(name)
        case [("$tensor", array)]:
            return torch.from_numpy(array)
        case [("$Dict", pairs)]:
            return spaces.Dict(pairs)
        case [("$Box", [low, high, "channels first"])]:
            return keep_channel_order(spaces.Box(low, high, dtype=low.dtype))
        case [("$Box", [low, high])]:
            return spaces.Box(low, high, dtype=low.dtype)
        case [("$Discrete", [n, start, *dtype])]:  # Older files have no dtype.
            return spaces.Discrete(n, start=start, dtype=dtype[0] if dtype else np.int64)
        case [("$MultiDiscrete", [nvec, start])]:
            return spaces.MultiDiscrete(nvec, dtype=nvec.dtype, start=start)
        case [("$MultiBinary", n)]:
            return make_multi_binary(n)
        case [("$pairs", pairs)]:
            return dict(pairs)
        case [("$class", name)]:
            return resolve_class(name)
        case [("$unsaved", name)]:
            return Unavailable(f"a {name} cannot be stored without pickle")
    return fields


def resolve_class(name: str) -> type | Unavailable:
    """Return the class with the qualified `name`, if it is imported and a file may refer to it."""
    return find_class(name) or Unavailable(f"{name} is not an imported class that a model may use")


def make_multi_binary(shape: int | Sequence[int]) -> spaces.MultiBinary:
    """Return a MultiBinary space, after validating the size of a `shape` from a file."""
    if math.prod(np.ravel(shape).tolist()) > MAX_MULTI_BINARY_SIZE:
        raise ValueError(f"a MultiBinary may have {MAX_MULTI_BINARY_SIZE:,} entries, not {shape}")
    return spaces.MultiBinary(shape)


def is_storable(value: Any, allow_arrays: bool = True, depth: int = 0) -> bool:
    """Return whether `value` is equal after encoding and decoding.

    An instance of a subclass, such as an Enum or a defaultdict, is not storable, since it would lose its
    type.
    """
    value_type = type(value)
    if value_type in (list, tuple, set, deque, dict, OrderedDict):
        items = value.items() if isinstance(value, dict) else value
        return depth < MAX_DEPTH and all(
            type(item) in PRIMITIVE_TYPES or is_storable(item, allow_arrays, depth + 1) for item in items
        )
    if value_type is np.ndarray:
        return allow_arrays and not value.dtype.hasobject
    if value_type in (torch.Tensor, torch.nn.Parameter):
        return allow_arrays and value.layout is torch.strided and value.dtype in TENSOR_TYPES
    if value_type is spaces.Dict:
        return all(map(is_storable, value.values()))
    return value_type in LEAF_TYPES or isinstance(
        value, type | np.integer | np.bool_ | np.float32 | np.float64
    )


def find_unavailable(value: object) -> Unavailable | None:
    """Return the first `Unavailable` in `value` or in its nested containers, or None."""
    if isinstance(value, dict | list | tuple | deque):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(find_unavailable, items)), None)
    return value if isinstance(value, Unavailable) else None
