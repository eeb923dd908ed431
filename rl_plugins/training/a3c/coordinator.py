"""The loop of A3C's parent process: it assigns tasks, and replays the workers' reports to the callbacks."""

import functools
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, override

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import TrainFreq

from rl_plugins.experience.envs import get_env_id
from rl_plugins.parallel.backends import open_pool
from rl_plugins.parallel.pool import WorkerLostError, WorkerPool
from rl_plugins.training.a3c.messages import WorkerReport, WorkerTask
from rl_plugins.training.a3c.monitor_files import MonitorFiles
from rl_plugins.training.a3c.shared_optimizer import SharedWeights
from rl_plugins.training.a3c.worker import get_flat_optimizer, start_worker
from rl_plugins.training.a3c.worker_envs import EnvSource, ForwardingEnv, WorkerEnv
from rl_plugins.training.interfaces import LoopInputs
from rl_plugins.training.loop import Loop
from rl_plugins.training.on_policy.agent import OnPolicyAgent
from rl_plugins.training.settings import is_assignable
from rl_plugins.training.step_locals import LocalSources
from rl_plugins.training.user_attributes import list_setting_names
from rl_plugins.utils.staleness import Fingerprint

# With a second task queued, a worker is not idle while the coordinator reads its report.
QUEUED_TASK_COUNT = 2
# A task is at most this many steps of each env. It is also at most 1% of the run, to follow a schedule.
MAX_TASK_STEPS = 2000
STEP_LOCAL_NAMES = ("actions", "clipped_actions", "new_obs", "rewards", "dones", "infos", "worker")
PARENT_SETTINGS = {"n_workers", "backend", "seed", "stats_window_size", "tensorboard_log", "verbose"}
# The attributes that a worker's copy of the model lacks.
PARENT_ATTRIBUTES = ("env", "tensorboard_log", "ep_info_buffer", "learning_rate", "lr_schedule")


