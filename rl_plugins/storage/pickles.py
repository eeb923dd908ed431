"""Reading the pickles in SB3's files as data.

The unpickler imports nothing and calls nothing: it only records the calls that the pickle requests. Values,
spaces and SB3's schedules are then built from those records. Anything else becomes `Unavailable`.
"""

import functools
import io
import pickle
import pickletools
import re
from collections import deque
from collections.abc import Callable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule

from rl_plugins.storage.values import (
    MAX_DEPTH,
    Unavailable,
    find_unavailable,
    make_multi_binary,
    resolve_class,
)

MAX_VALUES, MAX_TUPLES = 10**6, 10**4
# Classes whose instances are read as a dict of their attributes.
PLAIN_OBJECTS = ("VecNormalize", "RunningMeanStd")

# No callable is ever called, but a file that requests one of these is malicious, and is rejected entirely.
UNSAFE_CALLABLES = re.compile(
    r"(os|posix|nt|subprocess|shutil|socket|_?io|runpy|importlib|pty|sys)\."
    r"(?!(BytesIO|StringIO|stat_result|terminal_size|uname_result)$).*"
    r"|(builtins|__builtin__)\.(eval|exec|open|compile|__import__)|pathlib\..*Path\.\w+"
)
# SB3's function that only wraps a schedule. Up to 2.6, each `load` adds one.
SCHEDULE_WRAPPER = "stable_baselines3.common.utils.get_schedule_fn.<locals>.<lambda>"
# The name of a record that cloudpickle has given a function's state, however that release creates functions.
FUNCTION = "cloudpickle.function"


class UnsafePickleError(ValueError):
    """The error for a pickle that would run a command or open a file if it were unpickled."""


