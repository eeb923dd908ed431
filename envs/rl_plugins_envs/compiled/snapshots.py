"""Copy a user's function together with all that it can read, and hash the copy.

numba compiles the copy. Its globals, closure cells and modules hold only what has been hashed, so a value
that the digest misses is a compile error, and never stale code. A value that cannot be hashed by its
contents is passed on unchanged, and disables the disk cache.
"""

import builtins
import dis
import enum
import functools
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CellType, CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

from rl_plugins_envs.compiled.dependencies import Dependencies, get_generation
from rl_plugins_envs.compiled.pipelines import JittedHelperCompiler
from rl_plugins_envs.numba_internals import (
    NUMBA_PRINT,
    create_dispatcher,
    find_foreign_overloads,
    get_declared_signatures,
    get_package_name,
)

# numba has its own implementations of these packages' functions. The cache key includes their versions.
LIBRARIES = (
    "_heapq",
    "_operator",
    "builtins",
    "cmath",
    "heapq",
    "math",
    "numba",
    "numpy",
    "operator",
    "random",
)
# numba reads a larger array through its address, so compiled code always has its current contents.
MAX_EMBEDDED_ARRAY_BYTES = 10**6
_SCALAR_TYPES = (NoneType, EllipsisType, bool, int, float, complex, str, bytes, slice)
_CODE_ATTRIBUTES = [
    name
    for name, member in vars(CodeType).items()
    if name.startswith("co_")
    and not callable(member)
    and name not in ("co_consts", "co_filename", "co_lnotab")
]
_MISSING = object()


