"""A pool of spawned processes. A fork would hang once the parent had used torch's threads."""

import contextlib
import gc
import io
import multiprocessing
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
import types
from collections.abc import Buffer, Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import cloudpickle

from rl_plugins.parallel.pool import WorkerFailure, WorkerLostError, WorkerPool

CONTEXT = multiprocessing.get_context("spawn")
# The timeout for a worker to close its env.
SHUTDOWN_TIMEOUT_SECONDS = 3.0
# How long a pool with `busy_poll` polls a pipe before it blocks on it.
BUSY_POLL_SECONDS = 300e-6


class ProcessPool(WorkerPool):
    """A pool of local processes. `busy_poll` avoids the wake-up latency, for tasks of about a millisecond."""

    def __init__(self, size: int, busy_poll: bool = False) -> None:
        super().__init__(size)
        self._poll_seconds = BUSY_POLL_SECONDS if busy_poll else 0.0
        self._processes: list[BaseProcess] = []
        self._pipes: dict[int, Connection] = {}
        self._ready_workers: list[int] = []
        self._build: Callable[[Buffer], object] | None = None
        self._memory: Buffer | None = None

    def create_shared_object[Shared](self, build: Callable[[Buffer], Shared], n_bytes: int) -> Shared:
        # A RawArray's file is unlinked at once, so the OS frees it with its last process, even after a kill.
        self._build, self._memory = build, CONTEXT.RawArray("B", n_bytes)
        return build(self._memory)

    def send(self, worker: int, task: object) -> None:
        with contextlib.suppress(ConnectionError):
            self._pipes[worker].send_bytes(cloudpickle.dumps(task))

    def close(self) -> None:
        try:
            for pipe in self._pipes.values():
                pipe.close()
            deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
            for process in self._processes:
                process.join(max(deadline - time.monotonic(), 0))
        finally:
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.join()

    def _start_workers(self, jobs: list[bytes]) -> None:
        for worker in range(self.size):
            self._pipes[worker], child_pipe = CONTEXT.Pipe()
            # Not a daemon, because its env may start child processes.
            process = CONTEXT.Process(
                target=_run_worker, args=(child_pipe, self._memory, self._poll_seconds), daemon=False
            )
            with child_pipe, _hide_main_module():
                process.start()
            self._processes.append(process)
        for worker, job in enumerate(jobs):
            self.send(worker, (job, cloudpickle.dumps(self._build)))

    def _receive_result(self) -> tuple[int, Any]:
        if self._poll_seconds and not self._ready_workers:
            self._ready_workers = _poll_pipes(self._pipes, self._poll_seconds)
        while not self._ready_workers:  # Read once from every ready worker before polling again.
            ready = wait(self._pipes.values(), timeout=0.5)
            # A dead worker's pipe stays open if its env has forked.
            self._ready_workers = [
                worker
                for worker, pipe in self._pipes.items()
                if pipe in ready or not self._processes[worker].is_alive()
            ]
        worker = self._ready_workers.pop(0)
        with contextlib.suppress(EOFError, OSError):
            if self._pipes[worker].poll():
                return worker, self._pipes[worker].recv()
        self._pipes.pop(worker).close()
        (process := self._processes[worker]).join(SHUTDOWN_TIMEOUT_SECONDS)
        exit_code = process.exitcode or 0
        reason = f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with code {exit_code}"
        raise WorkerLostError(f"worker {worker} (process {process.pid}) {reason}", worker)


@contextlib.contextmanager
def _hide_main_module() -> Iterator[None]:
    """Prevent spawn from running the user's script in each worker. Its objects are pickled by value."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _poll_pipes(pipes: dict[int, Connection], seconds: float) -> list[int]:
    """Busy-wait for at most `seconds`, and return the keys of the readable `pipes`."""
    deadline = time.perf_counter() + seconds
    while not (ready := [i for i, pipe in pipes.items() if pipe.poll()]) and time.perf_counter() < deadline:
        pass
    return ready


def _run_worker(pipe: Connection, memory: Buffer | None, poll_seconds: float) -> None:
    """Receive a job from `pipe`, and run tasks until the parent closes it."""
    # The terminal sends these signals to the whole process group. Only the parent handles them.
    for name in ("SIGINT", "SIGHUP", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_exit_after_parent, daemon=True).start()
    try:
        # Unpickling imports torch. Garbage collection of its objects would add a third to the start-up time.
        gc.disable()
        job, build = map(pickle.loads, pipe.recv())
        gc.freeze()
        gc.enable()
        with job(build and build(memory)) as run_task:
            pipe.send(None)
            should_poll = False
            while True:
                wait_start = time.perf_counter()
                # After a long wait, the parent is probably training between tasks, and needs this core.
                if should_poll:
                    _poll_pipes({0: pipe}, poll_seconds)
                task = pipe.recv()
                should_poll = time.perf_counter() - wait_start < 3 * poll_seconds
                pipe.send_bytes(_pickle_result(run_task(task)))
    except BaseException as error:
        # In a normal shutdown the parent has closed the pipe, so the error cannot be sent.
        with contextlib.suppress(ConnectionError):
            pipe.send(WorkerFailure.from_exception(error))


class _ResultPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle a class of __main__ by name, so that the parent gets its own class and not a copy."""
        if isinstance(value, type) and value.__module__ == "__main__" and "<" not in value.__qualname__:
            return pkgutil.resolve_name, (f"__main__:{value.__qualname__}",)
        return super().reducer_override(value)


def _pickle_result(result: object) -> bytes:
    try:
        return pickle.dumps(result)
    except pickle.PicklingError:
        _ResultPickler(file := io.BytesIO()).dump(result)
        return file.getvalue()


def _exit_after_parent() -> None:
    """Exit after the parent process has, since a killed parent cannot terminate a blocked worker."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(1)
