"""Deferring Ctrl-C and other signals until the model is consistent.

Python runs a signal's handler between any two instructions, so a KeyboardInterrupt could leave half an
update or half a stored transition. Inside `defer_signals`, a handler runs at the next `deliver_signals` or
at the end of the block. It runs at once only under an `interruptible` function: an env or a callback, which
may take long and during which the model is consistent. The stack is read when a signal arrives, so the loop
has no overhead.

A second stop signal limits the deferral to MAX_WAIT_SECONDS, so that code which hangs can be ended. That
includes users' compiled functions, whose loops run Python's handlers (see compiled/signal_polling.py).
"""

import contextlib
import functools
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

STOP_NAMES = ("SIGINT", "SIGTERM", "SIGBREAK")
SIGNAL_NAMES = (*STOP_NAMES, "SIGHUP", "SIGALRM", "SIGVTALRM", "SIGPROF", "SIGUSR1", "SIGUSR2")
SIGNALS = [getattr(signal, name) for name in SIGNAL_NAMES if hasattr(signal, name)]
STOP_SIGNALS = [getattr(signal, name) for name in STOP_NAMES if hasattr(signal, name)]
# A second stop signal interrupts whatever is running, once the first has been pending for this long.
MAX_WAIT_SECONDS = 2.0
# Launchers forward signals that their process group has also received. Within this time, two count as one.
DUPLICATE_SECONDS = 0.1

# By signal: its handler's call, and when it arrived.
pending: dict[int, tuple[Callable[[], Any], float]] = {}
_interruptible: set[CodeType] = set()
# For each open `defer_signals` block, the number of interruptible calls that it is inside.
_depths: list[int] = []


def interruptible[Function: Callable[..., Any]](function: Function) -> Function:
    _interruptible.add(function.__code__)
    return function


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Defer signal handlers until `deliver_signals` or the end of the block."""
    if not _is_main_thread():  # No other thread runs handlers.
        yield
        return
    level, depth, wrappers = len(_depths), _count_interruptible_frames(sys._getframe()), {}
    try:
        _depths.append(depth)
        for number in () if level else SIGNALS:
            if callable(handler := signal.getsignal(number)):
                wrappers[number] = functools.partial(_handle_signal, handler)
                signal.signal(number, wrappers[number])
        yield
    finally:
        del _depths[level:]
        try:
            for number, wrapper in wrappers.items():
                if signal.getsignal(number) is wrapper:  # A callback may have installed its own.
                    signal.signal(number, wrappers[number].args[0])
        finally:
            if not _depths or depth > _depths[-1]:
                deliver_signals()


def deliver_signals() -> None:
    """Run the pending signal handlers."""
    if pending and _is_main_thread():
        try:
            pending.pop(next(iter(pending)))[0]()
        finally:
            deliver_signals()


def _handle_signal(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    call, now = functools.partial(handler, number, frame), time.monotonic()
    if not _depths or _count_interruptible_frames(frame) > _depths[-1]:
        pending.pop(number, None)
        call()
        return
    first_number = next((other for other in pending if other in STOP_SIGNALS), None)
    if number in STOP_SIGNALS and first_number is not None:
        first_entry = pending[first_number]
        if (elapsed := now - first_entry[1]) > MAX_WAIT_SECONDS:
            if number != first_number:
                pending.pop(number, None)
            deliver_signals()
            call()
            return
        if elapsed > DUPLICATE_SECONDS:
            timer = threading.Timer(
                MAX_WAIT_SECONDS - elapsed + DUPLICATE_SECONDS, _raise_if_pending, (number, first_entry)
            )
            timer.daemon = True
            timer.start()
    pending.setdefault(number, (call, now))


def _raise_if_pending(number: int, entry: tuple[Callable[[], Any], float]) -> None:
    """Raise signal `number` again if `entry` is still in `pending`."""
    if entry in pending.copy().values():
        signal.raise_signal(number)


def _count_interruptible_frames(frame: FrameType | None) -> int:
    count = 0
    while frame:
        count, frame = count + (frame.f_code in _interruptible), frame.f_back
    return count


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
