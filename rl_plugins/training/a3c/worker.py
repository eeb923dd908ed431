"""An A3C worker: a copy of the model with its own env, which runs the coordinator's tasks."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, override

import numpy as np
import torch

from rl_plugins.experience.buffers.rollout_buffer import STEP_DTYPE, RolloutBuffer
from rl_plugins.networks.flat_optimizer import FlatOptimizer
from rl_plugins.training.a3c.messages import StepCounts, WorkerReport, WorkerTask
from rl_plugins.training.a3c.monitor_files import MonitorRow
from rl_plugins.training.a3c.shared_optimizer import SharedOptimizer, SharedWeights
from rl_plugins.training.a3c.worker_envs import WorkerEnv
from rl_plugins.training.interfaces import LearnArguments, LoopInputs
from rl_plugins.training.on_policy.agent import OnPolicyAgent
from rl_plugins.training.on_policy.loop import OnPolicyLoop
from rl_plugins.training.updates import Metrics

REPORT_INTERVAL_SECONDS = 0.05  # A worker reports at least this often, if its rollouts allow.


class Worker(OnPolicyLoop):
    """The loop of a worker's model. The coordinator has its callbacks and its schedules."""

    def __init__(self, model: OnPolicyAgent, inputs: LoopInputs, shared: SharedOptimizer) -> None:
        super().__init__(model, inputs)
        self.shared = shared

    def run_task(self, recorder: TaskRecorder) -> None:
        self.refresh()
        self._prepare()
        self.apply_schedules()
        while self.model.num_timesteps < recorder.stop_timestep:
            self.shared.copy_weights()
            self.collect_rollout(recorder)
            self.train()

    @override
    def bind_kernels(self) -> None:
        route = self.trainer.route
        super().bind_kernels()
        if self.trainer.route is not route:
            raise ValueError("an A3C worker's layers and optimiser cannot be changed during learn")

    @override
    def apply_schedules(self) -> None:
        self.model._load_update_settings()  # The task has set the learning rate.

    @override
    def _make_chunk_runner(self) -> None:
        return None


@contextlib.contextmanager
def start_worker(
    model_class: type[OnPolicyAgent],
    state: dict[str, Any],
    env: WorkerEnv,
    worker_count: int,
    index: int,
    seed: int,
    weights: SharedWeights,
) -> Iterator[Callable[[WorkerTask], WorkerReport]]:
    """Build the model of worker `index` from `state`, and yield the function that runs a task."""
    torch.set_num_threads(1)
    model = model_class.__new__(model_class)
    model.__setstate__(state | {"ep_info_buffer": ()})
    model.learning_rate = 0.0
    shared = SharedOptimizer(weights, get_flat_optimizer(model), index, worker_count)
    with env.open_env() as venv:
        model._attach_env(venv)
        model.env = venv  # Only the coordinator's env has to record its calls.
        model.set_random_seed(seed)
        worker = Worker(model, model._make_loop_inputs(LearnArguments(0, None, None, "", True)), shared)
        sources = worker.make_step_locals()

        def get_step_locals() -> dict[str, Any]:
            values = worker.trainer.buffer.values[-1, :, None].copy()
            return sources["rewards"]() | sources["actions"]() | {"worker": index, "values": values}

        def run_task(task: WorkerTask) -> WorkerReport:
            env.apply_calls(task.env_calls)
            for name, value in task.settings.items():
                setattr(model, name, value)
            model.policy.optimizer.param_groups[0].update(task.optimizer_options)
            worker.run_task(recorder := TaskRecorder(model, task, get_step_locals))
            return recorder.make_report(shared.take_staleness(), worker.metrics, env.take_rows())

        # Signals are not deferred here: between its tasks, a worker has no point at which to deliver one.
        with worker.open_run():
            yield run_task


def get_flat_optimizer(model: OnPolicyAgent) -> FlatOptimizer:
    optimizer = model._get_route().flat_optimizer
    assert optimizer is not None  # A3C's route is created with `requires_flat`.
    return optimizer


class TaskRecorder:
    """The LoopListener of one task. It records the events, which the coordinator then replays."""

    def __init__(
        self, model: OnPolicyAgent, task: WorkerTask, get_step_locals: Callable[[], dict[str, Any]]
    ) -> None:
        self._model, self._task, self._get_step_locals = model, task, get_step_locals
        self.needs_every_step, self.stop_timestep = task.has_callbacks, model.num_timesteps + task.step_count
        self._recorded_timestep = model.num_timesteps
        self._deadline = time.perf_counter() + REPORT_INTERVAL_SECONDS
        self._rollouts: list[tuple[StepCounts, bytes | None]] = []
        self._counts: StepCounts = []
        self._locals: list[dict[str, Any]] = []

    def on_rollout_start(self) -> None:
        pass

    def on_step(self, final_infos: list[dict[str, Any]]) -> bool:
        # The episode statistics need only these keys. The others could be large, or impossible to pickle.
        keys = "episode", "is_success"
        self._record_steps([{key: info[key] for key in keys if key in info} for info in final_infos])
        if self._task.needs_locals:
            self._locals.append(self._get_step_locals())
        return True

    def on_rollout_end(self, rollout: RolloutBuffer | bytes | None = None) -> None:
        if self._model.num_timesteps > self._recorded_timestep:
            self._record_steps([])
        self._rollouts.append((self._counts, bytes(rollout or b"") if self._task.has_diagnostics else None))
        self._counts = []
        if time.perf_counter() > self._deadline:
            self.stop_timestep = 0

    def make_report(
        self, staleness: list[int], metrics: Metrics | None, monitor_rows: list[MonitorRow]
    ) -> WorkerReport:
        if not staleness and any(count for counts, _ in self._rollouts for count, _ in counts):
            raise ValueError("no update reached the shared weights: a subclass's `train` has to call A3C's")
        counts, last_steps = self._rollouts[-1]
        if last_steps is not None:  # The diagnostics may see another worker's steps next.
            steps = np.frombuffer(last_steps, STEP_DTYPE).reshape(-1, self._model.n_envs).copy()
            steps["truncated"][-1] = steps["terminated"][-1] == 0
            self._rollouts[-1] = counts, steps.tobytes()
        names = self._locals[0] if self._locals else ()
        columns = {name: _stack_values([step[name] for step in self._locals]) for name in names}
        buffers = {name: buffer.numpy() for name, buffer in self._model.policy.named_buffers()}
        return WorkerReport(self._rollouts, columns, staleness, metrics, buffers, monitor_rows)

    def _record_steps(self, final_infos: list[dict[str, Any]]) -> None:
        self._counts.append((self._model.num_timesteps - self._recorded_timestep, final_infos))
        self._recorded_timestep = self._model.num_timesteps


def _stack_values(values: list[Any]) -> np.ndarray | list[Any]:
    """Stack `values` if they are arrays: one large array is pickled far faster than many small ones."""
    return np.array(values) if isinstance(values[0], np.ndarray) else values
