"""A second thread for kernels, which starts on half of a task within a fraction of a microsecond.

A thread pool takes longer to wake than a minibatch update takes, so this thread spins while it is enabled.
The caller offers it a task, and runs that task itself if the thread has not claimed it. So results never
depend on the thread, and a thread that is not scheduled does not block the caller.
"""

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from rl_plugins.kernels.jit import bind, call_address, nogil_kernel
from rl_plugins_envs.numba_internals import JIT_ENABLED, cgutils

# The mailbox's entries, and the values of its STATE.
STATE, FUNCTION, ARGUMENTS, IS_ENABLED = range(4)
OFF, IDLE, RESERVED, OFFERED, RUNNING = range(5)
# Starting the thread takes a third of a millisecond, so it exits only after several while disabled.
MAX_SPINS = 2**24
# If either thread runs for less than MIN_CPU_SHARE of MEASUREMENT_SECONDS, the cores are oversubscribed,
# and the second thread stays disabled for PAUSE_SECONDS.
MIN_CPU_SHARE, MEASUREMENT_SECONDS, PAUSE_SECONDS = 0.75, 0.1, 1.0

_memory = np.zeros(32, dtype=np.int64)
_mailbox = _memory[-_memory.ctypes.data % 128 // 8 :]  # aligned, to avoid false sharing
# Compiled code links to it by symbol, because code that contains an address cannot be cached.
binding.add_symbol(_SYMBOL := "rl_plugins_mailbox", _mailbox.ctypes.data)
# The latest result of `_read_clocks`, and the time elapsed on each clock since the last measurement.
_last_clocks, _elapsed_clocks = np.zeros((2, 3))
_paused_until = 0.0


@contextlib.contextmanager
def enable_second_thread() -> Iterator[None]:
    """Enable the second thread within the context, if torch's thread count allows it and a core is idle."""
    global _paused_until
    is_allowed = JIT_ENABLED and min(torch.get_num_threads(), os.process_cpu_count() or 1) > 1
    if not is_allowed or _is_exiting() or _mailbox[IS_ENABLED] or time.perf_counter() < _paused_until:
        yield
        return
    try:
        _mailbox[IS_ENABLED] = True
        if _mailbox[STATE] == OFF:
            _start_thread()
            _last_clocks[:] = _read_clocks()
        yield
    finally:
        _mailbox[IS_ENABLED] = False
    now = _read_clocks()
    _elapsed_clocks[:], _last_clocks[:] = _elapsed_clocks + now - _last_clocks, now
    wall_seconds, thread_seconds, process_seconds = _elapsed_clocks.tolist()
    if wall_seconds > MEASUREMENT_SECONDS:
        _elapsed_clocks.fill(0)
        if min(thread_seconds, process_seconds - thread_seconds) < MIN_CPU_SHARE * wall_seconds:
            _paused_until = time.perf_counter() + PAUSE_SECONDS


def _is_exiting() -> bool:
    """Return whether the interpreter is shutting down, and joins the second thread but not the caller."""
    main, current = threading.main_thread(), threading.current_thread()
    return not main.is_alive() and (current.daemon or current is main)


def _reset_after_fork() -> None:
    """Clear the mailbox in a child process, which inherits it but not the thread."""
    _mailbox.fill(OFF)
    _elapsed_clocks.fill(0)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)


def _start_thread() -> None:
    run_worker_loop, caller_core = (
        bind(_run_worker_loop),
        ctypes.CDLL(None).sched_getcpu() if sys.platform == "linux" else None,
    )

    def run_thread() -> None:
        # In a virtual machine, Linux often leaves a new thread on the caller's core for milliseconds.
        if sys.platform == "linux" and len(cores := os.sched_getaffinity(0)) > 1:
            os.sched_setaffinity(0, cores - {caller_core})
            os.sched_setaffinity(0, cores)
        run_worker_loop()

    _mailbox[STATE] = IDLE
    # Not a daemon: at exit, Python could free a daemon thread's machine code while it still spins.
    threading.Thread(target=run_thread, daemon=False).start()


def _read_clocks() -> np.ndarray:
    """Return the wall-clock time, and the CPU times of this thread and of the process."""
    return np.array([time.perf_counter(), time.thread_time(), time.process_time()])


