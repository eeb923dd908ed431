"""Composition of two bound kernels, for a compiled loop that takes a single call."""

from collections.abc import Callable

from rl_plugins.kernels.jit import CompiledCall, bind, kernel, run_call


def chain_calls(first: CompiledCall | None, second: CompiledCall | None) -> Callable[[], None]:
    """Return a bound kernel that runs `first` and then `second`. Neither may have unbound arguments."""
    return bind(_run_both_calls, first, second)


@kernel
def _run_both_calls(first: CompiledCall, second: CompiledCall) -> None:
    run_call(first, ())
    run_call(second, ())
