"""Inspecting the callbacks that are passed to `learn`, to find the calls that can be skipped."""

import math
import time
from collections.abc import Iterator
from typing import Any, override

from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common import callbacks as sb3_callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from rl_plugins.diagnostics.callbacks import DIAGNOSTICS
from rl_plugins.training.interfaces import UNLIMITED
from rl_plugins.utils.overrides import find_overrides

BAR_INTERVAL_SECONDS = 0.05
PASSIVE_CLASSES = (
    sb3_callbacks.CheckpointCallback,
    sb3_callbacks.LogEveryNTimesteps,
    sb3_callbacks.ProgressBarCallback,
    sb3_callbacks.StopTrainingOnNoModelImprovement,
    sb3_callbacks.StopTrainingOnRewardThreshold,
)


class ProgressBar(sb3_callbacks.ProgressBarCallback):
    passive = True

    @override
    def _on_training_start(self) -> None:
        super()._on_training_start()
        self._first_timestep = self._shown_timestep = self.due_at = self.num_timesteps
        self._start_time = time.perf_counter()

    @override
    def _on_step(self) -> bool:
        # SB3's bar adds n_envs at interval call, which next-step autoreset does not deliver.
        if self.num_timesteps >= self.due_at:
            self._update_bar()
        return True

    @override
    def _on_training_end(self) -> None:
        self._update_bar()
        super()._on_training_end()

    def _update_bar(self) -> None:
        self.pbar.update(self.num_timesteps - self._shown_timestep)
        self._shown_timestep = self.num_timesteps
        rate = (self._shown_timestep - self._first_timestep) / (time.perf_counter() - self._start_time)
        self.due_at = self._shown_timestep + int(rate * BAR_INTERVAL_SECONDS)


def combine_callbacks(argument: Any, bar: BaseCallback | None) -> BaseCallback | None:
    """Return one callback for the `callback` argument of `learn` and the progress bar."""
    callbacks = []
    for callback in [*(argument if isinstance(argument, list | tuple) else [argument]), bar]:
        if isinstance(callback, BaseCallback):
            callbacks.append(callback)
        elif callable(callback) and not isinstance(callback, type):
            callbacks.append(sb3_callbacks.ConvertCallback(callback))
        elif callback is not None:
            raise ValueError(f"a callback must be a BaseCallback object or a function, not {callback!r}")
    return CallbackList(callbacks) if len(callbacks) > 1 else callbacks[0] if callbacks else None


def is_passive(callback: Any) -> bool:
    """Return whether `callback` is known not to read its locals or change the model. A subclass might."""
    cls = type(callback)
    if callback is None or find_overrides(callback, cls):
        return callback is None
    if cls in (CallbackList, sb3_callbacks.EvalCallback, MaskableEvalCallback, sb3_callbacks.EveryNTimesteps):
        return all(map(is_passive, _list_children(callback)))
    return cls in PASSIVE_CLASSES or vars(cls).get("passive", False)


def remove_diagnostics(callback: BaseCallback | None, model: BaseAlgorithm) -> BaseCallback | None:
    """Return `callback` without our diagnostics, whose hooks cost more to call than their work does."""
    if callback is None or find_overrides(callback, type(callback)):
        return callback
    if type(callback) is not CallbackList:
        return None if type(callback) in DIAGNOSTICS else callback
    remaining = [other for child in callback.callbacks if (other := remove_diagnostics(child, model))]
    if remaining == callback.callbacks:
        return callback
    if len(remaining) < 2:
        return remaining[0] if remaining else None
    others = CallbackList(remaining)
    others.model, others.locals = model, callback.locals
    return others


def get_hook(callback: Any, name: str) -> Any:
    """Return the method `name` of `callback`, or None if it is known to do nothing."""
    if type(callback) is CallbackList and not find_overrides(callback, CallbackList):
        is_used = any(get_hook(child, name) for child in callback.callbacks)
    else:
        is_used = callback is not None and bool(find_overrides(callback, BaseCallback) & {name, f"_{name}"})
    return getattr(callback, name) if is_used else None


def find_evaluations(callback: Any) -> Iterator[sb3_callbacks.EvalCallback]:
    if isinstance(callback, sb3_callbacks.EvalCallback) and callback.eval_freq > 0:
        yield callback
    for child in _list_children(callback):
        yield from find_evaluations(child)


def _list_children(callback: Any) -> list[Any]:
    if isinstance(callback, sb3_callbacks.EventCallback):
        return [callback.callback, getattr(callback, "callback_on_new_best", None)]
    return callback.callbacks if isinstance(callback, CallbackList) else []


def count_steps_until_due(callback: Any, timestep: int, n_envs: int) -> int:
    """Return the number of steps up to and including the first at which a passive callback may act.

    Our own callbacks give that timestep as `due_at`.
    """
    cls = type(callback)
    if cls is CallbackList:
        return min(
            (count_steps_until_due(child, timestep, n_envs) for child in callback.callbacks),
            default=UNLIMITED,
        )
    if cls in (sb3_callbacks.CheckpointCallback, sb3_callbacks.EvalCallback, MaskableEvalCallback):
        interval = callback.save_freq if cls is sb3_callbacks.CheckpointCallback else callback.eval_freq
        return (
            int(interval - callback.n_calls % interval) if interval > 0 and interval == int(interval) else 1
        )
    if cls in (sb3_callbacks.EveryNTimesteps, sb3_callbacks.LogEveryNTimesteps):
        due_at = callback.last_time_trigger + callback.n_steps
    else:
        due_at = getattr(callback, "due_at", timestep)
    return max(math.ceil((due_at - timestep) / n_envs), 1)


def skip_steps(callback: Any, step_count: int) -> None:
    """Add steps at which `callback` would have done nothing to its `n_calls`."""
    callback.n_calls += step_count
    for child in callback.callbacks if type(callback) is CallbackList else ():
        skip_steps(child, step_count)