class _CallRecord:
    """A recorded call of `name`, with the state and items that the pickle then assigns to its result.

    A subclass, as opposed to an instance, represents the name without a call.
    """

    name = ""
    args: tuple
    state: Any
    items: list[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if UNSAFE_CALLABLES.fullmatch(cls.name):
            raise UnsafePickleError(f"its pickle would call {cls.name}, which no saved model needs")
        if cls.name.endswith("._make_skeleton_class"):  # A class from a script, whose instances may follow.
            return _make_record_class(f"{args[3].get('__module__')}.{args[1]}")
        record = super().__new__(cls)
        record.args, record.state, record.items = args, None, []
        if cls.name.endswith("._class_setstate"):
            return args[0]
        if cls.name.endswith("._function_setstate"):  # cloudpickle drops this call's result.
            vars(args[0]).update(name=FUNCTION, state=args[1])
        return record

    def __call__(self, *args: Any) -> _CallRecord:
        return _CallRecord()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def extend(self, values: list[Any]) -> None:
        self.items += values


class _Unpickler(pickle.Unpickler):
    """An unpickler that substitutes a `_CallRecord` subclass for every global name."""

    def find_class(self, module: str, name: str) -> type:
        return _make_record_class(f"{module}.{name}")


@functools.lru_cache(maxsize=256)
def _make_record_class(name: str) -> type:
    return type("Record", (_CallRecord,), {"name": name})


def read_pickle(data: bytes) -> Any:
    """Return the value in the pickle `data`, with `Unavailable` for each part that would require code."""
    tuple_count = 0
    # Python's unpickler trusts lengths and memo indices, and recurses without a limit to hash a tuple.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        tuple_count += opcode.name.startswith("TUPLE")
        index = argument if isinstance(argument, int) and opcode.name.endswith("PUT") else 0
        if max(count, index) > MAX_VALUES or tuple_count > MAX_TUPLES:
            raise ValueError(f"its pickle has more than {MAX_VALUES:,} values or {MAX_TUPLES:,} tuples")
        if opcode.name == "FRAME" and isinstance(argument, int) and argument > len(data):
            raise ValueError(
                f"its pickle is truncated: a frame has {argument:,} bytes, and the pickle {len(data):,}"
            )
    return _Builder().build(_Unpickler(io.BytesIO(data)).load(), 0)


def read_tensors(data: bytes) -> Any:
    """Read what `torch.save` has written, including NumPy's scalars, which a schedule may leave as a rate."""
    substitutes: list[Any] = [(_make_record_class("numpy.dtype"), "numpy.dtype")]
    substitutes += [(_build_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    with torch.serialization.safe_globals(substitutes):
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _build_scalar(dtype: _CallRecord, data: bytes) -> float:
    return _build_array(data, _Builder().build(dtype, 0), (), "C").item()


class _Builder:
    """A converter from recorded calls to values, which limits their total number and depth."""

    def __init__(self) -> None:
        self._remaining_values = MAX_VALUES  # A short pickle can refer to the same value many times.

    def build(self, value: Any, depth: int) -> Any:
        self._count_value(depth)
        while (wrapped := _get_wrapped_schedule(value)) is not None:
            self._count_value(depth)
            value = wrapped
        build = functools.partial(self.build, depth=depth + 1)
        match value:
            case list() | tuple():
                return type(value)(map(build, value))
            case dict():
                return {build(key): build(part) for key, part in value.items()}
            case type():
                return resolve_class(vars(value)["name"])
            case _CallRecord():
                return _build_from_record(value, build)
            case set() | frozenset():
                return {*map(build, value)}
        return value

    def _count_value(self, depth: int) -> None:
        self._remaining_values -= 1
        if self._remaining_values < 0 or depth > 2 * MAX_DEPTH:
            raise ValueError(
                f"its pickle is too large or too deeply nested: the limits are {MAX_VALUES:,} values and "
                f"{2 * MAX_DEPTH} levels"
            )


def _get_wrapped_schedule(value: object) -> object | None:
    """Return the schedule inside one of SB3's wrappers, or None for any other value."""
    if not isinstance(value, _CallRecord):
        return None
    if value.name == "stable_baselines3.common.utils.FloatSchedule":
        return value.state["value_schedule"]
    if value.name == FUNCTION and _get_function_name(value) == SCHEDULE_WRAPPER:
        [schedule] = _get_closure_values(value)
        return schedule
    return None


def _build_from_record(record: _CallRecord, build: Callable[[Any], Any]) -> Any:
    """Return the value that `record` describes, or `Unavailable`. `build` converts nested values."""
    library, short_name = record.name.partition(".")[0], record.name.rpartition(".")[2]
    match library, short_name, record.args:
        case "numpy", "dtype", (str(code), *_) if re.fullmatch(r"[biuf]\d", code):
            return np.dtype(code).newbyteorder(record.state[1])
        case "numpy", "scalar", (dtype, data):
            return _build_array(data, build(dtype), (), "C")[()]
        case "numpy", "_frombuffer", (data, dtype, shape, "C" | "F" as order):
            return _build_array(data, build(dtype), shape, order)
        case "numpy", "_frombuffer", (data, dtype, shape, "K", axis_order):  # a transposed array
            array = _build_array(data, build(dtype), shape, "C")
            return array if isinstance(array, Unavailable) else array.transpose(axis_order)
        case "numpy", "_reconstruct", _:
            _, shape, dtype, is_fortran, data = record.state
            return _build_array(data, build(dtype), shape, "F" if is_fortran else "C")
        case "collections", "deque", (*_,):
            return deque(build(record.items))
        case "collections", "OrderedDict", ():
            return build(dict(record.items))
        case "pathlib", "PosixPath" | "WindowsPath", parts:  # as text, on any operating system
            return str((PureWindowsPath if short_name == "WindowsPath" else PurePosixPath)(*build(parts)))
        case "stable_baselines3", "TrainFreq", arguments:
            return build(arguments)
        case "stable_baselines3", "TrainFrequencyUnit" | "GoalSelectionStrategy", (value,):
            return (
                build(value) if short_name == "TrainFrequencyUnit" else ("future", "final", "episode")[value]
            )
        case "stable_baselines3", "ConstantSchedule", _:
            return ConstantSchedule(float(build(record.state["val"])))
        case "stable_baselines3", "LinearSchedule", _:
            return LinearSchedule(
                *(float(build(record.state[key])) for key in ("start", "end", "end_fraction"))
            )
        case "stable_baselines3", _, _ if short_name in PLAIN_OBJECTS:
            return build(record.state)
        case _ if record.name == FUNCTION:
            return _build_schedule(record, build)
        case _ if isinstance(record.state, dict) and "_np_random" in record.state and "dtype" in record.state:
            return _build_space(record.name, build(record.state))
    return Unavailable(f"it is a pickled {record.name or 'object'}, which could run code")


def _build_array(data: bytes, dtype: object, shape: tuple[int, ...], order: Literal["C", "F"]) -> Any:
    if not isinstance(dtype, np.dtype):
        return Unavailable("it is an array with a non-numeric dtype")
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _build_space(class_name: str, attributes: dict[str, Any]) -> spaces.Space | Unavailable:
    """Recognise a space by its attributes, which Gym's spaces and subclasses share with Gymnasium's."""
    match attributes:
        case {"low": low, "high": high}:
            return spaces.Box(low, high, dtype=low.dtype)
        case {"nvec": nvec, "dtype": dtype}:
            return spaces.MultiDiscrete(nvec, dtype=dtype, start=attributes.get("start"))
        case {"n": n, "dtype": dtype} if attributes.get("_shape", attributes.get("shape")) == ():
            return spaces.Discrete(n, start=attributes.get("start", 0), dtype=dtype)
        case {"n": n, "dtype": dtype} if dtype == np.int8:
            return make_multi_binary(n)
        case {"spaces": dict(entries)}:
            return find_unavailable(entries) or spaces.Dict(list(entries.items()))
    return Unavailable(f"it is a {class_name}, not a Box, Discrete, MultiDiscrete, MultiBinary or Dict space")


def _build_schedule(function: _CallRecord, build: Callable[[Any], Any]) -> Schedule | Unavailable:
    """Return the schedule for one of the closures that SB3 used before 2.7, without reading its code."""
    match name := _get_function_name(function):
        case "stable_baselines3.common.utils.constant_fn.<locals>.func":
            [value] = build(_get_closure_values(function))
            return ConstantSchedule(float(value))
        case "stable_baselines3.common.utils.get_linear_fn.<locals>.func":
            end, end_fraction, start = map(float, build(_get_closure_values(function)))
            return LinearSchedule(start, end, end_fraction)
    return Unavailable(f"it is the function {name}, which could run code")


def _get_function_name(function: _CallRecord) -> str:
    slots = function.state[1]
    return ".".join([slots["__module__"] or "", slots["__qualname__"]])


def _get_closure_values(function: _CallRecord) -> list[Any]:
    """Return the values of the function's free variables, in the alphabetical order of their names."""
    return [cell.args[0] for cell in function.state[1]["__closure__"]]
