"""The base class of the algorithms that learn from rollouts: the rest of SB3's interface to them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, override

import numpy as np
import stable_baselines3
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from stable_baselines3.common import buffers as sb3_buffers
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.diagnostics.critic import critic_for
from rl_plugins.diagnostics.own_rollouts import OwnRolloutCritic
from rl_plugins.experience.buffers.rollout_buffer import MAX_ROLLOUT_STEPS, RolloutBuffer
from rl_plugins.experience.normalizer import Normalizer
from rl_plugins.kernels.distributions import GAUSSIAN
from rl_plugins.networks.actor_critic import ActorCriticRoute, uses_sde
from rl_plugins.networks.custom_policies import predict_with_policy
from rl_plugins.networks.protocols import ActorCritic
from rl_plugins.networks.route_selection import select_actor_critic_route
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.training.agent import Agent
from rl_plugins.training.interfaces import LearnArguments
from rl_plugins.training.on_policy.batch import RolloutBatch
from rl_plugins.training.on_policy.rollout_collector import RolloutCollector
from rl_plugins.training.on_policy.trainer import RolloutTrainer, UpdateOverride
from rl_plugins.training.predictor import Predictor
from rl_plugins.training.settings import setting
from rl_plugins.training.updates import Metrics
from rl_plugins.utils.overrides import is_unmodified, original_hook
from rl_plugins.utils.randomness import RandomStreams
from rl_plugins_envs import checks

SB3_BUFFER_CLASSES = (
    sb3_buffers.RolloutBuffer,
    sb3_buffers.DictRolloutBuffer,
    MaskableRolloutBuffer,
    MaskableDictRolloutBuffer,
)


def validate_default_buffer(name: str, value: Any) -> None:
    if value not in (None, {}, *SB3_BUFFER_CLASSES):
        raise ValueError(f"this algorithm keeps its own rollouts: leave out {name}, which is {value!r}")


class OnPolicyAgent(Agent[ActorCriticRoute]):
    """An actor-critic policy and its rollout buffer. A subclass supplies the update."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict(stable_baselines3.A2C.policy_aliases)
    on_policy = True
    reuses_activations: ClassVar[bool] = True  # those of acting, in an update with the same weights
    _buffer: RolloutBuffer | None = None

    n_steps = setting(checks.validate_int, 1, MAX_ROLLOUT_STEPS)  # 0 for batches of whole episodes
    gae_lambda = setting(checks.validate_number, 0, 1)
    ent_coef = setting(checks.validate_number, -1e30, 1e30)
    vf_coef = setting(checks.validate_number, 0, 1e30)
    rollout_buffer_class = setting(validate_default_buffer, fixed=True)
    rollout_buffer_kwargs = setting(validate_default_buffer, fixed=True)

    @override
    def _setup_model(self) -> None:
        if self.use_sde and not isinstance(self.action_space, spaces.Box):
            raise ValueError(f"use_sde needs Box actions, not {self.action_space}")
        super()._setup_model()
        self._on_new_weights()

    # What an algorithm may replace, beside its update

    def _compute_returns(self, buffer: RolloutBuffer) -> None:
        """Fill in the returns and advantages of a finished rollout."""
        buffer.compute_returns_and_advantage()

    def _train_on_rollout(self, trainer: RolloutTrainer) -> Metrics | None:
        """Make the updates for a finished rollout, and return what to log. By default there is one."""
        metrics = trainer.update_on_rollout(self._get_update_override(), self.logged)
        self._n_updates += metrics is not None
        return metrics

    def _get_episodes_per_batch(self) -> int:
        """Return the size of a batch of whole episodes, for an algorithm whose loop is EpisodeLoop."""
        raise NotImplementedError

    # Collecting and training

    @original_hook
    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool | None = None,
    ) -> bool:
        """Collect one rollout, for a script that has its own loop. Return False if a callback stops it.

        `env` and `rollout_buffer` must be the model's. `use_masking` is MaskablePPO's, and defaults to True.
        """
        if rollout_buffer is not self.rollout_buffer:
            raise ValueError(f"rollout_buffer must be model.rollout_buffer, not {rollout_buffer!r}")
        step_count = checks.validate_int("n_rollout_steps", n_rollout_steps, 1, MAX_ROLLOUT_STEPS)
        use_masking = self.masked if use_masking is None else use_masking
        arguments = LearnArguments(None, callback, None, use_masking=use_masking)
        length = TrainFreq(step_count, TrainFrequencyUnit.STEP)
        return self._collect_rollouts(env, arguments, length, 0).continue_training

    @original_hook
    def train(self) -> None:
        """Train on the latest rollout."""
        buffer = self.rollout_buffer
        if not (buffer.full and buffer.pos):
            raise ValueError("there is no finished rollout to train on")
        self._train_on_request(
            lambda: self._train_on_rollout(self._get_trainer()) if buffer.n_valid else None
        )

    @original_hook
    def update(self, actor_critic: ActorCritic, batch: RolloutBatch) -> Sequence[float] | None:
        """Take one gradient step on `batch`, and return a number for each key in `logged`.

        A subclass can override it, and may return None if it takes no step.
        """
        return tuple(self._call_update_function((actor_critic, batch)))

    def _get_update_override(self) -> UpdateOverride | None:
        return None if getattr(self.update, "__func__", None) is OnPolicyAgent.update else self.update

    def _updates_once_per_rollout(self) -> bool:
        """Return whether training is nothing but λ-returns and one call of the update function."""
        cls = type(self)
        return (
            cls._train_on_rollout is OnPolicyAgent._train_on_rollout
            and cls._compute_returns is OnPolicyAgent._compute_returns
            and not self._get_update_override()
        )

    def _get_rollout_collector(self) -> RolloutCollector:
        options = self._random.explore, self.sde_sample_freq, self.n_steps if self.reuses_activations else 0
        return self._cache(
            RolloutCollector, self._route, self._get_collector(), self.rollout_buffer, *options
        )

    def _get_trainer(self) -> RolloutTrainer:
        """Return the trainer for the present route and settings. It will not reuse earlier activations."""
        buffer = self.rollout_buffer
        buffer.activations_valid, buffer.device = False, self.device
        parts = self._route, self._get_updater(), buffer, self._get_rollout_collector(), self._random.replay
        return self._cache(RolloutTrainer, *parts)

    @override
    def _truncate_episodes(self, keep_steps: bool) -> None:
        if keep_steps:
            self._get_route()
            self._get_trainer().rollout_collector.truncate_episodes()
        else:
            self.rollout_buffer.restart_episodes()

    @override
    def _has_partial_rollout(self) -> bool:
        return self.rollout_buffer.pos > 0

    @override
    def _record_metrics(self, metrics: Metrics) -> None:
        super()._record_metrics(metrics)
        if self._route.distribution.family == GAUSSIAN and hasattr(self.policy, "log_std"):
            self._logger.record("train/std", self.policy.log_std.detach().exp().mean().item())

    # The rollout buffer

    @property
    def rollout_buffer(self) -> RolloutBuffer:
        buffer = self._buffer
        if buffer is None or (buffer.n_envs, buffer.layout) != (self.n_envs, self._layout):
            buffer = RolloutBuffer(self._layout, self._actions.width, self.n_steps or 1, self.n_envs)
            self._buffer = buffer
            buffer.gamma, buffer.gae_lambda = self.gamma, self.gae_lambda
        return buffer

    @rollout_buffer.setter
    def rollout_buffer(self, buffer: RolloutBuffer | sb3_buffers.RolloutBuffer) -> None:
        """Take the length, γ and λ of an empty buffer of SB3's. The steps still go into the model's own."""
        if buffer is self._buffer:
            return
        if not any(is_unmodified(buffer, cls) for cls in SB3_BUFFER_CLASSES) or buffer.size():
            raise ValueError(
                f"rollout_buffer is a {type(buffer).__name__} that holds steps or has methods of its own; "
                "expected an empty RolloutBuffer of SB3's, since this algorithm keeps its own rollouts"
            )
        if buffer.n_envs != self.n_envs:
            raise ValueError(f"rollout_buffer has n_envs={buffer.n_envs}; expected {self.n_envs}")
        self.n_steps, self.gae_lambda, self.gamma = buffer.buffer_size, buffer.gae_lambda, buffer.gamma

    @property
    def _last_episode_starts(self) -> Any:
        buffer = self.rollout_buffer
        if self._loop and self._loop.is_in_step_callback:
            return buffer.episode_starts[-1] > 0
        return buffer.at_episode_start.copy()

    @_last_episode_starts.setter
    def _last_episode_starts(self, starts: Any) -> None:
        if starts is not None and not self._needs_reset:
            raise ValueError("_last_episode_starts can be set only after _last_obs")

    # Acting

    @override
    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """Return a sampled action for one observation or a batch, or the mode if `deterministic`."""
        return self._get_predictor()(observation, deterministic), state

    def _get_predictor(self) -> Predictor:
        route = self._get_route(for_training=False)
        return self._cache(_make_predictor, route, self._actions, self._random.predict, self.normalizer)

    @override
    def _get_policy_kwargs(self) -> dict[str, Any]:
        return self.policy_kwargs | {"use_sde": self.use_sde}

    @override
    def _create_route(self, requires_flat: bool = False) -> ActorCriticRoute:
        options = self._requested_route, self.precision, requires_flat
        return select_actor_critic_route(self.policy, self._layout, *options)

    @override
    def _validate_policy(self, policy: Any) -> None:
        super()._validate_policy(policy)
        if hasattr(policy, "lstm_actor"):
            raise ValueError("a recurrent policy needs sb3-contrib's RecurrentPPO")

    @override
    def _on_assignment(self, name: str, value: Any) -> None:
        super()._on_assignment(name, value)
        if name == "policy":
            new, old = (getattr(policy, "dist_kwargs", None) for policy in (value, self.policy))
            if new != old:
                raise ValueError(
                    f"that policy differs from the model's in use_sde or its options: {new}, not {old}"
                )
        if name in ("gamma", "gae_lambda") and self._buffer:
            setattr(self._buffer, name, value)

    @override
    def _on_new_weights(self) -> None:
        """Resample gSDE's noise, which has the old log σ, and perhaps the old device."""
        if uses_sde(self.policy):
            streams = RandomStreams(self._random.predict.item() % 2**32)
            with torch.no_grad(), streams.use_as_global(self.device):
                self.policy.reset_noise(self.n_envs)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_buffer": None}


def _make_predictor(
    route: ActorCriticRoute, action_layout: ActionLayout, rng: np.ndarray, normalizer: Normalizer | None
) -> Predictor:
    def bind_act(obs: np.ndarray, actions: np.ndarray) -> Callable[[bool], None]:
        return route.bind_predictor(obs, rng, actions)

    call_policy = functools.partial(predict_with_policy, route.policy, rng)
    return Predictor(route.layout, action_layout, bind_act, call_policy, normalizer)


critic_for.register(OnPolicyAgent, lambda model: OwnRolloutCritic(model, model._layout))
