"""Adapters for the off-policy algorithms with continuous actions. Critics take actions from −1 to 1."""

import copy
import math
from typing import cast, override

import numpy as np
import torch
from sb3_contrib import TQC, CrossQ
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.type_aliases import PyTorchObs

from rl_plugins.diagnostics.critic import ReplayCritic
from rl_plugins.diagnostics.isolation import isolate_module
from rl_plugins.diagnostics.source import ReplayBatch, StepValues
from rl_plugins.utils.sb3_internals import predict_deterministic_actions


class ContinuousCritic[Model: TD3 | SAC | TQC | CrossQ](ReplayCritic[Model]):
    """The base adapter for an actor with one or more critics Q(s, a)."""

    def sample_actions(self, obs: PyTorchObs) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the policy's actions before any action noise, and the entropy bonus of each."""
        raise NotImplementedError(f"{type(self).__name__} does not define sample_actions")

    @override
    def predictions(self, batch: ReplayBatch) -> torch.Tensor:
        return torch.cat(self.model.critic(batch.observations, batch.actions), dim=1)

    @override
    def state_values(self, obs: PyTorchObs) -> torch.Tensor:
        return self.action_values(obs, predict_deterministic_actions(self.model.actor, obs))

    @override
    def choices(self, obs: PyTorchObs) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        return predict_deterministic_actions(self.model.actor, obs)[:, 0], None

    @override
    def soft_values(self, obs: PyTorchObs) -> torch.Tensor:
        actions, entropy_bonus = self.sample_actions(obs)
        return self.action_values(obs, self._smooth_actions(actions)) + entropy_bonus

    @override
    def step_values(self, obs: PyTorchObs, actions: torch.Tensor, epsilon: torch.Tensor) -> StepValues:
        predicted = self.action_values(obs, actions)
        policy_actions, entropy_bonus = self.sample_actions(obs)
        target_actions = self._smooth_actions(policy_actions)
        noisy_actions = (policy_actions + self._sample_noise(policy_actions)).clamp(-1, 1)
        if torch.equal(target_actions, noisy_actions) and not epsilon.any():
            return StepValues(predicted, entropy_bonus, torch.zeros_like(predicted))
        # The cost of action noise is not an allowance. The critic is trained only on noisy actions, so it
        # overestimates by overvaluing the actor's noise-free ones, and an allowance would cancel that bias.
        policy_values = self.action_values(obs, target_actions)
        noise_costs = (1 - epsilon) * (policy_values - self.action_values(obs, noisy_actions))
        return StepValues(predicted, entropy_bonus + epsilon * (policy_values - predicted), noise_costs)

    def _smooth_actions(self, actions: torch.Tensor) -> torch.Tensor:
        """Return `actions` with the smoothing noise that the algorithm's TD target adds, if any."""
        return actions

    def _sample_noise(self, actions: torch.Tensor) -> torch.Tensor:
        """Return samples of the model's `action_noise` in the shape of `actions`."""
        noise = copy.deepcopy(self.model.action_noise)  # Ornstein–Uhlenbeck noise is stateful.
        if noise is None:
            return torch.zeros_like(actions)
        rows_per_call = noise.n_envs if isinstance(noise, VectorizedActionNoise) else 1
        call_count = math.ceil(len(actions) / rows_per_call)
        samples = np.reshape([noise() for _ in range(call_count)], (call_count * rows_per_call, -1))
        return torch.as_tensor(samples[: len(actions)]).to(actions)


