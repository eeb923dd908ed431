"""Static analysis of whether a function is pure: it depends only on its arguments, and has no effects."""

import builtins
import dis
import functools
import math
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

PURE_BUILTINS = (
    abs,
    all,
    any,
    bool,
    divmod,
    enumerate,
    float,
    int,
    isinstance,
    len,
    list,
    max,
    min,
    pow,
    range,
)
PURE_FUNCTIONS = (
    *PURE_BUILTINS,
    reversed,
    round,
    sorted,
    str,
    sum,
    tuple,
    zip,
    np.array,
    np.clip,
    np.interp,
    np.where,
)
NUMPY_ATTRIBUTES = {"pi", "e", "inf", "array", "clip", "interp", "where", "float32", "float64"}
# The attributes that may be read, in addition to those that a visited object defines.
READABLE_ATTRIBUTES = {*dir(math), *NUMPY_ATTRIBUTES, "get", "item", "items", "keys", "values"}
READABLE_ATTRIBUTES |= {name for name, value in vars(np).items() if isinstance(value, np.ufunc)}
WRITE_OPCODES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SLICE", "STORE_SUBSCR", "DELETE_", "IMPORT_")
# A function that refers to more values than this is treated as impure.
MAX_CONSTANTS = 10_000


class ImpureError(Exception):
    """The signal that a value cannot be shown to be pure."""


def find_constants(function: object) -> list[Any] | None:
    """Return every value that `function` reads apart from its arguments, or None if it may be impure."""
    collector = _ConstantCollector()
    try:
        collector.visit_value(function)
    except ImpureError, RecursionError:
        return None
    return (
        collector.constants
        if collector.read_attributes <= READABLE_ATTRIBUTES | collector.defined_attributes
        else None
    )


class _ConstantCollector:
    """A visitor of the values that a function can reach. It raises ImpureError at any unsafe one."""

    def __init__(self) -> None:
        self.constants: list[Any] = []
        self.read_attributes: set[str] = set()
        self.defined_attributes: set[str] = set()

    def visit_value(self, value: Any) -> None:
        self.constants.append(type(value).__name__)
        if len(self.constants) > MAX_CONSTANTS:
            raise ImpureError
        for part in self._iterate_children(value):
            self.visit_value(part)

    def _iterate_children(self, value: Any) -> Iterator[Any]:
        """Record `value` if it is a constant, and otherwise yield the values that it refers to."""
        match value:
            case None | int() | float() | str() | range() | np.number() | np.bool_():
                self.constants.append(repr(value))
            case np.ndarray() if not value.dtype.hasobject and value.size <= MAX_CONSTANTS:
                self.constants.append(value.tobytes())
            case _ if type(value) in (list, tuple):
                yield from value
            case _ if type(value) is dict:
                yield from value.items()
            case np.ufunc() if getattr(np, value.__name__, None) is value:
                pass
            case BuiltinFunctionType() if value.__self__ is math:
                pass
            case _ if any(value is function for function in (*PURE_FUNCTIONS, math, np)):
                pass
            case type() if value.__module__ == "builtins" and issubclass(value, Exception):
                pass
            case functools.partial():
                yield from (value.func, value.args, value.keywords)
            case MethodType():
                yield from (value.__func__, value.__self__)
            case FunctionType():
                yield from self._iterate_variables(value)
            case type() | ModuleType():
                raise ImpureError
            case _:
                yield from self._iterate_members(value)

    def _iterate_variables(self, function: FunctionType) -> Iterator[Any]:
        """Yield the globals, closure values and defaults of `function`, and record its attribute reads."""
        code, names = function.__code__, vars(builtins) | function.__globals__
        for instruction in _iterate_instructions(code):
            operation, name = instruction.opname, instruction.argval
            if operation.startswith(WRITE_OPCODES) or (
                operation == "STORE_DEREF" and name in code.co_freevars
            ):
                raise ImpureError
            if operation in ("LOAD_ATTR", "LOAD_SUPER_ATTR"):
                self.read_attributes.add(name)
            elif operation == "LOAD_GLOBAL":
                yield names.get(name, ImpureError)
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # as when it reads the model that is still being built
            raise ImpureError from None
        yield from (cells, function.__defaults__, function.__kwdefaults__)

    def _iterate_members(self, instance: Any) -> Iterator[Any]:
        """Yield the fields and used methods of an `instance` whose classes all come from class statements."""
        *classes, _ = type(instance).__mro__
        if not hasattr(instance, "__dict__") or not all(
            "__static_attributes__" in vars(cls) for cls in classes
        ):
            raise ImpureError
        members = {name: value for cls in reversed(classes) for name, value in vars(cls).items()}
        if members.keys() & {"__getattr__", "__getattribute__", "__getitem__", "__iter__", "__next__"}:
            raise ImpureError
        self.defined_attributes |= vars(instance).keys()
        yield from (vars(instance), members.get("__call__"))
        while used_names := sorted(self.read_attributes & members.keys()):
            self.defined_attributes.update(used_names)
            yield [members.pop(name) for name in used_names]


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and of the functions nested in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)
