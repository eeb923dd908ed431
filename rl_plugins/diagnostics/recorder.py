"""The state that the diagnostic callbacks of one `learn` call share."""

import functools
from typing import Any, ClassVar, Protocol, cast

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import TensorBoardOutputFormat

from rl_plugins.diagnostics.adapters import critic_for
from rl_plugins.diagnostics.critic import validate_adapter
from rl_plugins.diagnostics.own_dqn import make_source
from rl_plugins.diagnostics.statistics import Estimates, MetricRecord, Segment
from rl_plugins.diagnostics.step_history import StepHistory
from rl_plugins.utils import interrupts

MIN_STEPS_PER_ENV = 250  # between two records, by default


class DiscountedModel(Protocol):
    """A model with a discount factor. Every algorithm with a critic is one, but BaseAlgorithm is not."""

    gamma: float


class RecordProducer(Protocol):
    """A diagnostic callback, as the Recorder uses it."""

    histogram_key: ClassVar[str]
    needs_steps: ClassVar[bool]
    next_record_timestep: int
    has_recorded: bool

    def take_record(self, recorder: Recorder) -> MetricRecord | None: ...


class Recorder:
    """The coordinator of the callbacks, which lets them share steps, critic evaluations and log rows.

    It continues the step history of `previous`, the Recorder of an earlier `learn` call, if the model has
    the same timestep and number of envs as when that call ended.
    """

    # The Recorder's key in the locals of `learn`, which all callbacks share and which are never saved.
    KEY = "rl_plugins_recorder"

    def __init__(self, model: BaseAlgorithm, learn_locals: dict[str, Any], previous: Recorder | None) -> None:
        self.model = model
        is_resumed = previous and previous.model is model and previous._final_position == self._get_position()
        self.history: StepHistory = previous.history if previous and is_resumed else StepHistory()
        self.history.truncate_episodes()
        validate_adapter(critic := critic_for(model))
        self._source = make_source(critic, self.history, learn_locals)
        self._on_policy = self._source.on_policy
        self.default_log_freq = max(self._source.default_log_freq, MIN_STEPS_PER_ENV * model.n_envs)
        self._callbacks: list[RecordProducer] = []
        self._final_position: tuple[int, int] | None = None
        self._pending_key: str | None = None  # one of our keys, while the logger may not have dumped them
        # The one object that forwards the training loop's hooks, so that each hook is called once.
        self.dispatcher: object = None

    @property
    def gamma(self) -> float:
        return cast(DiscountedModel, self.model).gamma

    def add_callback(self, callback: RecordProducer) -> None:
        """Register `callback`. The first one becomes the dispatcher."""
        if callback in self._callbacks:
            raise ValueError(f"callback contains the same {type(callback).__name__} twice; expected it once")
        self._callbacks.append(callback)
        self.dispatcher = self.dispatcher or callback
        self._schedule_next_record()
        # Off-policy, only calibration uses the steps. The other callbacks sample the replay buffer.
        self._needs_steps = self._on_policy or any(other.needs_steps for other in self._callbacks)

    def on_step(self) -> None:
        if self._needs_steps:
            self._source.record_step()
        if self.model.num_timesteps >= self._next_record_timestep and not self._on_policy:
            self._take_due_records()
            self.dump_logs()

    def count_steps_until_due(self) -> int:
        """Return the off-policy steps up to and including the first for which `on_step` must be called."""
        step_count = max(-((self.model.num_timesteps - self._next_record_timestep) // self.model.n_envs), 1)
        return min(step_count, self._source.count_deferrable_steps() + 1) if self._needs_steps else step_count

    def record_steps(self, rows: np.ndarray, valid: np.ndarray, epsilons: np.ndarray) -> None:
        """Record the steps that a compiled loop took without calling `on_step`."""
        if self._needs_steps:
            self._source.record_steps(rows, valid, epsilons)

    def on_rollout_end(self) -> None:
        if self._on_policy:
            self._source.record_rollout()
            if self.model.num_timesteps >= self._next_record_timestep:
                # Do not dump yet: the algorithm may be about to dump a row, which will include our keys.
                self._take_due_records()

    def on_training_end(self) -> None:
        self._take_due_records(is_final=True)
        self.dump_logs()
        self._final_position = self._get_position()

    def truncate_episodes(self) -> None:
        """Mark the running episodes as truncated, because the env is reset before they end."""
        with self._source.isolate_model(), np.errstate(all="ignore"):
            self._source.flush()
        self.history.truncate_episodes()

    def dump_logs(self) -> None:
        """Dump the model's logger, unless it has already dumped the latest records."""
        if self._pending_key and self._pending_key in self.model.logger.name_to_value:
            self.model.dump_logs()
        self._pending_key = None

    def compute_estimates(self, start_index: int, batch_size: int) -> Estimates | None:
        """Return estimates for the steps from `start_index` on or, off-policy, for a sampled batch."""
        row_count = self.history.length - start_index if self._on_policy else 0
        return self._compute_cached_estimates(row_count, batch_size)

    def get_segment(self, start_index: int) -> Segment | None:
        """Return a segment that covers the steps from `start_index` on, or None if there are none."""
        row_count = self.history.length - start_index
        return self.history.get_segment(row_count, self.gamma) if row_count else None

    def _get_position(self) -> tuple[int, int]:
        return self.model.num_timesteps, self.model.n_envs

    def _schedule_next_record(self) -> None:
        self._next_record_timestep = min(callback.next_record_timestep for callback in self._callbacks)

    @interrupts.defer_signals()
    def _take_due_records(self, is_final: bool = False) -> None:
        """Log a record for each callback that is due and, if `is_final`, for each that has none yet."""
        timestep, source = self.model.num_timesteps, self._source
        self._compute_cached_estimates = functools.cache(source.compute_estimates)
        # A diverged critic returns infinities, which should be logged without a warning.
        with source.isolate_model(), np.errstate(all="ignore"):
            source.flush()
            for callback in self._callbacks:
                is_due = timestep >= callback.next_record_timestep or (is_final and not callback.has_recorded)
                if is_due and (record := callback.take_record(self)):
                    self._log_record(record, callback.histogram_key)
        self._schedule_next_record()

    def _log_record(self, record: MetricRecord, histogram_key: str) -> None:
        logger = self.model.logger
        for key, value in record.metrics.items():
            logger.record(key, float(value))
        self._pending_key = key
        if any(isinstance(output, TensorBoardOutputFormat) for output in logger.output_formats):
            samples = record.samples[np.isfinite(record.samples)]
            # TensorBoard's outermost bins end at 1e20, and it rejects a histogram whose bins are all empty.
            if len(samples):
                other_formats = ("stdout", "log", "json", "csv")
                logger.record(histogram_key, samples.clip(-1e19, 1e19), exclude=other_formats)
