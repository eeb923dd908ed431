"""Copies of an Atari env, distributed over processes. Threads cannot help: the emulator holds the GIL."""

import functools
import math
import multiprocessing.util
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
from threadpoolctl import ThreadpoolController

from rl_plugins.atari import shard
from rl_plugins.atari.shard import AtariEnvFactory, EnvCalls
from rl_plugins.errors import WorkerError
from rl_plugins.parallel.processes import ProcessPool
from rl_plugins_envs import checks
from rl_plugins_envs.atari.preprocessing import validate_action

MAX_ENVS = 4096
OMP_PAUSE_SOFT = 1  # OpenMP's omp_pause_soft, which keeps the runtime's settings


class AtariEnvPool:
    """A pool with one shard of envs in this process, and one in each worker process.

    `batch` is shared memory with each env's latest observation, which each step and reset overwrites.
    """

    def __init__(self, factory: AtariEnvFactory, n_envs: int, n_workers: int | None) -> None:
        self.n_envs = checks.validate_int("n_envs", n_envs, 1, MAX_ENVS)
        process_count = (
            _count_usable_cores() if n_workers is None else checks.validate_int("n_workers", n_workers, 1)
        )
        self._shard_count = min(process_count, self.n_envs)
        self.first_env = factory.make_env()
        self._action_count = len(self.first_env.get_wrapper_attr("get_action_meanings")())
        shape = (self.n_envs, *(self.first_env.observation_space.shape or ()))

        self._workers = workers = ProcessPool(self._shard_count - 1, busy_poll=True)
        self.batch = workers.create_shared_object(
            functools.partial(shard.view_as_batch, shape), math.prod(shape)
        )
        # Unlike `atexit`, this runs before Python waits for its child processes.
        self._close_workers = multiprocessing.util.Finalize(self, workers.close, exitpriority=0)
        self._shutdown_reason, self._needs_reset = "", set(range(self.n_envs))
        # Each result carries the id of its request, so the results of an interrupted request are discarded.
        self._request_id, self._pending_workers = 0, set[int]()
        self._local_calls: EnvCalls = {}
        local_shard, *worker_shards = (
            range(shard_index, self.n_envs, self._shard_count) for shard_index in range(self._shard_count)
        )
        try:
            workers.start(
                [functools.partial(shard.open_shard, factory, env_indices) for env_indices in worker_shards]
            )
            self._envs = {i: factory.make_env() if i else self.first_env for i in local_shard}
            for _ in worker_shards:
                workers.receive()
        except BaseException:
            self._close_workers()
            raise

    def submit_calls(self, calls: EnvCalls) -> None:
        """Send `calls` to the workers without waiting. `collect_results` runs this process's calls."""
        if self._shutdown_reason:
            raise WorkerError(f"these envs cannot be used again: {self._shutdown_reason}")
        shard_calls: list[EnvCalls] = [{} for _ in range(self._shard_count)]
        for i, call in calls.items():
            shard_calls[i % self._shard_count][i] = call
        self._request_id, self._local_calls = self._request_id + 1, shard_calls.pop(0)
        self._pending_workers = {worker for worker, each in enumerate(shard_calls) if each}
        if self._pending_workers:
            _pause_openmp_threads()
        for worker in self._pending_workers:
            self._workers.send(worker, (self._request_id, shard_calls[worker]))

    def collect_results(self) -> dict[int, Any]:
        """Run the local calls, wait for the workers, and return all results by env index."""
        calls, self._local_calls = self._local_calls, {}
        results = shard.run_env_calls(calls, self._envs, self.batch)
        try:
            while self._pending_workers:
                worker, (request_id, worker_results) = self._workers.receive()
                if request_id == self._request_id:
                    results |= worker_results
                    self._pending_workers.remove(worker)
        except WorkerError as error:
            self._shut_down(str(error))
            raise
        return results

    def run_calls(self, calls: EnvCalls) -> dict[int, Any]:
        self.submit_calls(calls)
        return self.collect_results()

    def reset_envs(
        self, reset_arguments: dict[int, tuple[int | None, dict[str, Any] | None]], new_games: bool
    ) -> dict[int, dict[str, Any]]:
        """Reset the envs in `reset_arguments`, which maps an index to (seed, options). Return the infos."""
        seeds = {
            i: None if seed is None else checks.validate_int("seed", seed)
            for i, (seed, _) in reset_arguments.items()
        }
        infos = self.run_calls(
            {
                i: (shard.reset_env, seeds[i], reset_arguments[i][1] or None, new_games)
                for i in reset_arguments
            }
        )
        self._needs_reset -= reset_arguments.keys()
        return infos

    def make_step_calls(self, actions: Any, autoreset: bool) -> EnvCalls:
        """Return the calls that step every env. All `actions` are validated before any env steps."""
        if self._needs_reset:
            raise gym.error.ResetNeeded("call reset before the first step")
        if np.shape(actions) != (self.n_envs,):
            raise ValueError(f"actions must have the shape ({self.n_envs},), not {np.shape(actions)}")
        valid_actions = [
            validate_action(action, self._action_count) for action in np.asarray(actions).tolist()
        ]
        return {i: (shard.step_env, action, autoreset) for i, action in enumerate(valid_actions)}

    def call_on_envs(self, env_indices: Iterable[int], function: Callable, *arguments: Any) -> list[Any]:
        """Return `function(env, *arguments)` for each env in `env_indices`."""
        env_indices = [range(self.n_envs)[i] for i in env_indices]
        outcomes = self.run_calls(
            dict.fromkeys(env_indices, (shard.call_and_capture_error, function, *arguments))
        )
        for _, error in outcomes.values():
            if error is not None:
                raise error
        return [outcomes[i][0] for i in env_indices]

    def close(self) -> None:
        self._shut_down("they have been closed")
        for env in self._envs.values():
            env.close()

    def __reduce__(self) -> tuple:
        raise TypeError("Atari envs in several processes cannot be copied or pickled; create new envs")

    def _shut_down(self, reason: str) -> None:
        self._shutdown_reason = self._shutdown_reason or reason
        self._pending_workers, self._local_calls = set(), {}
        self._close_workers()


def _pause_openmp_threads() -> None:
    """Pause torch's threads, which otherwise spin for milliseconds on the cores that the workers need."""
    for pause in _find_openmp_pause_functions():
        pause(OMP_PAUSE_SOFT)


@functools.cache
def _find_openmp_pause_functions() -> list[Callable[[int], int]]:
    runtimes = ThreadpoolController().select(user_api="openmp").lib_controllers
    # Runtimes older than OpenMP 5 lack this function.
    return [
        pause for runtime in runtimes if (pause := getattr(runtime.dynlib, "omp_pause_resource_all", None))
    ]


def _count_usable_cores() -> int:
    if multiprocessing.current_process().daemon:  # A daemon process cannot start child processes.
        return 1
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
