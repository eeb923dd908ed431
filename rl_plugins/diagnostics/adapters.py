"""The adapters of SB3's algorithms. Importing this module registers them with `critic_for`."""

from typing import Any, cast

import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs

from rl_plugins.diagnostics.continuous import CrossQCritic, SACCritic, TD3Critic, TQCCritic
from rl_plugins.diagnostics.critic import Critic, critic_for
from rl_plugins.diagnostics.discrete import DQNCritic, QRDQNCritic

critic_for.register(sb3.DQN, DQNCritic)
critic_for.register(sb3.TD3, TD3Critic)
critic_for.register(sb3.SAC, SACCritic)
critic_for.register(contrib.QRDQN, QRDQNCritic)
critic_for.register(contrib.TQC, TQCCritic)
critic_for.register(contrib.CrossQ, CrossQCritic)


@critic_for.register(OnPolicyAlgorithm)
class RolloutCritic[Model: OnPolicyAlgorithm = Any](Critic[Model]):
    """The adapter for on-policy algorithms. The callbacks read their values from the rollout buffer."""

    def state_values(self, obs: PyTorchObs) -> torch.Tensor:
        return self.model.policy.predict_values(obs)[:, 0]


@critic_for.register(contrib.RecurrentPPO)
class RecurrentCritic(Critic[contrib.RecurrentPPO]):
    """The adapter for RecurrentPPO."""

    def state_values(self, obs: PyTorchObs) -> torch.Tensor:
        return self._predict_from_zero_state(obs, episode_count=get_batch_size(obs))

    def episode_values(self, obs: PyTorchObs) -> torch.Tensor:
        return self._predict_from_zero_state(obs, episode_count=1)

    def _predict_from_zero_state(self, obs: PyTorchObs, episode_count: int) -> torch.Tensor:
        """Return V(s), treating `obs` as `episode_count` sequences that start from a zero LSTM state."""
        policy = cast(RecurrentActorCriticPolicy, self.model.policy)
        layer_count, _, hidden_size = policy.lstm_hidden_state_shape
        zero_state = torch.zeros(layer_count, episode_count, hidden_size, device=policy.device)
        episode_starts = zero_state.new_zeros(get_batch_size(obs))
        # sb3-contrib annotates `obs` as a tensor, but its features extractors also take a dict.
        return policy.predict_values(cast(torch.Tensor, obs), (zero_state, zero_state), episode_starts)[:, 0]


@critic_for.register(contrib.ARS)
def _reject_model_without_critic(model: contrib.ARS) -> Critic:
    raise ValueError(
        f"{type(model).__name__} has no critic: it compares whole episodes, so it has no values, "
        "TD error or advantage"
    )


def get_batch_size(obs: PyTorchObs) -> int:
    return len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
