"""Handling of stop signals and closed terminals, so that a command can save its work."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, TextIO

SIGHUP = getattr(signal, "SIGHUP", None)  # Windows has SIGBREAK instead.
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
]


@contextlib.contextmanager
def handle_stop_signals(interrupt_first: bool = False, interrupt_second: bool = True) -> Iterator[list[int]]:
    """Yield the list of stop signals received. The flags say which of them raise KeyboardInterrupt.

    SIGHUP never counts towards a second signal, because both the shell and the kernel send it when a
    terminal closes. It stays ignored under `nohup`.
    """
    signals: list[int] = []

    def handle_signal(number: int, _: FrameType | None) -> None:
        is_first, is_second = not signals, number != SIGHUP and bool({*signals} - {SIGHUP})
        signals.append(number)
        if (is_first and interrupt_first) or (is_second and interrupt_second):
            raise KeyboardInterrupt

    previous_handlers = {
        number: signal.signal(number, handle_signal)
        for number in STOP_SIGNALS
        if number != SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield signals
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def ignore_output_errors() -> Iterator[None]:
    """Discard stdout or stderr once a write to it fails, as on a closed terminal or pipe."""
    stdout, stderr = _DiscardOnError(sys.stdout), _DiscardOnError(sys.stderr)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            yield
        finally:
            stdout.flush()
            stderr.flush()


class _DiscardOnError:
    """A proxy for a text stream, which redirects it to the null device after an OSError."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._redirect_on_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._redirect_on_error():
            self._stream.flush()

    @contextlib.contextmanager
    def _redirect_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # Replacing the descriptor also covers the interpreter's flush at exit, and child processes.
            with open(os.devnull, "wb") as null_file:  # noqa: PTH123
                os.dup2(null_file.fileno(), self._stream.fileno())
