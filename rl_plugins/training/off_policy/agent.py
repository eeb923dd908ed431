"""The base class of the algorithms that learn from a replay buffer: the rest of SB3's interface to them."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, override

import numpy as np
from stable_baselines3.common import buffers as sb3_buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.diagnostics.own_dqn import OwnDQNCritic
from rl_plugins.experience.batch import Batch
from rl_plugins.experience.buffers.prioritized_replay import PrioritizedReplayBuffer
from rl_plugins.experience.buffers.replay_buffer import ReplayBuffer
from rl_plugins.experience.buffers.replay_view import ReplayView
from rl_plugins.experience.buffers.sb3_replay import SB3ReplayAdapter, get_buffer_settings
from rl_plugins.kernels.rng import sample_uniform
from rl_plugins.networks.protocols import Network, TrainableNetwork
from rl_plugins.networks.q_route import QRoute
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.storage import schedules
from rl_plugins.storage.archive import ArchiveReader, PathOrFile
from rl_plugins.storage.export.sb3_model import get_exportable_schedule
from rl_plugins.storage.model_file import get_counters, set_counters
from rl_plugins.training.agent import Agent
from rl_plugins.training.interfaces import LearnArguments
from rl_plugins.training.off_policy.epsilon_greedy import (
    bind_select_actions,
    has_custom_sample,
    make_predictor,
)
from rl_plugins.training.off_policy.replay_store import BUILTIN_REPLAY_MESSAGE, ReplayStore
from rl_plugins.training.off_policy.trainer import ReplayTrainer
from rl_plugins.training.settings import schedule_setting, setting, validate_kwargs
from rl_plugins.training.updates import Metrics
from rl_plugins.utils import interrupts, sb3_internals
from rl_plugins.utils.copying import copy_data
from rl_plugins.utils.overrides import is_original_hook, original_hook
from rl_plugins.utils.staleness import Cache
from rl_plugins_envs import checks

EXPLORATION_SETTINGS = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")
MISSING_MASKS_MESSAGE = (
    "a masked DQN has not learnt the values of illegal actions: pass action_masks= to predict, as "
    "sb3-contrib's evaluate_policy and MaskableEvalCallback do"
)
# The key in a model file's "progress" field, by the model's attribute.
PROGRESS_KEYS = {
    "_n_calls": "n_calls",
    "_rollout_length": "rollout_length",
    "_rollout_start": "rollout_start",
}


def validate_train_freq(name: str, value: Any) -> TrainFreq:
    length, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    if getattr(unit, "value", unit) not in ("step", "episode"):
        raise ValueError(f'the unit of {name} must be "step" or "episode", not {unit!r}')
    return TrainFreq(checks.validate_int(name, length, 1), TrainFrequencyUnit(unit))


class OffPolicyAgent(Agent[QRoute]):
    """A replay buffer, a target network and ε-greedy exploration. A subclass supplies the update."""

    hooks = (*Agent.hooks, "predict", "_on_step")
    also_loadable = ("exploration_schedule",)

    buffer_size = setting(checks.validate_int, 1, 2**31 - 1, fixed=True)
    learning_starts = setting(checks.validate_int)
    batch_size = setting(checks.validate_int, 1, 2**24)
    tau = setting(checks.validate_number, 0, 1)
    train_freq = setting(validate_train_freq)
    gradient_steps = setting(checks.validate_int, -1)
    replay_buffer_class = setting(fixed=True)
    replay_buffer_kwargs = setting(validate_kwargs, fixed=True)
    optimize_memory_usage = setting(checks.validate_bool, fixed=True)
    n_steps = setting(checks.validate_int, 1, 10_000)
    prioritized = setting(checks.validate_bool, fixed=True)
    priority_alpha = setting(checks.validate_number, 0, 1, fixed=True)
    priority_beta = setting(checks.validate_number, 0, 1, fixed=True)
    exploration_fraction = setting(checks.validate_number)
    exploration_initial_eps = setting(checks.validate_number, 0, 1)
    exploration_final_eps = setting(checks.validate_number, 0, 1)
    exploration_schedule = schedule_setting()

    @override
    def _setup_model(self) -> None:
        super()._setup_model()
        self._build_arguments["replay_buffer_kwargs"] = copy_data(self.replay_buffer_kwargs)
        self._replay = ReplayStore(self, self._make_replay_layout())
        self._other_size_cache = Cache()
        self._n_calls = self._rollout_length = self._rollout_start = 0
        self.exploration_rate, self.exploration_schedule = 0.0, self._make_linear_exploration()

    # What an algorithm defines, beside its update

    @staticmethod
    @abstractmethod
    def _create_networks(route: QRoute, batch_size: int) -> tuple[TrainableNetwork, Network]:
        """Return the first arguments of the update."""

    @staticmethod
    @abstractmethod
    def _create_outputs(route: QRoute, batch_size: int) -> tuple[np.ndarray, ...]:
        """Return the update's buffers for the networks' outputs."""

    @abstractmethod
    def _on_step(self) -> None:
        """Count a step in `_n_calls`, sync the target network if that is due, and set `exploration_rate`."""

    @abstractmethod
    def _get_sync_interval(self) -> int:
        """Return the number of vector steps between two syncs of the target network."""

    @abstractmethod
    def _compute_exploration_rate(self, timestep: int) -> float: ...

    # Collecting and training

    @original_hook
    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayView | sb3_buffers.ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Add `train_freq` steps or episodes to the replay buffer, for a script that has its own loop.

        `env` and `replay_buffer` must be the model's. As in SB3, `_setup_learn` has to be called first.
        """
        buffer = replay_buffer.replay if isinstance(replay_buffer, ReplayView) else replay_buffer
        if buffer is not self._replay.buffer and buffer is not self.replay_buffer:
            raise ValueError(f"replay_buffer must be model.replay_buffer, not {replay_buffer!r}")
        if action_noise is not None:
            raise ValueError(f"action_noise must be None for Discrete actions, not {action_noise!r}")
        if not self._first_total:
            raise ValueError(
                "the exploration schedule needs a run length: call _setup_learn(total_timesteps)"
            )
        self._validate_rollout_unit(train_freq := validate_train_freq("train_freq", train_freq))
        arguments = LearnArguments(None, callback, log_interval)
        learning_starts = checks.validate_int("learning_starts", learning_starts)
        return self._collect_rollouts(env, arguments, train_freq, learning_starts)

    @original_hook
    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Make `gradient_steps` updates from the replay buffer."""
        gradient_steps = checks.validate_int("gradient_steps", gradient_steps)
        batch_size = checks.validate_int("batch_size", batch_size, 1)
        self._validate_can_train()
        self._train_on_request(lambda: self._run_updates(self._get_trainer(batch_size), gradient_steps))

    @original_hook
    def update(self, online: TrainableNetwork, target: Network, batch: Batch) -> float:
        """Take one gradient step on `batch`, and return the loss. A subclass can override it."""
        outputs = self._cache(self._create_outputs, self._route, len(batch.obs))
        return self._call_update_function((online, target, outputs, batch))[0]

    def _run_updates(self, trainer: ReplayTrainer, gradient_steps: int) -> Metrics | None:
        """Make a round of updates, and return the means of their metrics."""
        replay, batch, updater = self._replay.buffer, trainer.batch, trainer.updater
        rows: list[list[float]] = []
        with trainer.route.use_second_thread(trainer.batch_size, gradient_steps):
            for _ in range(gradient_steps):
                replay.sample(self._random.replay, self.gamma, out=batch)
                if getattr(self.update, "__func__", None) is OffPolicyAgent.update:
                    trainer.update()
                    rows.append(updater.metric_values.tolist())
                else:
                    rows.append([self.update(*trainer.networks, batch)])
                if isinstance(replay, PrioritizedReplayBuffer):
                    replay.update_priorities(batch)
                self._n_updates += 1
                if interrupts.pending:
                    interrupts.deliver_signals()
        if len(rows) > 1:  # The sums are sequential, as in the compiled loop.
            rows = [(np.cumsum(rows, axis=0)[-1] / len(rows)).tolist()]
        return dict(zip(updater.log_keys, rows[0])) if rows else None  # noqa: B905

    def _get_trainer(self, batch_size: int | None = None) -> ReplayTrainer:
        """Return the trainer for the present route and settings, and connect the replay buffer."""
        replay, route = self._replay.get_loaded(), self._route
        self._cache(type(replay).attach_collector, replay, self._collector, self._vec_normalize_env)
        factories = self._create_networks, self._create_outputs
        # A call of `train` with another batch size must not evict the loop's trainer.
        is_default = batch_size in (None, self.batch_size)
        cache, size = (self._cache, self.batch_size) if is_default else (self._other_size_cache, batch_size)
        return cache(ReplayTrainer, route, self._get_updater(), *factories, size, self.n_steps)

    def _get_sample_kernels(self, replay: ReplayBuffer, batch: Batch) -> tuple[Callable[[], None], ...]:
        return replay.get_sample_kernels(self._random.replay, self.gamma, batch)

    def _bind_select_actions(self) -> Callable[[float], None] | None:
        """Return a function of ε that fills the collector's actions, or None if the user's code must."""
        if not is_original_hook(self.predict) or has_custom_sample(self.action_space, self.masked):
            return None
        collector = self._get_collector()
        arrays = self._random.explore, collector.obs, collector.actions
        return self._cache(bind_select_actions, self._route, *arrays)

    def _sync_target_network(self) -> None:
        """target ← τ·online + (1 − τ)·target"""
        is_unchanged = self._loop is not None and not self._loop.is_dirty
        (self._route if is_unchanged else self._get_route()).polyak_update(self.tau)

    @override
    def _has_schedules(self) -> bool:
        return self.prioritized or super()._has_schedules()

    @override
    def _apply_schedules(self) -> None:
        super()._apply_schedules()
        if isinstance(self._replay.buffer, PrioritizedReplayBuffer):
            self._replay.buffer.anneal_beta(self._current_progress_remaining)

    @override
    def _validate_can_train(self) -> None:
        super()._validate_can_train()
        schedules.require_schedule(self.exploration_schedule)
        if self._saved_normalization is not None:
            raise ValueError("the model learnt under VecNormalize, so it needs an env: call set_env")
        self._validate_rollout_unit(self.train_freq)

    def _validate_rollout_unit(self, train_freq: TrainFreq) -> None:
        if train_freq.unit is TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            raise ValueError(f"train_freq in episodes needs one env, not {self.n_envs}")

    @override
    def _truncate_episodes(self, keep_steps: bool) -> None:
        self._replay.get_loaded().truncate_episodes()

    @override
    def _reset_counters(self) -> None:
        super()._reset_counters()
        self._rollout_length = self._rollout_start = 0
        self.exploration_rate = self.exploration_schedule(1.0)

    @override
    def _record_progress(self) -> None:
        self._logger.record("rollout/exploration_rate", self.exploration_rate)
        if (loop := self._loop) and loop.metrics:  # `super()` would cost more than this, at every step.
            self._record_metrics(loop.metrics)
            loop.metrics = None

    # Acting

    @override
    @original_hook
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """Return the greedy action for one observation or a batch. Unless `deterministic`, it explores."""
        if self.masked == (action_masks is None):
            raise ValueError(
                MISSING_MASKS_MESSAGE if self.masked else "action_masks needs a DQN with masked=True"
            )
        rng, epsilon = self._random.predict, 0.0 if deterministic else self.exploration_rate
        route = self._get_route(for_training=False)
        predictor = self._cache(make_predictor, route, self._actions, rng, self.normalizer)
        if not (epsilon and has_custom_sample(self.action_space, self.masked)):
            return predictor(observation, epsilon, action_masks), state
        actions = predictor(observation, 0.0)
        for i in range(actions.size):
            if sample_uniform(rng) < epsilon:
                actions.flat[i] = self.action_space.sample()
        return actions, state

    def _make_linear_exploration(self, **changes: float) -> Schedule:
        start, end, fraction = (changes.get(name, getattr(self, name)) for name in EXPLORATION_SETTINGS)
        return LinearSchedule(start, end, fraction or 1e-300)

    @override
    def _get_policy_kwargs(self) -> dict[str, Any]:
        if not self._actions.is_discrete:
            raise ValueError(f"DQN needs Discrete actions, not {self.action_space}")
        return self.policy_kwargs

    @override
    def _create_route(self) -> QRoute:
        return QRoute(self.policy, self._layout, self._requested_route, self.precision)

    @override
    def _on_assignment(self, name: str, value: Any) -> None:
        super()._on_assignment(name, value)
        if name == "n_steps" and value > 1 and isinstance(self._replay.buffer, SB3ReplayAdapter):
            raise ValueError(BUILTIN_REPLAY_MESSAGE)
        if name in EXPLORATION_SETTINGS and value != getattr(self, name):
            self.exploration_schedule = self._make_linear_exploration(**{name: value})

    # The replay buffer

    @property
    def replay_buffer(self) -> Any:
        replay = self._replay.get_loaded()
        return replay.buffer if isinstance(replay, SB3ReplayAdapter) else ReplayView(replay, self)

    @replay_buffer.setter
    @interrupts.defer_signals()
    def replay_buffer(self, buffer: ReplayView | sb3_buffers.ReplayBuffer) -> None:
        self._replay.assign_buffer(self, buffer)
        if not isinstance(buffer, ReplayView):
            vars(self).update(settings := get_buffer_settings(buffer))
            self._build_arguments["replay_buffer_kwargs"] = copy_data(self.replay_buffer_kwargs)
            if self._constructor_call:
                self._constructor_call["names"] += list(settings)

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Write the replay buffer alone. A path without a suffix gets SB3's ".pkl", but it is no pickle."""
        self._replay.save(self, path)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        if not truncate_last_traj:
            raise ValueError("truncate_last_traj=False is not possible: the env will start a new episode")
        self._replay.load(self, path)

    def _make_replay_layout(self) -> ObservationLayout:
        space, n_masks = self._spaces.observation_space, self._layout.n_masks
        return ObservationLayout(space, exact=self._normalizes_observations, n_masks=n_masks)

    @override
    def _update_layout(self) -> None:
        super()._update_layout()
        if "_replay" in vars(self):
            self._replay.adapt_to_env(self, self._make_replay_layout())

    # Files

    @override
    def to_sb3(self) -> Any:
        """Return SB3's model with copies of the weights, optimiser and counters, and an empty replay."""
        if self.masked:
            raise ValueError("SB3's DQN has no action masks, so it would take illegal actions")
        sb3_model = self._convert_to_sb3(**self._replay.get_sb3_settings(self))
        sb3_model.exploration_rate = self.exploration_rate
        sb3_model.exploration_schedule = get_exportable_schedule(
            self.exploration_schedule, self.exploration_rate
        )
        sb3_internals.refresh_aliases(sb3_model)
        return sb3_model

    @override
    def _get_settings(self) -> dict[str, Any]:
        train_freq = self.train_freq.frequency, self.train_freq.unit.value
        return super()._get_settings() | {"train_freq": train_freq}

    @override
    def _get_file_fields(self, excluded: set[str]) -> dict[str, Any]:
        rate = checks.validate_number("exploration_rate", float(self.exploration_rate), -math.inf)
        schedule = schedules.encode_schedule(self, "exploration_schedule")
        progress = get_counters(self, PROGRESS_KEYS) | {
            "exploration_rate": rate,
            "exploration_schedule": schedule,
        }
        replay = {} if "replay_buffer" in excluded else {"replay": self._replay.get_loaded().state_dict()}
        return {"progress": progress, **replay}

    @override
    def _restore_file_fields(self, file: ArchiveReader, overrides: dict[str, Any]) -> None:
        schedule = overrides.get("exploration_schedule")
        with file.read_field("progress") as progress:
            set_counters(self, PROGRESS_KEYS, progress)
            rate, saved_schedule = progress["exploration_rate"], progress["exploration_schedule"]
            self.exploration_rate = checks.validate_number("exploration_rate", rate, -math.inf)
            is_replaced = schedule is not None or not overrides.keys().isdisjoint(EXPLORATION_SETTINGS)
            if saved_schedule is not None and not is_replaced:
                schedule = schedules.decode_schedule(saved_schedule, "exploration_schedule")
        if schedule is not None:
            self.exploration_schedule = schedule if callable(schedule) else FloatSchedule(schedule)
        if "replay" in file:
            self._replay.read_from_model_file(file)


def make_critic(model: OffPolicyAgent) -> OwnDQNCritic:
    """Return the diagnostics' adapter for a model whose target is DQN's."""
    return OwnDQNCritic(model, model._get_route, model._layout, model._collector)
