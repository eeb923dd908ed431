"""Passing a training loop's events to the callbacks, the diagnostics and the log."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecTransposeImage

from rl_plugins.diagnostics.recorder import Recorder
from rl_plugins.experience.buffers.rollout_buffer import RolloutBuffer
from rl_plugins.experience.env_wrappers import ExternalUseDetector, iter_env_layers
from rl_plugins.training import callbacks
from rl_plugins.training.agent import Agent
from rl_plugins.training.interfaces import UNLIMITED, LearnArguments
from rl_plugins.training.logs import has_log_readers
from rl_plugins.training.step_locals import LocalSources, StepLocals
from rl_plugins.utils import interrupts

for _hook in ("on_training_start", "on_rollout_start", "on_step", "on_rollout_end", "on_training_end"):
    interrupts.interruptible(getattr(BaseCallback, _hook))


class LoopListener(Protocol):
    """The receiver of a loop's events."""

    stop_timestep: int
    needs_every_step: bool  # If False, it needs only the steps on which episodes end.

    def on_rollout_start(self) -> None: ...

    def on_step(self, final_infos: list[dict[str, Any]]) -> bool:
        """Take the infos of the episodes that have ended. Return False to stop training."""

    def on_rollout_end(self, rollout: RolloutBuffer | bytes | None = None) -> None:
        """Take an on-policy agent's buffer, or the bytes of its steps."""


class LoopHooks(Protocol):
    """What a CallbackRunner calls on its loop."""

    def get_external_use_detector(self) -> ExternalUseDetector | None:
        """Return None if it does not matter whether a callback steps the model's env."""

    def make_step_locals(self) -> LocalSources:
        """Return the functions that compute a step's entries of the callbacks' `locals`."""

    def count_episodes(self, final_infos: list[dict[str, Any]]) -> int:
        """Add finished episodes to the model's statistics. Return the episode count of the run."""

    def check_env(self, was_used: bool) -> bool:
        """Reset the env if a callback has used it, or has asked for that. Return whether it was reset."""

    def replace_rewards(self, rewards: np.ndarray) -> None:
        """Store the latest step's rewards as a callback has changed them."""

    def refresh(self) -> None: ...