class Coordinator(Loop[OnPolicyAgent]):
    """The model's own weights are a copy, taken at each report, so they are constant during a callback."""

    def __init__(
        self,
        model: OnPolicyAgent,
        inputs: LoopInputs,
        make_env: EnvSource,
        backend: str,
        worker_count: int,
        draw_seeds: Callable[[], list[int]],
    ) -> None:
        self._replayed_locals: dict[str, Any] = {}  # of the worker's step that the callbacks see
        super().__init__(model, inputs)
        assert isinstance(model.env, ForwardingEnv)
        self._env, self._make_env, self._backend = model.env, make_env, backend
        self._worker_count, self._draw_seeds = worker_count, draw_seeds
        # By worker: the step count of each unfinished task, and the number of env calls that it was sent.
        self._pending_tasks = {worker: deque[int]() for worker in range(worker_count)}
        self._sent_call_counts: dict[int, int] = {}
        cls = type(model)
        self._setting_names = {name for name in list_setting_names(cls) if is_assignable(cls, name)}
        self._setting_names -= PARENT_SETTINGS

    @override
    def _run(self) -> bool:
        model = self.model
        with open_pool(self._backend, self._worker_count) as pool:
            if model.num_timesteps >= self.runner.stop_timestep:
                return True
            structure = Fingerprint([], [*map(vars, model.policy.modules())])
            monitor_files = MonitorFiles(self._env)
            shared = self._start_workers(pool, monitor_files)
            model.start_time = time.time_ns()
            self._assign_tasks(pool)
            while any(self._pending_tasks.values()):
                worker, report = self._receive_report(pool)
                if report is not None:
                    self._pending_tasks[worker].popleft()
                    state_copy = self._copy_shared_weights(shared, report)
                    monitor_files.write_rows(report.monitor_rows)
                    if not self._replay_report(report):
                        return False
                    if state_copy:
                        self._publish_changes(shared, structure, state_copy)
                self._assign_tasks(pool)
        return True

    def _start_workers(self, pool: WorkerPool, monitor_files: MonitorFiles) -> SharedWeights:
        """Return the shared weights, once all workers are ready."""
        model, optimizer = self.model, get_flat_optimizer(self.model)
        shapes = [array.shape for array in optimizer.state]
        build = functools.partial(SharedWeights, shapes, pool.size)
        shared: SharedWeights = pool.create_shared_object(build, SharedWeights.count_bytes(shapes, pool.size))
        state = model.__getstate__() | dict.fromkeys(PARENT_ATTRIBUTES) | {"_logger": Logger(None, [])}
        env_id = model.env_id or get_env_id(self._env)
        env = WorkerEnv(self._make_env, env_id, self._env.calls, monitor_files.start_times)
        self._sent_call_counts = dict.fromkeys(self._pending_tasks, len(self._env.calls))
        start = functools.partial(start_worker, type(model), state, env, pool.size)
        with monitor_files.preserve_contents():
            try:
                pool.start([functools.partial(start, *pair) for pair in enumerate(self._draw_seeds())])
                shared.write_state(optimizer.state)
                starting_workers = set(self._pending_tasks)
                while starting_workers & self._pending_tasks.keys():
                    starting_workers.discard(self._receive_report(pool)[0])
            except BaseException:
                pool.close()  # A worker that is still starting could truncate the files again.
                raise
        return shared

    def _receive_report(self, pool: WorkerPool) -> tuple[int, WorkerReport | None]:
        try:
            return pool.receive()
        except WorkerLostError as error:
            del self._pending_tasks[error.worker]
            # On one machine, what killed a worker will probably recur. Clusters lose nodes routinely.
            if self._backend == "local" or not self._pending_tasks:
                error.args = (
                    f"{error}. The model holds the progress up to step {self.model.num_timesteps:,}",
                )
                raise
            warnings.warn(
                f"{error}; carrying on with {len(self._pending_tasks)}", RuntimeWarning, stacklevel=6
            )
            return error.worker, None

    def _assign_tasks(self, pool: WorkerPool) -> None:
        model, runner, calls = self.model, self.runner, self._env.calls
        rollout_size = model.n_steps * model.n_envs
        max_size = min(MAX_TASK_STEPS * model.n_envs, model._total_timesteps // 100)
        task_size = max(max_size // rollout_size, 1) * rollout_size
        remaining_count = (
            runner.stop_timestep - model.num_timesteps - sum(map(sum, self._pending_tasks.values()))
        )
        self.apply_schedules()
        options = model.policy.optimizer.param_groups[0].copy()
        del options["params"]
        settings = {name: getattr(model, name) for name in self._setting_names} | {
            "learning_rate": options["lr"]
        }
        flags = bool(runner.callback), bool(runner.callback) and runner.has_user_hooks, bool(runner.recorder)
        for queue_length in range(QUEUED_TASK_COUNT):
            for worker, tasks in self._pending_tasks.items():
                if len(tasks) == queue_length and remaining_count > 0:
                    tasks.append(min(task_size, remaining_count))
                    remaining_count -= tasks[-1]
                    new_calls = calls[self._sent_call_counts[worker] :]
                    pool.send(worker, WorkerTask(tasks[-1], settings, options, new_calls, *flags))
                    self._sent_call_counts[worker] = len(calls)

    def _copy_shared_weights(self, shared: SharedWeights, report: WorkerReport) -> list[np.ndarray]:
        """Copy the shared state into the model. Return a second copy if a callback could change it."""
        optimizer = get_flat_optimizer(self.model)
        for array, shared_array in zip(optimizer.state, shared.get_state(), strict=True):
            array[:] = shared_array
        # torch counts steps for each tensor. A worker may be halfway through incrementing those counts.
        optimizer.struct.steps[:] = optimizer.struct.steps[0]
        for name, values in report.buffers.items():
            self.model.policy.get_buffer(name).copy_(torch.tensor(values))
        self.model._on_new_weights()
        return [array.copy() for array in optimizer.state] if self.runner.has_user_hooks else []

    def _replay_report(self, report: WorkerReport) -> bool:
        """Pass a worker's steps to the callbacks. Return False if one of them stops the run."""
        model, runner, staleness = self.model, self.runner, report.staleness
        model._n_updates += len(staleness)
        self.metrics = report.metrics
        if self.metrics and staleness:
            self.metrics["train/staleness_mean"] = sum(staleness) / len(staleness)
            self.metrics["train/staleness_max"] = max(staleness)
        step_locals = zip(*report.step_locals.values(), strict=True)
        for counts, steps in report.rollouts:
            runner.on_rollout_start()
            for count, final_infos in counts:
                model.num_timesteps += count
                if report.step_locals:
                    self._replayed_locals.update(zip(report.step_locals, next(step_locals), strict=True))
                if (runner.needs_every_step or final_infos) and not runner.on_step(final_infos):
                    return False
            runner.on_rollout_end(steps)
        return True

    def _publish_changes(
        self, shared: SharedWeights, structure: Fingerprint, state_copy: list[np.ndarray]
    ) -> None:
        """Write the model's weights to the shared ones, if a callback has changed them."""
        if not structure.is_current() or self.model.env is not self._env:
            raise ValueError("the env, layers, hooks and optimiser cannot be changed during A3C's learn")
        state = get_flat_optimizer(self.model).state
        if not all(map(np.array_equal, state_copy, state, strict=True)):
            shared.write_state(state)

    # The parent neither collects nor updates.

    @override
    def refresh(self) -> None:
        """Do nothing: `_publish_changes` checks for the user's changes, once for each report."""

    @override
    def bind_kernels(self) -> None:
        pass

    @override
    def _run_updates(self, *sizes: int) -> None:
        return None

    @override
    def _collect_requested_rollout(self, length: TrainFreq, learning_starts: int) -> NoReturn:
        raise ValueError("A3C collects its rollouts in workers: call learn, or use A2C")

    @override
    def get_external_use_detector(self) -> None:
        return None

    @override
    def check_env(self, was_used: bool) -> bool:
        return False

    @override
    def make_step_locals(self) -> LocalSources:
        replayed = self._replayed_locals

        def get_step_result() -> dict[str, Any]:
            return {name: replayed[name] for name in STEP_LOCAL_NAMES}

        sources: LocalSources = dict.fromkeys(STEP_LOCAL_NAMES, get_step_result)
        return sources | {"values": lambda: {"values": torch.from_numpy(replayed["values"])}}

    @override
    def _store_rewards(self, rewards: np.ndarray) -> NoReturn:
        raise ValueError('a callback changed locals["rewards"], but the worker has learnt from them already')
