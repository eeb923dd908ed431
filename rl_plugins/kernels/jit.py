"""Decorators that compile functions with numba, and the binding of compiled functions to their arguments.

Compiled code allocates nothing and cannot return an array, so results go into `out` arguments. With
NUMBA_DISABLE_JIT=1 all of it runs as plain Python, which a debugger can step through.
"""

import contextlib
import functools
import gc
import hashlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic, overload, overload_method, register_jitable

from rl_plugins import returns
from rl_plugins_envs.compiled import stepping
from rl_plugins_envs.compiled.dependencies import Dependencies
from rl_plugins_envs.compiled.functions import compile_snapshot
from rl_plugins_envs.compiled.pipelines import UpdateCompiler
from rl_plugins_envs.compiled.snapshots import Snapshot
from rl_plugins_envs.compiled.unbound_locals import find_unbound_names
from rl_plugins_envs.numba_internals import (
    JIT_ENABLED,
    cgutils,
    create_cached_dispatcher,
    create_dispatcher,
    emit_call,
    get_code_address,
    get_package_name,
    populate_array,
)
from rl_plugins_envs.structs import StructType, read_field, struct

_OPTIONS = {
    # Sums may be reordered so that they vectorise, but NaN and infinity must propagate to be reported.
    "fastmath": {"contract", "reassoc", "nsz"},
    "error_model": "numpy",
    # Otherwise every slice counts references to its array, which costs as much as a small layer.
    "_nrt": False,
}
_compile_results: dict[tuple, Any] = {}
_entry_points: dict[Callable, tuple[int, Any]] = {}  # entry point: (address, return type)
_struct_methods: dict[str, dict[type, Any]] = {}

# Kernels call the same formulas that users do. Registering them here keeps numba out of returns.py.
for _formula in (returns.td_target, returns.td_error, returns.n_step_return, returns.compute_lambda_terms):
    register_jitable(**_OPTIONS)(_formula)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for all callers. Outside this package, only `bind` uses the disk cache."""
    if not JIT_ENABLED:
        return function
    return _get_dispatcher(function) if _is_package_function(function) else _create_user_dispatcher(function)


def nogil_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a `kernel` that releases the GIL."""
    vars(function)["nogil"] = True
    return kernel(function)


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` callable from compiled code. A call from Python still runs it as Python."""
    return register_jitable(**_OPTIONS)(function)


def inline_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` a `helper` that is always inlined, so that a loop that calls it can vectorise."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def any_route[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a `helper` that takes networks of any route. `bind` compiles it if they are compiled ones."""
    # numba inlines any function with these attributes, as it does a dispatcher. Otherwise it would compile
    # each level of calls separately, together with all of its callees.
    vars(function).update(py_func=function, targetoptions={"inline": "always"})
    return helper(function)


def struct_with_methods[Struct: type](cls: Struct) -> Struct:
    """Make `cls` a `struct` whose public methods compiled code can call.

    Methods that share a name must have the same signature in all such classes.
    """
    if not cls.__module__.startswith("rl_plugins."):  # No cache key would cover its methods.
        raise TypeError(
            f"struct_with_methods expects a class of rl_plugins, not {cls.__module__}.{cls.__qualname__}"
        )
    struct_class = struct(cls)
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            if name not in _struct_methods:
                _register_method_name(name, inspect.signature(method))
            _struct_methods.setdefault(name, {})[struct_class] = method
    return struct_class


def bind(function: Any, *arguments: Any, example_args: tuple = ()) -> Callable[..., Any]:
    """Return a `functools.partial` of `function`, compiled unless an argument is a Python object.

    The types of `arguments` are checked once, which saves a microsecond on each call. `example_args` has an
    example of each unbound argument. The actual arguments must have those types, which is not checked again.
    A function from outside this package is recompiled when a value that it reads has changed.
    """
    if inspect.ismethod(function):
        function, arguments = function.__func__, (function.__self__, *arguments)
    if JIT_ENABLED and (type_key := _get_type_key(arguments + example_args)):
        compiled = _get_or_compile(function, arguments + example_args, type_key)
        function = compiled if type(compiled) is _UserKernel else compiled.entry_point
    return functools.partial(function, *arguments)


