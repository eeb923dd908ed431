"""Callbacks that log a critic's predictions and their errors. docs/diagnostics.md defines each key."""

from abc import abstractmethod
from typing import Any, ClassVar, NoReturn, override

from stable_baselines3.common.callbacks import BaseCallback

from rl_plugins.diagnostics.policy_metrics import compute_episode_means, compute_policy_metrics
from rl_plugins.diagnostics.recorder import Recorder
from rl_plugins.diagnostics.statistics import (
    MetricRecord,
    summarize_advantages,
    summarize_calibration,
    summarize_td_errors,
)
from rl_plugins.diagnostics.units import get_reward_scale
from rl_plugins.utils.history import Downsampler
from rl_plugins_envs import checks

MAX_BATCH_SIZE = 2**20


class DiagnosticCallback(BaseCallback):
    """The base class of callbacks that log a record every `log_freq` timesteps and keep it in `history`.

    The default is 1,000 for SB3's algorithms and 2,500 for ours, or 250 for each env if that is more.
    """

    histogram_key: ClassVar[str]
    needs_steps: ClassVar[bool] = False

    def __init__(self, log_freq: int | None = None) -> None:
        super().__init__()
        self.log_freq = None if log_freq is None else checks.validate_int("log_freq", log_freq, 1)
        self.history: list[dict[str, float]] = []
        self.next_record_timestep = 0
        self.has_recorded = False
        self._start_index = 0  # the length of the step history at the previous record
        self._downsampler = Downsampler()
        self._recorder: Recorder | None = None

    def take_record(self, recorder: Recorder) -> MetricRecord | None:
        """Compute a record and append it to `history`. Return None if there is no data for one yet."""
        record = self._compute_metrics(recorder, self._start_index)
        self._schedule_next_record(recorder)
        if record is not None:
            self._start_index, self.has_recorded = recorder.history.length, True
            if (reward_scale := get_reward_scale(self.model)) is not None:
                record.metrics["normalization/reward_scale"] = reward_scale
            metrics = {key: float(value) for key, value in record.metrics.items()}
            self._downsampler.add(
                self.history, {"timesteps": self.model.num_timesteps, **metrics, **self._get_history_extras()}
            )
        return record

    @override
    def update_locals(self, locals_: dict[str, Any]) -> None:
        # The callbacks share one dict, so one update is enough. A user's subclass may read it earlier.
        if self._recorder is None or self._recorder.dispatcher is self or type(self) not in DIAGNOSTICS:
            self.locals.update(locals_)

    @abstractmethod
    def _compute_metrics(self, recorder: Recorder, start_index: int) -> MetricRecord | None:
        """Return the metrics for the steps from `start_index` on, or None if there is no data."""

    def _get_history_extras(self) -> dict[str, float]:
        """Return keys that the model logs itself, and that a report on `history` alone also needs."""
        return {}

    @override
    def _on_training_start(self) -> None:
        if self.parent is not None:
            self._reject_parent()
        previous = self._recorder
        if Recorder.KEY not in self.locals:
            self.locals[Recorder.KEY] = Recorder(self.model, self.locals, previous)
        self._recorder = recorder = self.locals[Recorder.KEY]
        if previous is None or previous.history is not recorder.history:
            self._start_index, self.has_recorded = recorder.history.length, False
        self._schedule_next_record(recorder)
        recorder.add_callback(self)

    @override
    def _on_rollout_start(self) -> None:
        if self._recorder is not None and self._recorder.dispatcher is self:
            self._recorder.dump_logs()

    @override
    def _on_step(self) -> bool:
        if self._recorder is None:
            self._reject_parent()
        if self._recorder.dispatcher is self:
            self._recorder.on_step()
        return True

    @override
    def _on_rollout_end(self) -> None:
        if self._recorder is not None and self._recorder.dispatcher is self:
            self._recorder.on_rollout_end()

    @override
    def _on_training_end(self) -> None:
        if self._recorder is not None:  # RL Zoo calls this even if `learn` failed before it began.
            self._recorder.on_training_end()

    def _schedule_next_record(self, recorder: Recorder) -> None:
        interval = self.log_freq or recorder.default_log_freq
        self.next_record_timestep = (self.model.num_timesteps // interval + 1) * interval

    def _reject_parent(self) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} must be called at every step, but its parent "
            f"{type(self.parent).__name__} skips steps: pass it to learn directly, and set log_freq"
        )


class ReplaySamplingCallback(DiagnosticCallback):
    """A diagnostic that, off-policy, computes each record from `batch_size` transitions of the replay."""

    def __init__(self, log_freq: int | None = None, batch_size: int = 256) -> None:
        super().__init__(log_freq)
        self.batch_size = checks.validate_int("batch_size", batch_size, 1, MAX_BATCH_SIZE)


class TDErrorCallback(ReplaySamplingCallback):
    """A callback that logs δ = target − prediction under td/, with the algorithm's own target."""

    histogram_key = "td/errors"

    @override
    def _compute_metrics(self, recorder: Recorder, start_index: int) -> MetricRecord | None:
        estimates = recorder.compute_estimates(start_index, self.batch_size)
        return estimates and summarize_td_errors(estimates)


class AdvantageCallback(ReplaySamplingCallback):
    """A callback that logs the baseline V(s) and the advantage, return − V(s), under advantage/.

    It also logs the policy's entropy under policy/, and the shares of its actions under actions/.
    """

    histogram_key = "advantage/advantages"

    @override
    def _compute_metrics(self, recorder: Recorder, start_index: int) -> MetricRecord | None:
        if (estimates := recorder.compute_estimates(start_index, self.batch_size)) is None:
            return None
        record = summarize_advantages(estimates)
        record.metrics.update(compute_policy_metrics(self.model, estimates))
        return record

    @override
    def _get_history_extras(self) -> dict[str, float]:
        return compute_episode_means(self.model)


class CalibrationCallback(DiagnosticCallback):
    """A callback that logs predictions against the discounted returns that followed, under calibration/."""

    histogram_key = "calibration/errors"
    needs_steps = True

    @override
    def _compute_metrics(self, recorder: Recorder, start_index: int) -> MetricRecord | None:
        segment = recorder.get_segment(start_index)
        return segment and summarize_calibration(segment, recorder.gamma)


DIAGNOSTICS = (TDErrorCallback, AdvantageCallback, CalibrationCallback)
