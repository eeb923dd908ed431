"""The loop of GAIL and AIRL: fit a reward that prefers the expert's steps, and train the actor on it.

A classifier distinguishes the expert's steps from the actor's. Its logit z tends to
log(ρ_expert / ρ_actor), where ρ is the occupancy measure: how often each takes that step.

    loss = mean of −log σ(z) over the expert's steps, and of −log σ(−z) over the actor's
    reward = z − z_end        z_end = log(the expert's terminations a step / the actor's)

A terminated episode stays in an absorbing state forever (Kostrikov et al., 2019). That single state needs
no network: counting gives its logit, z_end. Subtracting z_end from every reward preserves the ranking of
policies, and makes the reward 0 after termination, as RL algorithms assume. So the actor is rewarded for
surviving only if the expert's episodes are longer.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.errors import NonFiniteError
from rl_plugins.imitation.actors import Actor, get_actor_env, resolve_actor, wrap_actor_env
from rl_plugins.imitation.demonstrations import Demonstrations
from rl_plugins.imitation.packing import require_demonstrations
from rl_plugins.imitation.relabelling import StepBatch, VecRewardRelabeler, make_expert_batch
from rl_plugins.imitation.reward import LearnedReward
from rl_plugins.utils import interrupts
from rl_plugins.utils.history import Downsampler
from rl_plugins.utils.randomness import RandomStreams, draw_seed
from rl_plugins_envs import checks


class AdversarialLearner(ABC):
    """The base class of GAIL and AIRL. docs/imitation.md describes the arguments."""

    def __init__(
        self,
        demonstrations: Demonstrations,
        env: Any = None,
        *,
        actor: Actor | dict[str, Any] | None = None,
        hidden: Sequence[int] = (64, 64),
        learning_rate: float = 1e-3,
        round_steps: int = 256,
        memory: int = 8192,
        n_updates: int = 4,
        batch_size: int = 128,
        reward_scale: float = 0.1,
        seed: int | None = None,
    ) -> None:
        demos = require_demonstrations(demonstrations)
        self.learning_rate = checks.validate_number(
            "learning_rate", learning_rate, 0, 1e30, exclusive_low=True
        )
        self.round_steps = checks.validate_int("round_steps", round_steps, 1, 2**22)
        # Envs that start together stay synchronised, so one round may cover only one stage of an episode.
        self._rounds: deque[StepBatch] = deque(
            maxlen=math.ceil(checks.validate_int("memory", memory, 1) / self.round_steps)
        )
        self.n_updates = checks.validate_int("n_updates", n_updates, 1)
        self.batch_size = checks.validate_int("batch_size", batch_size, 1, 2**20)
        self.reward_scale = checks.validate_number("reward_scale", reward_scale, 0, 1e30, exclusive_low=True)
        seed = None if seed is None else checks.validate_int("seed", seed, 0, 2**32 - 1)
        self.actor = resolve_actor(env, actor, demos, seed)
        demos = demos.adapt_to_env(get_actor_env(self.actor))
        self._expert_steps, self._expert_episode_length = make_expert_batch(demos), demos.lengths.mean()
        # Half a pseudo-termination on each side keeps the reward finite if a side has no terminations.
        self._termination_prior = 0.5 / len(demos)
        self._expert_termination_rate = float(self._expert_steps.terminated.mean())
        self.predict = self.actor.predict
        self.history: list[dict[str, float]] = []
        self._downsampler = Downsampler()
        self._rng = np.random.default_rng(draw_seed() if seed is None else seed)
        with RandomStreams(seed).use_as_global(torch.device("cpu")):
            self.reward = LearnedReward(demos, hidden, self.learning_rate)
            self._add_networks(hidden)

    @interrupts.defer_signals()
    def learn(self, total_timesteps: int = 500_000, callback: MaybeCallback = None, **options: Any) -> Self:
        """Train the actor and the reward. `callback` and `options` are passed to the actor's `learn`."""

        def relabel_rewards(env: VecEnv) -> VecEnv:
            return VecRewardRelabeler(env, self._compute_rewards, self._train_classifier, self.round_steps)

        with wrap_actor_env(self.actor, relabel_rewards):
            self.actor.learn(total_timesteps, callback, **options)
        return self

    def __reduce__(self) -> tuple:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled: save its actor and its reward")

    @abstractmethod
    def compute_logits(self, steps: StepBatch, training: bool = False) -> np.ndarray:
        """Return the classifier's logit z for each step. With `training`, keep the activations."""

    @abstractmethod
    def update(self, steps: StepBatch, grad_logits: np.ndarray) -> None:
        """Backpropagate `grad_logits` and step the optimisers, after `compute_logits(training=True)`."""

    def _add_networks(self, hidden: Sequence[int]) -> None:  # noqa: B027
        """Create any networks that the classifier needs in addition to the reward's."""

    def _compute_rewards(self, steps: StepBatch) -> np.ndarray:
        return self.reward_scale * (self.compute_logits(steps) + self.reward.offset)

    @interrupts.defer_signals()
    def _train_classifier(self, round_batch: StepBatch, episode_length: float, true_return: float) -> None:
        """Add `round_batch` to the memory, update the classifier and z_end, and log the metrics."""
        self._rounds.append(round_batch)
        batch_size = self.batch_size
        expert_steps = self._expert_steps
        actor_steps = StepBatch.concatenate(*self._rounds)
        if not self.history:
            # The expert's steps alone may have a tiny variance, which would make the actor's inputs huge.
            combined = expert_steps.sample(len(actor_steps.obs), self._rng).concatenate(actor_steps)
            self.reward.inputs.fit_statistics(combined.obs, combined.actions)
        is_expert_step = np.arange(2 * batch_size) < batch_size
        for _ in range(self.n_updates):
            batch = expert_steps.sample(batch_size, self._rng).concatenate(
                actor_steps.sample(batch_size, self._rng)
            )
            z = self.compute_logits(batch, training=True)
            try:
                self.update(batch, (expit(z) - is_expert_step) / len(z))
            except NonFiniteError:
                raise NonFiniteError(
                    f"non-finite gradient of the reward at step {self.actor.num_timesteps}"
                ) from None
        termination_rate = actor_steps.terminated.mean()
        self.reward.offset = -math.log(
            (self._expert_termination_rate + self._termination_prior)
            / (termination_rate + self._termination_prior)
        )

        rewards = self.reward.compute_from_rows(batch.obs, batch.actions)
        expert_reward, actor_reward = rewards.reshape(2, batch_size).mean(axis=1).tolist()
        row = {
            "imitation/loss": float(np.logaddexp(0, np.where(is_expert_step, -z, z)).mean()),
            "imitation/accuracy": float(((z > 0) == is_expert_step).mean()),
            "imitation/teacher_return": expert_reward * float(self._expert_episode_length),
            "imitation/actor_return": actor_reward * episode_length,
            "imitation/true_return": true_return,
        }
        # No episode may have ended yet.
        row = {key: value for key, value in row.items() if not math.isnan(value)}
        self._downsampler.add(self.history, {"timesteps": self.actor.num_timesteps, **row})
        for key, value in row.items():
            self.actor.logger.record(key, value)
