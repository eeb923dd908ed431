"""`train --seeds`: training several runs in parallel, one on each worker of a pool."""

import contextlib
import functools
import io
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from rl_plugins.cli.model_files import load_model, save_model
from rl_plugins.cli.name_resolution import list_trusted_modules, trust_modules
from rl_plugins.cli.paths import BEST_MODEL_FILE, MODEL_FILE
from rl_plugins.cli.run_directories import lock_directory
from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.cli.signals import handle_stop_signals, ignore_output_errors
from rl_plugins.cli.trainer import find_next_log_path, get_training_env, train_model
from rl_plugins.parallel.backends import open_pool
from rl_plugins.parallel.pool import WorkerFailure, WorkerLostError
from rl_plugins.parallel.processes import SHUTDOWN_TIMEOUT_SECONDS
from rl_plugins.storage.atomic import open_atomic
from rl_plugins.storage.model_file import read_model_summary

POLL_SECONDS = 0.2
# The workers of a killed command save and exit within this timeout, and hold their locks until then.
WORKER_EXIT_TIMEOUT = 2 * SHUTDOWN_TIMEOUT_SECONDS


class SeedTask(NamedTuple):
    """A message to a worker: start the run `spec`, or without one report on the current run."""

    spec: RunSpec | None = None
    log_path: Path = Path()
    # The model files by name, for a remote worker. It may not see the directory, and sends its files back.
    files: dict[str, bytes] | None = None
    should_stop: bool = False


class SeedStatus(NamedTuple):
    """A worker's reply to a SeedTask."""

    step_count: int
    has_ended: bool
    error: str
    files: dict[str, bytes]
    score: float | None


def train_seeds(
    specs: dict[Path, RunSpec],
    backend: str,
    jobs: int | None,
    device: str,
    tensorboard: bool,
    stop_signals: list[int],
) -> dict[Path, float | None]:
    """Train the runs in `specs`, `jobs` at a time, and return the final score of each that has ended.

    A seed that fails does not stop the others. An entry in `stop_signals` stops them all.
    """
    scores: dict[Path, float | None] = {}
    step_counts = {directory: read_model_summary(directory / MODEL_FILE).steps for directory in specs}
    pending, assignments = list(specs), dict[int, Path]()
    # Only the seeds that are running hold their locks, since each takes a file descriptor.
    # A local worker takes the lock itself, because it continues to write if this process is killed.
    locks = {directory: contextlib.ExitStack() for directory in specs}
    with (
        contextlib.ExitStack() as all_locks,
        open_pool(backend, min(jobs or len(specs), len(specs)), limit_to_cpu_count=not jobs) as pool,
    ):
        print(f"Training {len(specs)} seeds, {pool.size} at a time, into {pending[0].parent}", flush=True)
        is_local = backend == "local"
        pool.start(
            [functools.partial(_open_worker, device, tensorboard, is_local, list_trusted_modules())]
            * pool.size
        )
        total_steps, active_workers = sum(spec.steps for spec in specs.values()), set(range(pool.size))
        with tqdm(total=total_steps, initial=sum(step_counts.values()), unit="step") as bar:
            while active_workers:
                try:
                    worker, status = pool.receive()
                except WorkerLostError as error:
                    active_workers.discard(error.worker)
                    bar.write(
                        f"{assignments.pop(error.worker, 'Before its first seed')}: {error}", sys.stderr
                    )
                    continue
                if status is not None:
                    directory = assignments.pop(worker) if status.has_ended else assignments[worker]
                    _write_worker_files(directory, specs[directory], status.files)
                    if status.has_ended:
                        locks[directory].close()
                        scores[directory] = status.score
                    step_count = min(status.step_count, specs[directory].steps)
                    step_counts[directory] = max(step_counts[directory], step_count)
                    bar.update(sum(step_counts.values()) - bar.n)
                    if status.error:
                        bar.write(f"{directory} failed:\n{status.error}", sys.stderr)
                if worker in assignments:
                    pool.send(worker, SeedTask(should_stop=bool(stop_signals)))
                elif pending and not stop_signals:
                    assignments[worker] = directory = pending.pop(0)
                    files = None
                    if not is_local:
                        all_locks.enter_context(locks[directory]).enter_context(lock_directory(directory))
                        paths = filter(Path.exists, (directory / MODEL_FILE, directory / BEST_MODEL_FILE))
                        files = {path.name: path.read_bytes() for path in paths}
                    pool.send(worker, SeedTask(specs[directory], find_next_log_path(directory), files))
                else:
                    active_workers.discard(worker)
    return scores


