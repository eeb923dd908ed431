"""The base class of the training loops. A loop holds all that exists only while a model trains."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq

from rl_plugins.errors import NonFiniteError
from rl_plugins.experience.env_wrappers import ExternalUseDetector
from rl_plugins.training.agent import Agent
from rl_plugins.training.callback_runner import CallbackRunner
from rl_plugins.training.chunks import ChunkRunner
from rl_plugins.training.interfaces import LoopInputs
from rl_plugins.training.step_locals import LocalSources
from rl_plugins.training.updates import Metrics
from rl_plugins.utils.overrides import is_original_hook

STEP_RESULT_NAMES = ("new_obs", "rewards", "dones", "infos")


class Loop[Model: Agent](ABC):
    """One call of `learn` or `collect_rollouts`. It implements TrainingLoop and LoopHooks.

    Unless it `is_dirty`, only schedules can change the model, and no check for the user's changes is made.
    """

    def __init__(self, model: Model, inputs: LoopInputs) -> None:
        self.model, self.inputs, self.collector = model, inputs, inputs.collector
        has_user_hooks = not all(is_original_hook(getattr(model, name)) for name in model.hooks)
        self.runner = CallbackRunner(model, self, inputs.arguments, model.on_policy, has_user_hooks)
        self.is_dirty = True
        self.metrics: Metrics | None = None
        self.chunks: ChunkRunner | None = None
        self._has_schedules = True

    @property
    def is_in_step_callback(self) -> bool:
        return self.runner.is_in_step_callback

    def learn(self) -> bool:
        with self.open_run():
            return self._run()

    def collect_rollouts(self, length: TrainFreq, learning_starts: int) -> RolloutReturn:
        model = self.model
        with model._use_training_context():
            model._reset_env_if_needed(restart=False)
            first_timestep, first_episode = model.num_timesteps, model._episode_num
            with self._attach_to_model(self.runner.resume):
                should_continue = self._collect_requested_rollout(length, learning_starts)
        step_count, episode_count = model.num_timesteps - first_timestep, model._episode_num - first_episode
        return RolloutReturn(step_count, episode_count, should_continue)

    @contextlib.contextmanager
    def open_run(self) -> Iterator[None]:
        """Do what `learn` does before and after its loop."""
        model, runner = self.model, self.runner
        with model._use_training_context():
            model._start_run(self.inputs.arguments)
            with self._attach_to_model(runner.start):
                self.apply_schedules()
                model._on_run_start()
                yield
                model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
                model._record_progress()
            runner.finish()

    @contextlib.contextmanager
    def _attach_to_model(self, start_callbacks: Callable[[], None]) -> Iterator[None]:
        model = self.model
        model._loop = self
        try:
            start_callbacks()
            if self.runner.callback:  # Its `on_training_start` may have changed the model.
                self.refresh()
            self._prepare()
            yield
        except BaseException:
            model._last_obs = None  # The env may be halfway through a step, so it has to be reset.
            self.runner.close()
            raise
        finally:
            model._loop = None
            self.collector.external_use.record_state()
            del self.runner  # Their reference cycle would keep a deleted model's replay buffer in memory.

    def _prepare(self) -> None:
        """Decide which checks the steps to come can skip."""
        self.is_dirty = self.runner.has_user_hooks
        self._has_schedules = self.model._has_schedules()

    @abstractmethod
    def _run(self) -> bool:
        """Collect and update until the runner's `stop_timestep`. Return False if a callback stops that."""

    @abstractmethod
    def _collect_requested_rollout(self, length: TrainFreq, learning_starts: int) -> bool:
        """Collect one rollout for `collect_rollouts`. Return False if a callback stops that."""

    # Following the user's changes

    @abstractmethod
    def bind_kernels(self) -> None: ...

    def refresh(self) -> None:
        if not self.model._is_collecting_from_env():
            raise ValueError("the env, or its step, cannot be replaced during learn: do that before")
        self.model._get_route()
        self.bind_kernels()

    # Updates

    def apply_schedules(self) -> None:
        model = self.model
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        model._apply_schedules()

    def train(self, *sizes: int) -> None:
        """Do the work of `model.train(*sizes)`, without the checks that cannot be needed."""
        model = self.model
        if self.is_dirty:
            self.refresh()
            model._refuse_unused_overrides("the model", vars(model))
            if not is_original_hook(model.train):
                model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
                model.train(*sizes)
                return
        if self.is_dirty or self._has_schedules:
            self.apply_schedules()
        try:
            self.metrics = self._run_updates(*sizes) or self.metrics
        except NonFiniteError as error:
            raise NonFiniteError(f"{error} at step {model.num_timesteps}") from None

    @abstractmethod
    def _run_updates(self, *sizes: int) -> Metrics | None: ...

    # What the CallbackRunner calls

    def get_external_use_detector(self) -> ExternalUseDetector | None:
        return self.collector.external_use

    def make_step_locals(self) -> LocalSources:
        collector, start = self.collector, self.inputs.action_layout.start

        def get_step_result() -> dict[str, Any]:
            return dict(zip(STEP_RESULT_NAMES, collector.get_step_result()))  # noqa: B905

        sources: LocalSources = dict.fromkeys(STEP_RESULT_NAMES, get_step_result)
        return {"actions": lambda: {"actions": collector.actions + start}} | sources

    def count_episodes(self, final_infos: list[dict[str, Any]]) -> int:
        model = self.model
        for info in final_infos:
            if "episode" in info:
                model.ep_info_buffer.append(info["episode"])
            if (success := info.get("is_success")) is not None:
                model.ep_success_buffer.append(
                    success if np.isscalar(success) else np.asarray(success).item()
                )
        model._episode_num += len(final_infos)
        return model._episode_num

    def check_env(self, was_used: bool) -> bool:
        return self.model._reset_env_during_run(was_used)

    def replace_rewards(self, rewards: np.ndarray) -> None:
        if not np.isfinite(rewards).all():
            raise NonFiniteError(
                f"non-finite reward from a callback at step {self.model.num_timesteps}: {rewards}"
            )
        self._store_rewards(rewards)

    @abstractmethod
    def _store_rewards(self, rewards: np.ndarray) -> None:
        """Overwrite the rewards of the step that was stored last."""