def make_fork_join(function: Callable[..., Any]) -> Callable[[bool, tuple, tuple], None]:
    """Return `fork_join(is_parallel, first, second)`, with which a kernel calls `function` twice.

    `first` and `second` are tuples of arguments. If `is_parallel`, the second thread may make the second
    call. `function` must be a `helper` that does not raise an exception or call BLAS.
    """
    if not JIT_ENABLED:
        return lambda is_parallel, first, second: function(*first) or function(*second)

    @intrinsic
    def fork_join(typing_context: Any, is_parallel: Any, first: Any, second: Any) -> Any:
        callee = typing_context.resolve_value_type(function)
        callee_signature = callee.get_call_type(typing_context, tuple(first), {})

        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
            # `task(address)` calls the helper with the tuple at that address, which is on the caller's stack.
            convention, int64 = context.call_conv, ir.IntType(64)
            task_type = convention.get_function_type(types.none, (types.int64,))
            task = ir.Function(builder.module, task_type, builder.module.get_unique_name("task"))
            task.linkage, body = "internal", ir.IRBuilder(task.append_basic_block())
            arguments = body.load(body.inttoptr(*convention.get_arguments(task), values[1].type.as_pointer()))
            context.get_function(callee, callee_signature)(body, cgutils.unpack_tuple(body, arguments))
            convention.return_native_none(body)

            pointers = [task, *(cgutils.alloca_once_value(builder, value) for value in values[1:])]
            addresses = [builder.ptrtoint(pointer, int64) for pointer in pointers]
            outer_signature = types.none(types.boolean, *[types.int64] * 3)
            context.compile_internal(builder, _run_fork_join, outer_signature, [values[0], *addresses])

        return types.void(types.boolean, first, first), generate_code

    return fork_join


def _run_fork_join(is_parallel: bool, task: int, first: int, second: int) -> None:
    """Call `task` on the arguments at the addresses `first` and `second`, and wait for both calls."""
    is_offered = is_parallel and _load_atomic(IS_ENABLED) != 0 and _compare_and_swap(STATE, IDLE, RESERVED)
    if is_offered:
        _store_atomic(FUNCTION, task)
        _store_atomic(ARGUMENTS, second)
        _store_atomic(STATE, OFFERED)
    call_address(task, (first,))
    if not is_offered or _compare_and_swap(STATE, OFFERED, IDLE):
        call_address(task, (second,))
    else:
        while _load_atomic(STATE) == RUNNING:
            pass


@nogil_kernel
def _run_worker_loop() -> None:
    """Run offered tasks until the thread has been disabled for MAX_SPINS iterations."""
    spin_count = 0
    while spin_count < MAX_SPINS or not _compare_and_swap(STATE, IDLE, OFF):
        spin_count = 0 if _load_atomic(IS_ENABLED) else spin_count + 1
        if _load_atomic(STATE) == OFFERED and _compare_and_swap(STATE, OFFERED, RUNNING):
            call_address(_load_atomic(FUNCTION), (_load_atomic(ARGUMENTS),))
            _store_atomic(STATE, IDLE)


# numba has no atomic operations for the CPU.


def _emit_mailbox_pointer(builder: Any, index: Any) -> Any:
    module = builder.module
    mailbox = module.globals.get(_SYMBOL) or ir.GlobalVariable(module, ir.IntType(64), _SYMBOL)
    return builder.gep(mailbox, [index])


@intrinsic
def _load_atomic(typing_context: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_emit_mailbox_pointer(builder, values[0]), "acquire", 8)

    return types.int64(types.int64), generate_code


@intrinsic
def _store_atomic(typing_context: Any, index: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], _emit_mailbox_pointer(builder, values[0]), "release", 8)

    return types.void(types.int64, types.int64), generate_code


@intrinsic
def _compare_and_swap(typing_context: Any, index: Any, old: Any, new: Any) -> Any:
    """Write `new` to the mailbox's entry `index` if it holds `old`, and return whether it did."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = builder.cmpxchg(_emit_mailbox_pointer(builder, values[0]), *values[1:], "acq_rel", "acquire")
        return builder.extract_value(result, 1)

    return types.boolean(*[types.int64] * 3), generate_code