def get_kernel_address(function: Any, *example_args: Any) -> Any:
    """Compile `function` for the types of `example_args`, and return its address for `call_address`.

    numba copies a kernel into each of its callers and optimises it again, which takes seconds for a large
    one. A call by address shares one copy among all algorithms.
    """
    if not JIT_ENABLED:
        return function
    return _entry_points[_get_or_compile(function, example_args, _get_type_key(example_args)).entry_point][0]


def call_address(address: Any, arguments: tuple) -> None:
    """Call the kernel at `address`, from `get_kernel_address`. The kernel must return None."""
    address(*arguments)


@overload(call_address, jit_options=_OPTIONS, strict=False)
def _overload_call_address(address: Any, arguments: Any) -> Any:
    return lambda address, arguments: _emit_address_call(address, arguments)


@intrinsic
def _emit_address_call(typing_context: Any, address: Any, arguments: Any) -> Any:
    array_types = [numba_type for numba_type in arguments if isinstance(numba_type, numba.types.Array)]
    if any((numba_type.dtype, numba_type.layout) != (numba.float32, "C") for numba_type in array_types):
        raise numba.TypingError("a network takes contiguous arrays of float32, as a batch has them")

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_call(
            context, builder, values[0], numba.types.none, arguments, cgutils.unpack_tuple(builder, values[1])
        )

    return numba.types.void(address, arguments), generate_code


@struct
class CompiledCall(NamedTuple):
    """A bound kernel that compiled code can call by address, with `run_call`."""

    address: int
    arguments: tuple
    result: Any  # an example value of the return type


def get_compiled_call(bound: Any) -> CompiledCall | None:
    """Return the CompiledCall for `bound`, a result of `bind`, or None if it is not compiled."""
    if type(bound) is not functools.partial:
        return None
    entry_point = bound.func.entry_point if type(bound.func) is _UserKernel else bound.func
    if entry_point not in _entry_points:
        return None
    address, return_type = _entry_points[entry_point]
    return CompiledCall(address, bound.args, _make_example_value(return_type))


def require_compiled_call(bound: Any) -> CompiledCall:
    """Return the CompiledCall for `bound`, which must be compiled."""
    if (call := get_compiled_call(bound)) is None:
        raise TypeError(f"expected a compiled result of bind, not {bound!r}")
    return call


@intrinsic
def run_call(typing_context: Any, call: Any, unbound_args: Any) -> Any:
    """Run `call` with the tuple `unbound_args`, whose types must equal those of its `example_args`."""
    argument_types, return_type = (
        [*call.fields["arguments"], *map(numba.types.unliteral, unbound_args)],
        call.fields["result"],
    )

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, arguments = (
            read_field(context, builder, call, values[0], name) for name in CompiledCall._fields[:2]
        )
        argument_values = cgutils.unpack_tuple(builder, arguments) + cgutils.unpack_tuple(builder, values[1])
        return emit_call(context, builder, address, return_type, argument_types, argument_values)

    return return_type(call, unbound_args), generate_code


def pack_arguments(bound: Callable[[], None]) -> Callable[[], None]:
    """Return `bound`, which returns nothing, with its arguments packed into one struct if it is compiled.

    Each call from Python converts the arguments, which takes microseconds for records and tuples of arrays.
    A function from outside this package is left as it is, since its address may change.
    """
    if type(bound) is functools.partial and bound.func in _entry_points:
        return bind(_run_packed_call, require_compiled_call(bound))
    return bound


def _run_packed_call(call: CompiledCall) -> None:
    run_call(call, ())


def _make_example_value(numba_type: Any) -> Any:
    if isinstance(numba_type, numba.types.BaseTuple):
        return tuple(map(_make_example_value, numba_type))
    return None if numba_type == numba.types.none else np.dtype(str(numba_type)).type(0)


def _emit_reshape_view(typing_context: Any, array: Any, shape: Any) -> Any:
    """Reshape a C-contiguous `array`. numba's `reshape` calls C, which costs as much as a small layer."""
    result_type = array.copy(ndim=len(shape))

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source, sizes = context.make_array(array)(context, builder, values[0]), values[1]
        strides = [source.itemsize]
        for size in cgutils.unpack_tuple(builder, sizes)[:0:-1]:
            strides.insert(0, builder.mul(strides[0], size))
        view = context.make_array(result_type)(context, builder)
        return populate_array(view, source.data, sizes, strides, source.itemsize, None)._getvalue()

    return (result_type(array, shape), generate_code) if array.layout == "C" else None