class Snapshot:
    """A self-contained copy of `function`, as `root`.

    :param wrap_function: Converts the copy of each plain function, usually to a dispatcher. With None, all
        copies remain Python, those of `numba.njit` functions included
    :param dependencies: Records each variable and array that is read
    :param package_digest: If given, it covers the functions of rl_plugins, and they are not copied
    """

    def __init__(
        self,
        function: Any,
        wrap_function: Callable[[FunctionType], Any] | None,
        dependencies: Dependencies,
        package_digest: str | None = None,
    ) -> None:
        self.dependencies, self._wrap_function = dependencies, wrap_function
        self._libraries = (*LIBRARIES, "rl_plugins") if package_digest else LIBRARIES
        self._hash = hashlib.sha256(repr(package_digest).encode())
        self._overloaded = find_foreign_overloads()
        if self._overloaded:  # They read unknown values, so each `learn` verifies an env again.
            dependencies.read_variable(get_generation)
        self.filenames: set[str] = set()
        self.has_jitted_functions = False
        self.unhashed_values: list[Any] = [*self._overloaded]
        # The dispatchers that must be restricted to these signatures before use, callees first.
        self.declared_signatures: list[tuple[Any, list[Any]]] = []
        self._copies: dict[int, tuple[Any, Any]] = {}  # (original, copy), by the id of the original
        self._modules: list[tuple[ModuleType, ModuleType, set[str]]] = []  # (original, copy, visited names)
        self._names: set[str] = set()  # all that the code could use as an attribute name
        self.root = self._copy_function(function)
        self._copy_module_attributes()
        self._add_to_hash(*map(id, self.unhashed_values))
        self.digest = self._hash.hexdigest()

    def _add_to_hash(self, *parts: Any) -> None:
        self._hash.update(repr(parts).encode())

    def _copy_value(self, value: Any) -> Any:
        cls = type(value)
        self._add_to_hash(cls.__module__, cls.__qualname__)
        if cls in _SCALAR_TYPES or isinstance(value, np.dtype | numba.types.Number | numba.types.Boolean):
            self._add_to_hash(value)
            self._names.update([value] if cls is str else [])
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return self._copy_array(value)
        elif isinstance(value, enum.Enum):
            self._add_to_hash(value.name)
            self._copy_value(cls)
        elif cls is tuple:
            self._add_to_hash(len(value))
            return tuple(map(self._copy_value, value))
        elif isinstance(value, tuple) and hasattr(cls, "_fields"):
            return tuple.__new__(self._copy_value(cls), map(self._copy_value, value))
        elif cls is frozenset:  # a constant of the bytecode, as in `x in {1, 2}`
            self._copy_value(tuple(sorted(value, key=repr)))
        elif cls is CodeType:
            self._add_to_hash(Path(value.co_filename).name)
            self._add_to_hash(*(getattr(value, name) for name in _CODE_ATTRIBUTES))
            self._copy_value((value.co_names, value.co_consts))
        elif id(value) in self._copies:
            self._add_to_hash([*self._copies].index(id(value)))
            return self._copies[id(value)][1]
        else:
            return self._copy_object(value)
        return value

    def _copy_object(self, value: Any) -> Any:
        """Copy a module, a function or a class on its first occurrence."""
        if isinstance(value, ModuleType):
            is_library = value.__name__.partition(".")[0] in LIBRARIES
            module = value if is_library else ModuleType(value.__name__)
            self._add_to_hash(value.__name__)
            self._copies[id(value)] = value, module
            self._modules.append((value, module, set()))
            return module
        # Ray replaces `print` with a wrapper that numba cannot compile. Restoring the original is safe only
        # because `print` has no result. Any other replaced built-in is copied like a user's function.
        if value is builtins.print:
            self._add_to_hash("print")
            return NUMBA_PRINT
        function = value.py_func if is_jitted(value) else value
        if isinstance(function, FunctionType) and get_package_name(function) not in self._libraries:
            is_opaque = value in self._overloaded or (
                is_jitted(value) and not value.targetoptions.get("nopython")
            )
            if not is_opaque:
                return self._copy_function(value)
        self._copies[id(value)] = value, value
        if name := _find_import_name(value):
            self._add_to_hash(name)
            if name.partition(".")[0] in self._libraries or _is_importable_exception_class(value):
                return value
        if isinstance(value, enum.EnumType):
            members: Mapping[str, enum.Enum] = value.__members__
            self._copy_value(tuple(cls.__name__ for cls in value.__mro__))
            self._copy_value(tuple((key, member.value) for key, member in members.items()))
        elif isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields"):
            self._copy_value((value.__name__, value._fields, value.__new__.__defaults__))
        else:
            self.unhashed_values.append(value)
        return value

    def _copy_array(self, value: Any) -> Any:
        self._add_to_hash(value.dtype, value.shape, value.flags.c_contiguous, value.flags.f_contiguous)
        if isinstance(value, np.generic) and not isinstance(value, np.void):  # A record is mutable.
            self._hash.update(value.tobytes())
            return value
        if value.nbytes > MAX_EMBEDDED_ARRAY_BYTES:
            self.unhashed_values.append(value)
            return value
        self._hash.update(self.dependencies.read_array(value))
        return value.copy(order="K")

    def _copy_function(self, value: Any) -> Any:
        function = value.py_func if is_jitted(value) else value
        read_variable = self.dependencies.read_variable
        code = read_variable(getattr, function, "__code__")
        self._copy_value(code)
        self.filenames.add(code.co_filename)
        namespace, cells = {"__name__": function.__module__}, tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(code, namespace, function.__name__, closure=cells)
        self._copies[id(value)] = value, copy
        if function.__defaults__:
            copy.__defaults__ = self._copy_value(read_variable(getattr, function, "__defaults__"))
        if function.__kwdefaults__:
            copy.__kwdefaults__ = {
                name: self._copy_value(read_variable(function.__kwdefaults__.get, name))
                for name in function.__kwdefaults__
            }
        markers = {
            name: vars(function)[name] for name in ("nogil", "targetoptions") if name in vars(function)
        }
        vars(copy).update(markers)
        self._add_to_hash(function.__module__, markers)
        wrapper = self._wrap_copy(value, copy)
        self._copies[id(value)] = value, wrapper
        for name in dict.fromkeys(_list_global_names(code)):
            self._add_to_hash(name)
            for scope in (function.__globals__, function.__builtins__):
                if (global_value := read_variable(scope.get, name, _MISSING)) is not _MISSING:
                    namespace[name] = self._copy_value(global_value)
                    break
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._copy_value(read_variable(getattr, original, "cell_contents"))
        if is_jitted(value) and (signatures := get_declared_signatures(value)):
            self._add_to_hash(signatures)
            self.declared_signatures.append((wrapper, signatures))
        return wrapper

    def _wrap_copy(self, original: Any, copy: FunctionType) -> Any:
        if not self._wrap_function:
            return copy
        if not is_jitted(original):
            return self._wrap_function(copy)
        self.has_jitted_functions = True
        options = {name: value for name, value in original.targetoptions.items() if name != "nopython"}
        for name, value in sorted(options.items()):
            self._add_to_hash(name, sorted(value) if isinstance(value, set) else value)
        self._add_to_hash(original.locals)
        return create_dispatcher(copy, locals=original.locals, pipeline_class=JittedHelperCompiler, **options)

    def _copy_module_attributes(self) -> None:
        """Copy each attribute that the code could read from a module.

        Any function can receive any module as an argument, so every name is looked up in every module.
        """
        while incomplete := [entry for entry in self._modules if self._names - entry[2]]:
            original, copy, visited_names = incomplete[0]
            for name in sorted(self._names - visited_names):
                visited_names.add(name)
                if copy is original:  # Only a library's constants can change without its version.
                    if isinstance(vars(original).get(name), int | float | complex):
                        constant = self.dependencies.read_variable(vars(original).get, name)
                        self._add_to_hash(original.__name__, name, constant)
                elif not name.startswith("__") and getattr(original, name, _MISSING) is not _MISSING:
                    self._add_to_hash(original.__name__, name)
                    value = self.dependencies.read_variable(getattr, original, name, _MISSING)
                    setattr(copy, name, self._copy_value(value))


def _find_import_name(value: Any) -> str | None:
    """Return the dotted name under which `value` can be imported, if it has one."""
    if not callable(value):
        return None
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    return f"{module}.{name}" if getattr(sys.modules.get(module or ""), name, None) is value else None


def _is_importable_exception_class(value: Any) -> bool:
    """Return whether `value` is an exception class outside __main__.

    numba pickles a class of __main__ by value, and another process would then raise a copy of it.
    """
    return isinstance(value, type) and issubclass(value, Exception) and value.__module__ != "__main__"


@functools.lru_cache(maxsize=1024)
def _list_global_names(code: CodeType) -> list[str]:
    return [each.argval for each in _iterate_instructions(code) if each.opname == "LOAD_GLOBAL"]


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)
