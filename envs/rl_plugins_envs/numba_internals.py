"""All imports of numba's private API, and its uses for the disk cache, symbol names and calls by address."""

import contextlib
import hashlib
import pickle
import secrets
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite import binding
from numba.core import cgutils
from numba.core import ir as numba_ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.codegen import JITCodeLibrary, RuntimeLinker, get_host_cpu_features
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.ir_utils import build_definitions
from numba.core.lowering import Lower
from numba.core.serialize import dumps
from numba.core.sigutils import normalize_signature
from numba.core.typed_passes import NativeLowering
from numba.core.typing.templates import AttributeTemplate, builtin_registry, infer_getattr
from numba.core.untyped_passes import InlineClosureLikes
from numba.cpython import printimpl  # noqa: F401  It registers the lowering of `print`.
from numba.np.arrayobj import populate_array

__all__ = [
    "AttributeTemplate",
    "FunctionPass",
    "InlineClosureLikes",
    "Lower",
    "NativeLowering",
    "build_definitions",
    "cgutils",
    "compute_cfg_from_blocks",
    "global_compiler_lock",
    "infer_getattr",
    "numba_ir",
    "populate_array",
    "register_pass",
]

NUMBA_PRINT = print  # the function that numba has registered, even if a library replaces it later
JIT_ENABLED = not numba.config.DISABLE_JIT
HAS_AVX512 = "+avx512f" in (numba.config.CPU_FEATURES or get_host_cpu_features()).split(",")
# The entries of numba.config that change the generated code.
_CODEGEN_SETTINGS = (
    "BOUNDSCHECK",
    "DEBUGINFO_DEFAULT",
    "LOOP_VECTORIZE",
    "OPT",
    "SLP_VECTORIZE",
    "USING_SVML",
)


def create_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    """Return `numba.njit(**options)(function)`, with symbol names that are unique across processes."""
    return numba.njit(**{"no_cfunc_wrapper": True, "pipeline_class": UniqueSymbolCompiler} | options)(
        function
    )


def create_cached_dispatcher(function: Callable[..., Any], digest: str, **options: Any) -> Any:
    """Return a dispatcher with a disk cache. `digest` must cover all that `function` reads or calls."""
    dispatcher = create_dispatcher(function, **options)
    dispatcher._cache = open_cache(function, digest)
    return dispatcher


def open_cache(function: Callable[..., Any], digest: str | None) -> Any:
    """Return the disk cache of `function`, or a null cache without a `digest` or a writable directory."""
    with contextlib.suppress(RuntimeError, OSError):
        if digest is not None:
            return CodeCache(function, digest)
    return NullCache()


def find_foreign_overloads() -> list[Any]:
    """Return the functions for which code outside numba and this project has registered an `@overload`."""
    return [
        template.key
        for template in builtin_registry.functions
        if (implementation := getattr(template, "_overload_func", None))
        and get_package_name(implementation) not in ("numba", "rl_plugins", "rl_plugins_envs")
    ]


def get_declared_signatures(dispatcher: Any) -> list[Any]:
    """Return the signatures that were passed to `numba.njit`, which then compiles no others."""
    return [] if dispatcher._can_compile else dispatcher.nopython_signatures


def list_error_locations(error: BaseException) -> list[tuple[str, int]]:
    """Return the (filename, line) that each of numba's frames was compiling, from the innermost outwards."""
    nodes = [
        frame.f_locals.get(name)
        for frame, _ in traceback.walk_tb(error.__traceback__)
        for name in ("self", "constraint", "inst")
    ]
    locations = [getattr(node, "loc", None) for node in reversed(nodes)]
    return [(each.filename, each.line) for each in locations if isinstance(each, numba_ir.Loc)]


def get_package_name(function: Any) -> str:
    """Return the top-level package that defines `function`. `functools.wraps` overwrites `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]


def get_code_address(code: Any) -> int:
    """Return the address of the machine code of `code`, one of a dispatcher's `overloads`."""
    return code.library.get_pointer_to_function(code.fndesc.llvm_func_name)