reshape_view: Any = intrinsic(_emit_reshape_view) if JIT_ENABLED else np.reshape


def _register_method_name(name: str, signature: inspect.Signature) -> None:
    """Make numba resolve the method `name` of a struct by the struct's class."""

    def select_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _struct_methods[name].get(self.instance_class)

    select_method.__signature__ = signature  # type: ignore[attr-defined]
    overload_method(StructType, name, jit_options=_OPTIONS, strict=False)(select_method)


class _UserKernel:
    """A function from outside this package, compiled for the current values of all that it reads."""

    def __init__(self, function: Any, argument_types: tuple) -> None:
        self._function, self._argument_types = function, argument_types
        self._compile()

    def __call__(self, *arguments: Any) -> Any:
        return self.entry_point(*arguments)

    @property
    def entry_point(self) -> Callable[..., Any]:
        if not self._dependencies.is_current():
            self._compile()
        return self._entry_point

    def _compile(self) -> None:
        snapshot = Snapshot(self._function, _create_user_dispatcher, Dependencies(), _compute_source_digest())
        with _pause_garbage_collection():
            code = compile_snapshot(snapshot, self._argument_types)
        self._dependencies, self._entry_point = snapshot.dependencies, code.entry_point
        _register_entry_point(code)


def _get_or_compile(function: Any, example_args: tuple, type_key: tuple) -> Any:
    if (function, type_key) not in _compile_results:
        python_function, types = (
            getattr(function, "py_func", function),
            tuple(map(numba.typeof, example_args)),
        )
        if _is_package_function(python_function):
            dispatcher = _get_dispatcher(python_function)
            with _pause_garbage_collection():
                dispatcher.compile(types)
            _compile_results[function, type_key] = _register_entry_point(dispatcher.overloads[types])
        else:
            _compile_results[function, type_key] = _UserKernel(function, types)
    return _compile_results[function, type_key]


def _register_entry_point(code: Any) -> Any:
    _entry_points[code.entry_point] = get_code_address(code), code.signature.return_type
    return code


def _is_package_function(function: Any) -> bool:
    """Return whether `_compute_source_digest` covers all that `function` reads."""
    return get_package_name(function) == "rl_plugins" and not function.__closure__


def _create_user_dispatcher(function: Any) -> Any:
    # Unassigned variables are checked before inlining, so a function that may have one is not inlined.
    is_inlined = hasattr(function, "targetoptions") and not find_unbound_names(function.__code__)
    options = {"nogil": hasattr(function, "nogil"), "inline": "always" if is_inlined else "never"}
    return create_dispatcher(function, pipeline_class=UpdateCompiler, **options, **_OPTIONS)


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector, whose scans of torch's objects add a fifth to the compile time."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _get_dispatcher(function: Any) -> Any:
    return create_cached_dispatcher(
        function, _compute_source_digest(), nogil=hasattr(function, "nogil"), **_OPTIONS
    )


def _get_type_key(value: Any) -> Any:
    """Return a key that determines numba's type of `value`, or None if it has no numba type.

    `numba.typeof` is far slower.
    """
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.num & ~4  # without the OWNDATA flag
    if isinstance(value, np.void):
        return np.void, value.dtype
    if isinstance(value, tuple):
        type_key = type(value), *map(_get_type_key, value)
        return None if None in type_key else type_key
    return type(value) if isinstance(value, int | float | np.generic | None) else None


@functools.cache
def _compute_source_digest() -> str:
    """Hash the source files that kernels depend on, for the key of the disk cache."""
    sources = [path.read_bytes() for path in sorted(Path(returns.__file__).parent.rglob("*.py"))]
    kernel_sources = [source for source in sources if b"rl_plugins.kernels" in source]
    return hashlib.sha256(
        b"".join([*kernel_sources, Path(returns.__file__).read_bytes(), *stepping.SOURCES])
    ).hexdigest()[:10]
