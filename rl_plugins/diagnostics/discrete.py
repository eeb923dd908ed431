"""Adapters for the algorithms whose network outputs Q for every action."""

from collections.abc import Callable
from typing import Any, NamedTuple, override

import numpy as np
import torch
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs

from rl_plugins.diagnostics.critic import ReplayCritic
from rl_plugins.diagnostics.source import ReplayBatch, StepValues


class MaskedObs(NamedTuple):
    """Observations with their action masks. Q is −∞ for an illegal action."""

    obs: Any
    illegal: np.ndarray


class DiscreteCritic[Model: OffPolicyAlgorithm](ReplayCritic[Model]):
    """The base adapter for a policy that is greedy with respect to `compute_q`."""

    def compute_q(self, obs: PyTorchObs) -> torch.Tensor:
        """Return the online network's Q, as [batch, action]."""
        raise NotImplementedError(f"{type(self).__name__} does not define compute_q")

    @override
    def state_values(self, obs: PyTorchObs) -> torch.Tensor:
        return self.compute_q(obs).amax(1)

    @override
    def action_values(self, obs: PyTorchObs, actions: torch.Tensor) -> torch.Tensor:
        return gather_actions(self.compute_q(obs), actions)

    @override
    def choices(self, obs: PyTorchObs) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        return self.compute_q(obs).argmax(1), None

    @override
    def step_values(self, obs: PyTorchObs, actions: torch.Tensor, epsilon: torch.Tensor) -> StepValues:
        q = self.compute_q(obs)
        predicted = gather_actions(q, actions)
        # An action that is not greedy now may have been greedy when it was taken. An allowance for all such
        # actions would cancel overestimation too, so it covers only the expected cost of ε.
        random_values = torch.where(epsilon == 1, predicted, q.where(q != -torch.inf, torch.nan).nanmean(1))
        return StepValues(predicted, epsilon * (q.amax(1) - random_values), torch.zeros_like(predicted))


class DQNCritic[Model: DQN = Any](DiscreteCritic[Model]):
    """The adapter for SB3's DQN, and the base of the adapter for ours."""

    @override
    def compute_q(self, obs: PyTorchObs) -> torch.Tensor:
        return compute_masked_q(self.model.q_net, obs)

    def compute_target_q(self, obs: PyTorchObs) -> torch.Tensor:
        """Return the target network's Q, as [batch, action]."""
        return compute_masked_q(self.model.q_net_target, obs)

    @override
    def next_values(self, batch: ReplayBatch) -> torch.Tensor:
        return self.compute_target_q(batch.next_observations).amax(1, keepdim=True)


class QRDQNCritic(DiscreteCritic[QRDQN]):
    """The adapter for QRDQN, whose Q is the mean of its quantiles."""

    @override
    def compute_q(self, obs: PyTorchObs) -> torch.Tensor:
        return compute_masked_q(lambda obs: self.model.quantile_net(obs).mean(1), obs)

    @override
    def predictions(self, batch: ReplayBatch) -> torch.Tensor:
        return gather_actions(self.model.quantile_net(batch.observations), batch.actions)[:, None]

    @override
    def next_values(self, batch: ReplayBatch) -> torch.Tensor:
        quantiles = self.model.quantile_net_target(batch.next_observations)
        return gather_actions(quantiles, quantiles.mean(1).argmax(1))


def compute_masked_q(
    network: Callable[[PyTorchObs], torch.Tensor], obs: PyTorchObs | MaskedObs
) -> torch.Tensor:
    """Return `network(obs)`, with −∞ for the illegal actions if `obs` has masks."""
    if not isinstance(obs, MaskedObs):
        return network(obs)
    q = network(obs.obs)
    return q.masked_fill(torch.as_tensor(obs.illegal, device=q.device), -torch.inf)


def gather_actions(values: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
    """Select each sample's entry of `actions` from `values`, which is [batch, ..., action]."""
    index = actions.long().reshape(-1, *[1] * (values.ndim - 1))
    return values.gather(-1, index.expand(*values.shape[:-1], 1)).squeeze(-1)
