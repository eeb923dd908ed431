"""The interface of a pool of workers, which local processes and Ray actors implement."""

import contextlib
import traceback
from abc import ABC, abstractmethod
from collections.abc import Buffer, Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle

from rl_plugins.errors import NonFiniteError, WorkerError
from rl_plugins.utils.interrupts import deliver_signals, interruptible

MAX_WORKERS = 1024
# A job takes the pool's shared object, and returns a context manager that initialises a worker. The context
# yields the function that maps a task to a result.
type Job = Callable[[Any], contextlib.AbstractContextManager[Callable[[Any], Any]]]


class WorkerLostError(WorkerError):
    """A worker exited without sending an error. The other workers remain usable."""

    def __init__(self, message: str, worker: int = -1) -> None:
        super().__init__(message)
        self.worker = worker


class WorkerFailure(NamedTuple):
    """A worker's exception as text, since its class may not be importable in the parent process."""

    traceback_text: str
    is_non_finite: bool

    @classmethod
    def from_exception(cls, error: BaseException) -> WorkerFailure:
        return cls("".join(traceback.format_exception(error)).rstrip(), isinstance(error, NonFiniteError))


class WorkerPool(ABC):
    """A pool of workers, each of which runs its tasks in order and returns one result for each."""

    def __init__(self, size: int) -> None:
        self.size = size

    @abstractmethod
    def create_shared_object[Shared](self, build: Callable[[Buffer], Shared], n_bytes: int) -> Shared:
        """Return `build(buffer)` for `n_bytes` of zeros, shared with all workers. Call it before `start`."""

    @interruptible
    def start(self, jobs: Sequence[Job]) -> None:
        """Start a worker for each of `jobs`. Each first sends the result None, when it is ready."""
        try:
            # Unlike pickle, cloudpickle serialises lambdas, and classes from a script or a notebook.
            pickled_jobs = [cloudpickle.dumps(job) for job in jobs]
        except Exception as error:
            raise ValueError(f"the model or its env cannot be sent to the workers: {error}") from error
        self._start_workers(pickled_jobs)

    @abstractmethod
    def send(self, worker: int, task: object) -> None:
        """Send `task` to `worker` without blocking. If the worker is dead, `receive` raises the error."""

    @interruptible
    def receive(self) -> tuple[int, Any]:
        """Wait for the next result, and return (worker index, result). Raise a worker's error."""
        deliver_signals()
        worker, result = self._receive_result()
        if isinstance(result, WorkerFailure):
            error_class = NonFiniteError if result.is_non_finite else WorkerError
            raise error_class(f"worker {worker} failed:\n\n{result.traceback_text}")
        return worker, result

    @abstractmethod
    def close(self) -> None:
        """Terminate all workers, including those that are running a task."""

    @abstractmethod
    def _start_workers(self, jobs: list[bytes]) -> None: ...

    @abstractmethod
    def _receive_result(self) -> tuple[int, Any]: ...