class CallbackRunner:
    """The LoopListener of one call of `learn`. Callbacks find its `arguments` among their locals.

    It `has_user_hooks` if the user's code may change the model or the env between two steps.
    """

    def __init__(
        self, model: Agent, loop: LoopHooks, arguments: LearnArguments, on_policy: bool, has_user_hooks: bool
    ) -> None:
        self._model, self._loop, self._on_policy = model, loop, on_policy
        self.stop_timestep = arguments.total_timesteps or 0
        self._log_interval, self._rollout_count = arguments.log_interval, 0
        self._episode_interval = None if on_policy else self._log_interval
        self._bar = callbacks.ProgressBar() if arguments.progress_bar else None
        self._root = callbacks.combine_callbacks(arguments.callback, self._bar)
        self.callback = callbacks.remove_diagnostics(self._root, model)
        self.has_user_hooks = has_user_hooks or not callbacks.is_passive(self.callback)
        self.needs_every_step = self.callback is not None
        self.is_in_step_callback = False
        self.recorder: Recorder | None = None

        self._arguments, self._step_locals = arguments, loop.make_step_locals()
        self._locals = StepLocals({"self": model, "env": model.env, "callback": self._root})
        self._training_locals: dict[str, Any] = self._locals  # those of `on_training_start`
        self._external_use = loop.get_external_use_detector()
        self._training_env_evaluations = self._prepare_evaluations(arguments.use_masking)
        self._checks_env = self.has_user_hooks or bool(self._training_env_evaluations)
        self._on_step: Callable[[], bool] = bool
        self._on_rollout_start: Callable[[], None] | None = None
        self._on_rollout_end: Callable[[], None] | None = None

    def _prepare_evaluations(self, use_masking: bool) -> list[EvalCallback]:
        """Validate the evaluation callbacks. Return those that evaluate on the training env."""
        env, on_training_env = self._model.env, []
        for evaluation in callbacks.find_evaluations(self.callback):
            if use_masking and not isinstance(evaluation, MaskableEvalCallback):
                raise ValueError(
                    f"{type(evaluation).__name__} passes no action masks, so it would score illegal actions: "
                    "use sb3-contrib's MaskableEvalCallback"
                )
            # SB3 adds this wrapper to its training env, and so requires it here to sync VecNormalize.
            # We add none, and `predict` takes either order of channels.
            if type(evaluation.eval_env) is VecTransposeImage and type(env) is not VecTransposeImage:
                evaluation.eval_env = evaluation.eval_env.venv
            if set(map(id, iter_env_layers(env))) & set(map(id, iter_env_layers(evaluation.eval_env))):
                on_training_env.append(evaluation)
        return on_training_env

    def start(self) -> None:
        """Call `on_training_start`."""
        if self._root:
            arguments = self._arguments._replace(
                reset_num_timesteps=bool(self._arguments.reset_num_timesteps)
            )
            self._locals.update(arguments._asdict(), callback=self._root)
            self._root.init_callback(self._model)
            self._call_hook(functools.partial(self._root.on_training_start, self._locals, globals()))
        self._find_hooks()

    def resume(self) -> None:
        """Take over callbacks that a script has started itself."""
        if self._root:
            self._training_locals = self._root.locals
        self._find_hooks()

    def _find_hooks(self) -> None:
        if self.callback:
            self._on_step = self._call_on_step if self.has_user_hooks else self.callback.on_step
        self._on_rollout_start = callbacks.get_hook(self.callback, "on_rollout_start")
        self._on_rollout_end = callbacks.get_hook(self.callback, "on_rollout_end")
        if recorder := self._training_locals.get(Recorder.KEY):
            self.recorder, recorder.dispatcher = recorder, self
            self.needs_every_step |= not self._on_policy

    def on_rollout_start(self) -> None:
        if self._on_rollout_start:
            self._call_hook(self._on_rollout_start)
            if self.has_user_hooks:
                self._loop.refresh()

    def on_step(self, final_infos: list[dict[str, Any]]) -> bool:
        should_continue = True
        episode_count = self._loop.count_episodes(final_infos) if final_infos else 0
        if self.recorder and not self._on_policy:
            self.recorder.on_step()
        if self.callback:
            self._model._record_progress()
            should_continue = self._call_hook(self._on_step) if self._checks_env else self._on_step()
        if (
            final_infos
            and self._episode_interval
            and episode_count % self._episode_interval < len(final_infos)
        ):
            self._model.dump_logs()
        return should_continue

    def on_rollout_end(self, rollout: RolloutBuffer | bytes | None = None) -> None:
        if self._on_rollout_end:
            if self._on_policy and self.callback:
                self._locals.clear_computed()  # `values` are now those after the last step.
                if self._training_locals is not self._locals:
                    self.callback.update_locals(self._locals)
            self._call_hook(self._on_rollout_end)
        if self._on_policy:
            self._rollout_count += 1
            if self.recorder:
                self._training_locals["rollout_steps"] = bytes(rollout or b"")
                self.recorder.on_rollout_end()
            if self._log_interval and self._rollout_count % self._log_interval == 0:
                self._model.dump_logs(self._rollout_count)
            if self.recorder:
                self.recorder.dump_logs()

    def finish(self) -> None:
        """Call `on_training_end`."""
        if self._root:
            self._root.on_training_end()

    def close(self) -> None:
        """Close the progress bar after an error, which restores the terminal."""
        if self._bar is not None and hasattr(self._bar, "pbar"):
            self._bar.pbar.close()

    # Planning chunks

    @property
    def can_skip_steps(self) -> bool:
        return not self._checks_env

    def count_steps_until_due(self) -> int:
        """Return the number of steps up to and including the first at which a callback may do anything."""
        model, step_count = self._model, UNLIMITED
        if self.callback:
            step_count = callbacks.count_steps_until_due(self.callback, model.num_timesteps, model.n_envs)
        if self.recorder and not self._on_policy:
            step_count = min(step_count, self.recorder.count_steps_until_due())
        return step_count

    def count_rollouts_until_due(self) -> int:
        """Return the number of rollouts up to and including the first whose start or end has a listener."""
        if self._on_rollout_start or self._on_rollout_end or (self.recorder and self._on_policy):
            return 1
        interval = self._log_interval if self._on_policy and has_log_readers(self._model.logger) else None
        return interval - self._rollout_count % interval if interval else UNLIMITED

    def count_episodes_until_due(self) -> int:
        """Return the number of episodes that end before the next log row."""
        interval = self._episode_interval if has_log_readers(self._model.logger) else None
        return interval - self._model._episode_num % interval if interval else UNLIMITED

    def skip_steps(self, step_count: int, rollout_count: int = 0) -> None:
        """Count steps and rollouts at which nothing was due."""
        self._rollout_count += rollout_count
        if self.callback:
            callbacks.skip_steps(self.callback, step_count)

    # Calling the user's code

    def _call_on_step(self) -> bool:
        """Call `on_step` with this step's locals, and apply or refuse its edits of them."""
        callback, step_locals = self.callback, self._locals
        assert callback is not None
        step_locals.sources = self._step_locals
        if step_locals.computed:
            step_locals.clear_computed()
        if self._training_env_evaluations:  # They would overwrite the arrays of an env that reuses them.
            step_locals.get("infos")
        callback.update_locals(step_locals)
        self.is_in_step_callback = True
        try:
            should_continue = callback.on_step()
        finally:
            self.is_in_step_callback = False
        for name in step_locals.list_edited() if step_locals.computed else ():
            if name != "rewards":
                raise ValueError(
                    f'a callback changed locals["{name}"], but the step is stored already: copy it first'
                )
            self._loop.replace_rewards(step_locals.computed[name])
        return should_continue

    def _call_hook[Result](self, hook: Callable[[], Result]) -> Result:
        """Call `hook`. If it steps the training env, truncate the episodes that were running there."""
        if not self._checks_env:
            return hook()
        if external_use := self._external_use:
            external_use.record_state()
        evaluation_counts = self._training_env_evaluations and self._count_evaluations()
        result = hook()
        was_used = external_use is not None and external_use.was_env_used()
        if evaluation_counts and external_use:
            was_used |= evaluation_counts != self._count_evaluations()
        was_reset = self._loop.check_env(was_used)
        # A rollout that has begun marks the truncation in its own buffer.
        if was_reset and self.recorder and not self._model._has_partial_rollout():
            self.recorder.truncate_episodes()
        return result

    def _count_evaluations(self) -> list[int]:
        return [callback.n_calls // callback.eval_freq for callback in self._training_env_evaluations]
