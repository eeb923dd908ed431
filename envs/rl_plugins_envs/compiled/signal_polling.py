"""Run Python's signal handlers from the loops of compiled code, so that Ctrl-C ends an infinite one."""

from typing import Any

from llvmlite import ir

from rl_plugins_envs.numba_internals import build_definitions, cgutils, compute_cfg_from_blocks, numba_ir

# In iterations, as powers of two. Releasing the GIL can take milliseconds if another thread is running.
POLL_INTERVAL, GIL_RELEASE_INTERVAL = 2**10, 2**16
_COUNTER = ir.IntType(64)


def find_loop_headers(blocks: dict[int, Any], include_innermost_range: bool) -> list[Any]:
    """Return the first block of each loop that could run for long.

    Polling prevents unrolling and vectorisation, so an innermost `for` loop is left out. With
    `include_innermost_range`, it is included if it iterates over a `range` of unknown length.
    """
    loops, definitions = compute_cfg_from_blocks(blocks).loops(), build_definitions(blocks)
    headers = []
    for label, loop in loops.items():
        iteration = next(blocks[label].find_exprs("iternext"), None)
        is_innermost_for = iteration is not None and len(loops.keys() & loop.body) == 1
        if not is_innermost_for or (include_innermost_range and _has_unknown_range(iteration, definitions)):
            headers.append(blocks[label])
    return headers


def _has_unknown_range(iteration: Any, definitions: dict[str, list[Any]]) -> bool:
    """Return whether `iteration` is over a `range` with an argument that is no small literal and no `len`."""

    def find_definition(variable: Any) -> Any:
        values = definitions[variable.name]
        if len(values) != 1:
            return None
        return find_definition(values[0]) if isinstance(values[0], numba_ir.Var) else values[0]

    def is_call_of(node: Any, function: Any) -> bool:
        is_call = isinstance(node, numba_ir.Expr) and node.op == "call"
        return is_call and getattr(find_definition(node.func), "value", None) is function

    if not isinstance(iterator := find_definition(iteration.value), numba_ir.Expr):
        return True
    if not is_call_of(iterable := find_definition(iterator.value), range):
        return False
    return not all(
        is_call_of(node, len) or (isinstance(node, numba_ir.Const) and abs(node.value) < POLL_INTERVAL)
        for node in map(find_definition, iterable.args)
    )


def emit_signal_poll(context: Any, builder: Any) -> None:
    """Count an iteration, periodically call PyErr_CheckSignals, and propagate a handler's exception."""
    counter = cgutils.alloca_once(builder, _COUNTER)  # zeroed on entry to the function
    builder.store(count := builder.add(builder.load(counter), _COUNTER(1)), counter)

    def is_multiple_of(interval: int) -> Any:
        return cgutils.is_null(builder, builder.and_(count, _COUNTER(interval - 1)))

    with builder.if_then(is_multiple_of(POLL_INTERVAL), likely=False):
        python_api = context.get_python_api(builder)
        gil_state = python_api.gil_ensure()
        with builder.if_then(is_multiple_of(GIL_RELEASE_INTERVAL)):  # for timers in other threads
            python_api.restore_thread(python_api.save_thread())
        function_type = ir.FunctionType(ir.IntType(32), [])
        status = builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "PyErr_CheckSignals"), []
        )
        python_api.gil_release(gil_state)
        with builder.if_then(cgutils.is_not_null(builder, status), likely=False):
            context.call_conv.return_exc(builder)
