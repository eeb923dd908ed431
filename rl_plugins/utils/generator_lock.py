"""A lock on the global random generators of Python, NumPy and torch, which all threads share."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Iterator

from rl_plugins.utils.interrupts import interruptible

# A holder that stays in one `join` or `wait` for this long may be waiting for the thread that it blocks.
DEADLOCK_TIMEOUT_SECONDS = 10.0
POLL_INTERVAL_SECONDS = 0.1

_lock = threading.RLock()
_holder: threading.Thread | None = None


@contextlib.contextmanager
def lock_global_generators(timeout: float = math.inf) -> Iterator[None]:
    """Give the calling thread exclusive use of the global generators for the block.

    The lock is reentrant. Raise RuntimeError after `timeout` seconds, or on an apparent deadlock.
    """
    global _holder
    lock = _lock
    if not lock.acquire(blocking=False):
        _wait_and_acquire(timeout)
    previous_holder, _holder = _holder, threading.current_thread()
    try:
        yield
    finally:
        _holder = previous_holder
        lock.release()


@interruptible
def _wait_and_acquire(timeout: float) -> None:
    start_time = last_progress_time = time.monotonic()
    previous_frame = None
    while not _lock.acquire(timeout=POLL_INTERVAL_SECONDS):
        if (holder := _holder) is None:
            continue
        frame, now = sys._current_frames().get(holder.ident or 0), time.monotonic()
        if not (frame and frame is previous_frame and frame.f_globals is vars(threading)):
            previous_frame, last_progress_time = frame, now
        if now - start_time > timeout or now - last_progress_time > DEADLOCK_TIMEOUT_SECONDS:
            raise RuntimeError(
                f"timed out after {now - start_time:.0f} s waiting for the global random generators, which a "
                f"model in thread {holder.name!r} holds: make this call in that thread or in another process"
            )


def _reset_after_fork() -> None:
    """Replace the lock in a child process, where the thread that held it may not exist."""
    global _lock, _holder
    _lock, _holder = threading.RLock(), None


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)
