"""Training a model inside its run directory, with logging, checkpoints and evaluation."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import override

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger, make_output_format
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.cli.episodes import make_time_limited_env
from rl_plugins.cli.model_files import save_model
from rl_plugins.cli.paths import ERROR_FILE, MODEL_FILE, find_unused_path
from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.cli.scoring import BestModelCallback, compute_final_score
from rl_plugins.diagnostics.callbacks import DIAGNOSTICS
from rl_plugins.errors import NonFiniteError, WorkerError
from rl_plugins.experience.env_wrappers import iter_env_layers
from rl_plugins.training.agent import Agent
from rl_plugins_envs.compiled.single import CompiledEnv

LOG_ROW_COUNT, MAX_LOG_INTERVAL = 200, 5_000
# The fewest steps of each compiled env between two log rows, since the compiled loop returns at each row.
MIN_COMPILED_STEPS = 16
CHECKPOINT_INTERVAL_SECONDS = 300


def find_next_log_path(directory: Path) -> Path:
    """Return an unused log path for this part of the run, since SB3 truncates a CSV file on opening it."""
    return find_unused_path(directory / "progress", ".csv")


def get_training_env(model: Agent) -> VecEnv:
    """Return the env of a `model` that was built or loaded with one."""
    env = model.get_env()
    assert env is not None
    return env


def has_compiled_env(model: Agent) -> bool:
    return any(isinstance(layer, CompiledEnv) for layer in iter_env_layers(model.get_env()))


def train_model(
    model: Agent,
    spec: RunSpec,
    log_path: Path,
    tensorboard: bool,
    on_log: Callable[[], None],
    stop_signals: list[int],
) -> float | None:
    """Train `model` up to `spec.steps`, and save it beside `log_path`. `on_log` is called at each log row.

    Return the final score, or None if an entry in `stop_signals` has stopped the run.
    """
    directory, log_suffix = log_path.parent, log_path.stem.removeprefix("progress")
    model_path = directory / MODEL_FILE
    log_interval = min(max(spec.steps // LOG_ROW_COUNT, 1), MAX_LOG_INTERVAL)
    if has_compiled_env(model):
        log_interval = max(log_interval, MIN_COMPILED_STEPS * spec.n_envs)
    # Calibration reads hundreds of past steps of every env, which is too slow for every row.
    diagnostics_interval = log_interval * math.ceil(100 * spec.n_envs / max(log_interval, 100))
    diagnostics = [cls(diagnostics_interval) for cls in DIAGNOSTICS]
    callbacks: list[BaseCallback] = [
        *diagnostics,
        CheckpointAndLogCallback(on_log, model_path, log_interval, diagnostics[-1].history, stop_signals),
    ]
    evaluator = None
    with _record_errors(directory / ERROR_FILE), contextlib.ExitStack() as stack:
        if spec.eval_every:
            eval_env = stack.enter_context(make_time_limited_env(spec, **spec.eval_env_arguments))
            callbacks.insert(0, evaluator := BestModelCallback(eval_env, spec, directory, stop_signals))
        formats = ["tensorboard", "csv"] if tensorboard else ["csv"]
        model.set_logger(
            Logger(str(directory), [make_output_format(name, str(directory), log_suffix) for name in formats])
        )
        stack.callback(model.logger.close)
        try:
            model.learn(
                max(spec.steps - model.num_timesteps, 0),
                callbacks,
                log_interval=None,
                # With None, a loaded model continues, and a finished one restarts its schedules.
                reset_num_timesteps=None if spec.source else False,
            )
        except NonFiniteError as error:
            raise NonFiniteError(f"{error}. The last good weights are in {model_path}") from None
        except WorkerError:
            if not stop_signals:  # Otherwise the stop signal has reached the workers too.
                raise
        finally:
            save_model(model, model_path)
    if stop_signals:
        return None
    return evaluator.last_score if evaluator else compute_final_score(model, spec, stop_signals)


@contextlib.contextmanager
def _record_errors(path: Path) -> Iterator[None]:
    """Write any exception to `path`, for `rl-plugins report`, and re-raise it."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(OSError):
            path.write_text(f"{type(error).__name__}: {error}\n", encoding="utf-8")
        raise


class CheckpointAndLogCallback(BaseCallback):
    """A callback that logs every `log_interval` steps, saves checkpoints, and stops after a stop signal."""

    model: Agent
    passive = True

    def __init__(
        self,
        on_log: Callable[[], None],
        model_path: Path,
        log_interval: int,
        diagnostics_history: list[dict],
        stop_signals: list[int],
    ) -> None:
        super().__init__()
        self._on_log, self._model_path, self._log_interval = on_log, model_path, log_interval
        self._diagnostics_history, self._stop_signals = diagnostics_history, stop_signals

    @override
    def _on_training_start(self) -> None:
        self._last_log_step, self._last_save_time = self.num_timesteps, time.monotonic()

    @property
    def due_at(self) -> int:
        return (self._last_log_step // self._log_interval + 1) * self._log_interval

    @override
    def _on_step(self) -> bool:
        if self.num_timesteps >= self.due_at:
            self._log_and_checkpoint()
        return not self._stop_signals

    @override
    def _on_training_end(self) -> None:
        if self.num_timesteps > self._last_log_step:
            self._log_and_checkpoint()

    def _log_and_checkpoint(self) -> None:
        history = self._diagnostics_history
        if not history or history[-1]["timesteps"] < self.num_timesteps:  # Diagnostics write their own rows.
            self.model.dump_logs()
        self._on_log()
        self._last_log_step = self.num_timesteps
        if time.monotonic() - self._last_save_time > CHECKPOINT_INTERVAL_SECONDS:
            save_model(self.model, self._model_path)
            self._last_save_time = time.monotonic()
