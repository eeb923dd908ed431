"""Compile users' functions, with a cache in memory and on disk whose key is the digest of a Snapshot."""

import functools
import hashlib
import linecache
import re
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import is_jitted

from rl_plugins_envs.compiled.dependencies import Dependencies
from rl_plugins_envs.compiled.dynamics import Dynamics
from rl_plugins_envs.compiled.pipelines import EnvCompiler
from rl_plugins_envs.compiled.snapshots import Snapshot
from rl_plugins_envs.numba_internals import (
    create_dispatcher,
    get_code_address,
    global_compiler_lock,
    list_error_locations,
    open_cache,
)
from rl_plugins_envs.structs import MappingStruct

RNG_TYPE = numba.typeof(np.random.default_rng(0))
OUTCOME_TYPE = types.Tuple((types.float64, types.boolean))
_VECTOR_TYPE = types.float64[::1]
# By digest and signature. The snapshot keeps alive the objects whose addresses the code holds.
_variants: dict[tuple[str, Any], tuple[Any, Snapshot]] = {}


class CompiledDynamics:
    """The functions of `dynamics`, compiled for the type of `params` and the current globals."""

    def __init__(self, dynamics: Dynamics, params: MappingStruct) -> None:
        self.dynamics, self._params_type = dynamics, numba.typeof(params)
        action_type, params_type = types.int64 if dynamics.is_discrete else _VECTOR_TYPE, self._params_type
        signatures = {
            "reset": types.none(_VECTOR_TYPE, params_type, RNG_TYPE),
            "step": OUTCOME_TYPE(_VECTOR_TYPE, action_type, params_type, RNG_TYPE),
            "observe": types.none(_VECTOR_TYPE, params_type, _VECTOR_TYPE),
            "action_masks": types.none(_VECTOR_TYPE, params_type, types.boolean[::1]),
        }
        dependencies = Dependencies()
        self.is_current = dependencies.is_current
        self.functions: dict[str, Any] = {}
        self.snapshots: dict[str, Snapshot] = {}
        self.entry_points: dict[str, Any] = {}
        addresses = dict.fromkeys(signatures, 0)
        for name, signature in signatures.items():
            if (function := getattr(dynamics, name)) is not None:
                self.functions[name] = function = function.py_func if is_jitted(function) else function
                self.snapshots[name] = _make_snapshot(function, len(signature.args), dependencies)
                code = compile_snapshot(self.snapshots[name], signature)
                self.entry_points[name], addresses[name] = code.entry_point, get_code_address(code)
        self.addresses = tuple(addresses.values())

    def accepts_params(self, params: MappingStruct) -> bool:
        return numba.typeof(params) == self._params_type


@global_compiler_lock
def compile_snapshot(snapshot: Snapshot, signature: Any) -> Any:
    """Return numba's CompileResult, or raise ValueError with the user's line."""
    if (key := (snapshot.digest, signature)) not in _variants:
        root = snapshot.root
        digest = None if snapshot.unhashed_values else snapshot.digest + _compute_compiler_digest()
        cache = open_cache(root.py_func, digest)
        if not (code := cache.load_overload(signature, root.targetctx)):
            try:
                code = _compile_root(snapshot, signature)
            except Exception as error:  # numba raises built-in exceptions too, for unsupported code.
                raise ValueError(_format_compile_error(snapshot, error)) from None
            cache.save_overload(signature, code)
        _variants[key] = code, snapshot
    return _variants[key][0]


def _compile_root(snapshot: Snapshot, signature: Any) -> Any:
    for dispatcher, signatures in snapshot.declared_signatures:
        if dispatcher is not snapshot.root:
            for declared_signature in signatures:
                dispatcher.compile(declared_signature)
            dispatcher.disable_compile()
    snapshot.root.compile(signature)
    return snapshot.root.overloads[getattr(signature, "args", signature)]


def _make_snapshot(function: Any, argument_count: int, dependencies: Dependencies) -> Snapshot:
    if not isinstance(function, FunctionType):
        raise ValueError(f"{function!r} cannot be compiled: it must be a plain function")
    if function.__defaults__ and function.__code__.co_argcount > argument_count:
        # numba fills in default arguments at a call site, and a call by address has none.
        def call_with_defaults(state: Any, params: Any, output: Any) -> Any:
            return function(state, params, output)

        def step_with_defaults(state: Any, action: Any, params: Any, rng: Any) -> Any:
            return function(state, action, params, rng)

        caller = step_with_defaults if argument_count == 4 else call_with_defaults
        caller.__name__ = function.__name__
        return Snapshot(caller, _create_env_dispatcher, dependencies)
    return Snapshot(function, _create_env_dispatcher, dependencies)


def _create_env_dispatcher(function: FunctionType) -> Any:
    # Without fastmath, so that the results are Python's. EnvCompiler checks scalar division by zero.
    return create_dispatcher(function, boundscheck=True, error_model="numpy", pipeline_class=EnvCompiler)


@functools.cache
def _compute_compiler_digest() -> str:
    """Hash the sources that determine how a snapshot is compiled."""
    directory = Path(__file__).parent
    paths = [
        *sorted(directory.glob("*.py")),
        directory.parent / "numba_internals.py",
        directory.parent / "structs.py",
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _format_compile_error(snapshot: Snapshot, error: Exception) -> str:
    """Return a message with the innermost of the user's lines among the source locations of `error`."""
    message, function = re.sub(r"\x1b\[\d+m", "", str(error)), snapshot.root.py_func
    filenames = {Path(filename).name: filename for filename in snapshot.filenames - {__file__}}
    # numba lists locations from the innermost outwards, those in its own files included.
    locations = [*re.findall(r'([^"/\\\n]+)(?:", line | \()(\d+)', message), *list_error_locations(error)]
    filename, line = next(
        ((filenames[Path(path).name], line) for path, line in locations if Path(path).name in filenames),
        (function.__code__.co_filename, function.__code__.co_firstlineno),
    )
    if not isinstance(error, numba.errors.NumbaError):  # Its message does not quote the source.
        message = f"{linecache.getline(filename, int(line))}numba raised {type(error).__name__}: {message}"
    details = "\n".join(
        each
        for each in message.splitlines()
        if each.strip() and not each.startswith(("Failed in", "During", "Pass"))
    )
    return f"{function.__name__} does not compile, at line {line} of {filename}:\n{details[:2000]}"