class TD3Critic(ContinuousCritic[TD3]):
    """The adapter for TD3, and for DDPG, which is TD3 with one critic and no smoothing."""

    @override
    def sample_actions(self, obs: PyTorchObs) -> tuple[torch.Tensor, torch.Tensor]:
        actions = self.model.actor(obs)
        return actions, actions.new_zeros(len(actions))

    @override
    def action_values(self, obs: PyTorchObs, actions: torch.Tensor) -> torch.Tensor:
        # SB3 annotates `obs` as a tensor, but passes it to the features extractor, which also takes a dict.
        return self.model.critic.q1_forward(cast(torch.Tensor, obs), actions)[:, 0]

    @override
    def next_values(self, batch: ReplayBatch) -> torch.Tensor:
        obs = batch.next_observations
        actions = self._smooth_actions(self.model.actor_target(obs))
        return _compute_minimum(self.model.critic_target(obs, actions))

    @override
    def _smooth_actions(self, actions: torch.Tensor) -> torch.Tensor:
        noise, limit = torch.empty_like(actions), self.model.target_noise_clip
        return (actions + noise.normal_(0, self.model.target_policy_noise).clamp(-limit, limit)).clamp(-1, 1)


class SoftCritic[Model: SAC | TQC | CrossQ](ContinuousCritic[Model]):
    """The base adapter for the algorithms whose TD target has the entropy bonus −α·log π."""

    @override
    def sample_actions(self, obs: PyTorchObs) -> tuple[torch.Tensor, torch.Tensor]:
        model = self.model
        if model.use_sde:
            model.actor.reset_noise()
        actions, log_probs = model.actor.action_log_prob(obs)
        alpha = model.ent_coef_tensor if model.log_ent_coef is None else model.log_ent_coef.exp()
        return actions, -alpha * log_probs

    @override
    def action_values(self, obs: PyTorchObs, actions: torch.Tensor) -> torch.Tensor:
        return _compute_minimum(self.model.critic(obs, actions))[:, 0]

    @override
    def choices(self, obs: PyTorchObs) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        if self.model.use_sde:
            self.model.actor.reset_noise()
        return super().choices(obs)[0], self.model.actor.action_log_prob(obs)[1]


class SACCritic(SoftCritic[SAC]):
    """The adapter for SAC, whose target uses the minimum of the target critics."""

    @override
    def next_values(self, batch: ReplayBatch) -> torch.Tensor:
        obs = batch.next_observations
        actions, entropy_bonus = self.sample_actions(obs)
        return _compute_minimum(self.model.critic_target(obs, actions)) + entropy_bonus[:, None]


class TQCCritic(SoftCritic[TQC]):
    """The adapter for TQC, whose target pools the critics' quantiles and drops the largest."""

    @override
    def predictions(self, batch: ReplayBatch) -> torch.Tensor:
        return self.model.critic(batch.observations, batch.actions)

    @override
    def action_values(self, obs: PyTorchObs, actions: torch.Tensor) -> torch.Tensor:
        return self.model.critic(obs, actions).mean((1, 2))

    @override
    def next_values(self, batch: ReplayBatch) -> torch.Tensor:
        model, obs = self.model, batch.next_observations
        actions, entropy_bonus = self.sample_actions(obs)
        quantiles = model.critic_target(obs, actions).flatten(1).sort().values
        kept_count = quantiles.shape[1] - model.top_quantiles_to_drop_per_net * model.critic.n_critics
        return quantiles[:, :kept_count] + entropy_bonus[:, None]


class CrossQCritic(SoftCritic[CrossQ]):
    """The adapter for CrossQ, which has no target network and takes no Dict observations."""

    @override
    def loss_inputs(self, batch: ReplayBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Evaluate s and s′ in one pass of the critic, so that they are normalised together."""
        critic = self.model.critic
        next_actions, entropy_bonus = self.sample_actions(batch.next_observations)
        obs = torch.cat(cast(list[torch.Tensor], [batch.observations, batch.next_observations]))
        with isolate_module(critic):
            critic.set_bn_training_mode(True)
            outputs = critic(obs, torch.cat([batch.actions, next_actions]))
        values, next_values = torch.cat(outputs, dim=1).chunk(2)
        return values, self.targets(batch, next_values.amin(1, keepdim=True) + entropy_bonus[:, None])


def _compute_minimum(values_by_critic: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Return the elementwise minimum of the critics' outputs, as [batch, 1]."""
    return torch.cat(values_by_critic, dim=1).amin(1, keepdim=True)
