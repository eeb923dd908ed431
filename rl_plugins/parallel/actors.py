"""A pool of Ray actors."""

import contextlib
import pickle
import sys
from collections.abc import Buffer, Callable
from typing import Any, cast

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rl_plugins.errors import NonFiniteError, WorkerError
from rl_plugins.parallel.pool import WorkerFailure, WorkerLostError, WorkerPool

# The timeouts for the cluster to allocate a CPU to each worker, and for a worker to close its env.
PLACEMENT_TIMEOUT_SECONDS, SHUTDOWN_TIMEOUT_SECONDS = 300.0, 3.0


class ActorPool(WorkerPool):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._actors: dict[int, ActorHandle] = {}
        self._pending_results: dict[ray.ObjectRef, int] = {}  # worker indices, oldest result first
        self._shared: _ParameterServerProxy | None = None

    def create_shared_object[Shared](self, build: Callable[[Buffer], Shared], n_bytes: int) -> Shared:
        # The server runs on the driver's node, so that the loss of any other node affects only workers.
        driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        server = ray.remote(_ParameterServer).options(num_cpus=0, scheduling_strategy=driver_node)
        self._shared = _ParameterServerProxy(server.remote(build, n_bytes))
        return cast(Shared, self._shared)

    def send(self, worker: int, task: object) -> None:
        self._pending_results[self._actors[worker].run_task.remote(task)] = worker

    def close(self) -> None:
        try:
            close_results = [actor.close.remote() for actor in self._actors.values()]
            ray.wait(close_results, num_returns=len(close_results), timeout=SHUTDOWN_TIMEOUT_SECONDS)
        finally:
            for actor in [*self._actors.values(), *([self._shared.server] if self._shared else [])]:
                ray.kill(actor)

    def _start_workers(self, jobs: list[bytes]) -> None:
        actor_class = ray.remote(_WorkerActor).options(num_cpus=1)
        self._actors = {worker: actor_class.remote() for worker in range(self.size)}
        path_results = [actor.extend_path.remote(sys.path) for actor in self._actors.values()]
        placed, _ = ray.wait(path_results, num_returns=self.size, timeout=PLACEMENT_TIMEOUT_SECONDS)
        if len(placed) < self.size:
            raise WorkerError(
                f"in {PLACEMENT_TIMEOUT_SECONDS:g} s,"
                f" Ray found a CPU for only {len(placed)} of {self.size} workers"
            )
        for worker, job in enumerate(jobs):
            self._pending_results[self._actors[worker].start.remote(job, self._shared)] = worker

    def _receive_result(self) -> tuple[int, Any]:
        [ready], _ = ray.wait(list(self._pending_results))
        worker = self._pending_results.pop(ready)
        try:
            return worker, ray.get(ready)
        except RayError as error:
            ray.kill(self._actors.pop(worker))  # An actor that is only unreachable must not resume.
            self._pending_results = {
                reference: other for reference, other in self._pending_results.items() if other != worker
            }
            raise WorkerLostError(f"worker {worker} was lost ({type(error).__name__})", worker) from error


class _WorkerActor:
    """The actor that runs one worker's job, and returns exceptions as WorkerFailure."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()

    def extend_path(self, path: list[str]) -> None:
        """Append the driver's `path` to `sys.path`, as spawn does, so that its modules can be imported."""
        sys.path += [directory for directory in path if directory not in sys.path]

    def start(self, job: bytes, shared: _ParameterServerProxy | None) -> WorkerFailure | None:
        try:
            self._run_task = self._stack.enter_context(pickle.loads(job)(shared))
        except Exception as error:
            return WorkerFailure.from_exception(error)
        return None

    def run_task(self, task: object) -> Any:
        try:
            return self._run_task(task)
        except Exception as error:
            return WorkerFailure.from_exception(error)

    def close(self) -> None:
        self._stack.close()


class _ParameterServer:
    """The actor that holds the pool's shared object."""

    def __init__(self, build: Callable[[Buffer], object], n_bytes: int) -> None:
        self._shared_object = build(bytearray(n_bytes))

    def call_method(self, method: str, *arguments: Any) -> Any:
        return getattr(self._shared_object, method)(*arguments)


class _ParameterServerProxy:
    """A proxy that forwards method calls to the object in a _ParameterServer."""

    def __init__(self, server: ActorHandle) -> None:
        self.server = server

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)

        def call_method(*arguments: Any) -> Any:
            try:
                return ray.get(self.server.call_method.remote(method, *arguments))
            except NonFiniteError:  # Ray's exception is an instance of the actor's exception class.
                raise NonFiniteError("non-finite gradient of the loss") from None
            except RayError as error:
                raise WorkerError(f"the actor that holds the shared weights failed: {error}") from error

        return call_method