def _write_worker_files(directory: Path, spec: RunSpec, files: dict[str, bytes]) -> None:
    """Write a remote worker's `files` to `directory`, the model first and with `save_model`'s fallbacks."""
    for name, contents in sorted(files.items(), key=lambda item: item[0] != MODEL_FILE):
        try:
            with open_atomic(directory / Path(name).name) as file:
                file.write(contents)
        except OSError:
            if name != MODEL_FILE:
                raise
            save_model(spec.agent_class.load(io.BytesIO(contents), device="cpu"), directory / MODEL_FILE)


class _SeedJob:
    """One run on a worker. It trains in a thread, so that the worker can answer tasks meanwhile."""

    def __init__(self, spec: RunSpec, task: SeedTask, temp_directory: Path, stop_signals: list[int]) -> None:
        self._spec, self._stop_signals, self._step_count = spec, stop_signals, 0
        self._is_remote = task.files is not None
        self._log_path = temp_directory / task.log_path.name if self._is_remote else task.log_path
        self._model_path, self._sent_mtime = self._log_path.with_name(MODEL_FILE), 0
        if task.files is not None:
            for name, contents in task.files.items():
                (temp_directory / name).write_bytes(contents)
            self._sent_mtime = self._model_path.stat().st_mtime_ns

    def start_training(self, executor: futures.Executor, device: str, tensorboard: bool) -> None:
        self._future = executor.submit(self._train_seed, device, tensorboard)

    def poll_status(self) -> SeedStatus:
        """Wait up to POLL_SECONDS for the run to end. A remote job's status has its files after each save."""
        has_ended, files = bool(futures.wait([self._future], POLL_SECONDS).done), {}
        error = self._future.exception() if has_ended else None
        if self._is_remote:
            mtime = self._model_path.stat().st_mtime_ns
            if has_ended or mtime != self._sent_mtime:
                # A name that starts with a dot is the lock, or a save in progress.
                files = {path.name: path.read_bytes() for path in self._log_path.parent.glob("[!.]*")}
                self._sent_mtime = mtime
        score = self._future.result() if has_ended and not error else None
        return SeedStatus(
            self._step_count,
            has_ended,
            WorkerFailure.from_exception(error).traceback_text if error else "",
            files,
            score,
        )

    def _train_seed(self, device: str, tensorboard: bool) -> float | None:
        def update_step_count() -> None:
            self._step_count = model.num_timesteps

        spec = self._spec
        with lock_directory(self._log_path.parent):
            model = load_model(spec, self._model_path, env=spec.make_training_env(), device=device)
            with contextlib.closing(get_training_env(model)):
                return train_model(
                    model, spec, self._log_path, tensorboard, update_step_count, self._stop_signals
                )


@contextlib.contextmanager
def _open_worker(
    device: str, tensorboard: bool, is_local: bool, trusted_modules: list[str], _: None
) -> Iterator[Callable[[SeedTask], SeedStatus]]:
    """Yield a pool worker's task handler. On exit, stop and save the run in progress."""
    trust_modules(trusted_modules)
    job: _SeedJob

    def handle_task(task: SeedTask) -> SeedStatus:
        nonlocal job
        if task.spec:
            job = _SeedJob(task.spec, task, Path(tempfile.mkdtemp(dir=temp_root)), stop_signals)
            job.start_training(executor, device, tensorboard)
        if task.should_stop:
            stop_signals.append(0)
        return job.poll_status()

    # Only the parent acts on a second signal.
    signal_context = (
        handle_stop_signals(interrupt_second=False) if is_local else contextlib.nullcontext(list[int]())
    )
    with (
        tempfile.TemporaryDirectory() as temp_root,
        ignore_output_errors(),
        signal_context as stop_signals,
        futures.ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as executor,
    ):
        try:
            yield handle_task
        finally:
            stop_signals.append(0)  # The parent has exited, so the run must stop and save.