def emit_call(
    context: Any, builder: Any, address: Any, return_type: Any, argument_types: Any, values: Any
) -> Any:
    """Emit a call of the compiled function at `address`, which propagates any exception to the caller."""
    convention = context.call_conv
    function = builder.inttoptr(
        address, convention.get_function_type(return_type, tuple(argument_types)).as_pointer()
    )
    status, return_value = convention.call_function(
        builder, function, return_type, tuple(argument_types), values
    )
    with builder.if_then(status.is_error, likely=False):
        convention.return_status_propagate(builder, status)
    return return_value


class UniqueSymbolCompiler(Compiler):
    """numba's pipeline, with a random component in every symbol name.

    numba disambiguates symbols with per-process counters. Code cached by two processes can therefore define
    one symbol twice, and the linker then resolves both callers to the definition that was loaded first.
    """

    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.func_id.unique_id = secrets.randbits(63)
        state.library = _UniqueSymbolLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return super().define_pipelines()


class _UniqueSymbolLibrary(JITCodeLibrary):
    """A code library that renames its copies of callees that are not inlined, numba's own included."""

    def _finalize_final_module(self) -> None:
        suffix = secrets.token_hex(8)
        for function in self._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr and function.name.startswith("_Z"):
                function.name += f".{suffix}"
        super()._finalize_final_module()


class CodeCache(NullCache):
    """A disk cache with one immutable file for each key. Any failure to read or write is a cache miss.

    It has no index for processes to race on. A file starts with the SHA-256 of its key and its payload, so a
    file that is damaged, or that holds the code of another signature or CPU, is never deserialised.
    """

    def __init__(self, function: Callable[..., Any], digest: str) -> None:
        self._serializer, self._digest = CompileResultCacheImpl(function), digest

    @property
    def cache_path(self) -> str:
        return self._serializer.locator.get_cache_path()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        path, key = self._locate_entry(sig, target_context)
        with contextlib.suppress(Exception):  # Unpickling imports modules, which can raise anything.
            contents = path.read_bytes()
            checksum, payload = contents[:32], contents[32:]
            if checksum == hashlib.sha256(key + payload).digest():
                argument_types, reduced_code = pickle.loads(payload)
                if argument_types == normalize_signature(sig)[0]:
                    return self._serializer.rebuild(target_context, reduced_code)
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        # A recursive call goes through a pointer that numba fills in only in the process that compiles it.
        variables = cres.library._final_module.global_variables
        is_recursive = any(variable.name.startswith(RuntimeLinker.PREFIX) for variable in variables)
        if is_recursive or cres.lifted or cres.library.has_dynamic_globals:
            return
        path, key = self._locate_entry(sig, cres.target_context)
        temporary_path = path.with_name(f"{secrets.token_hex(8)}.tmp")
        with contextlib.suppress(Exception):
            try:
                payload = dumps((cres.signature.args, self._serializer.reduce(cres)))
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary_path.write_bytes(hashlib.sha256(key + payload).digest() + payload)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)

    def _locate_entry(self, signature: Any, target_context: Any) -> tuple[Path, bytes]:
        """Return the path and the key of the entry for `signature` on this CPU."""
        name, (argument_types, return_type) = self._serializer.filename_base, normalize_signature(signature)
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        settings = [getattr(numba.config, setting) for setting in _CODEGEN_SETTINGS]
        type_names = [*map(_describe_type, argument_types), return_type]
        cpu = target_context.codegen().magic_tuple()
        key = repr((name, self._digest, type_names, cpu, versions, settings)).encode()
        return Path(self.cache_path, f"{name[:40]}.{hashlib.sha256(key).hexdigest()[:20]}.nbc"), key


def _describe_type(numba_type: Any) -> tuple:
    """Return the name of `numba_type`, and what that omits: the fields of named tuples and structs."""
    cls = getattr(numba_type, "instance_class", None)
    members = getattr(numba_type, "types", ())
    return (
        str(numba_type),
        getattr(cls, "__module__", ""),
        getattr(cls, "_fields", ()),
        *map(_describe_type, members),
    )
