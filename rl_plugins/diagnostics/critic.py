"""The adapters' base classes, and `critic_for`, the registry that maps an algorithm to its adapter."""

import functools
from typing import Any, cast

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from rl_plugins.diagnostics.isolation import make_buffer_proxy
from rl_plugins.diagnostics.replays import SB3ReplaySource
from rl_plugins.diagnostics.rollouts import RolloutSource
from rl_plugins.diagnostics.source import ReplayBatch, StepSource, StepValues
from rl_plugins.diagnostics.step_history import StepHistory
from rl_plugins.experience.normalizer import get_statistics
from rl_plugins.returns import td_target
from rl_plugins.utils.overrides import find_overrides


class Critic[Model: BaseAlgorithm = Any]:
    """An adapter that gives the diagnostics a model's value estimates.

    Its methods run inside `isolate_module`, and may draw random numbers.
    """

    def __init__(self, model: Model) -> None:
        self.model = model

    def make_source(self, history: StepHistory, learn_locals: dict[str, Any]) -> StepSource:
        """Return the step source that reads the model's training loop."""
        return RolloutSource(cast(Critic[OnPolicyAlgorithm], self), history, learn_locals)

    def to_tensors(self, observation: Any) -> tuple[PyTorchObs, bool]:
        """Convert an input of `predict` to a batch of tensors, and return whether it already was a batch."""
        return self.model.policy.obs_to_tensor(observation)

    def state_values(self, obs: PyTorchObs) -> torch.Tensor:
        """Return V(s), as [batch]."""
        raise NotImplementedError(f"{type(self).__name__} does not define state_values")

    def episode_values(self, obs: PyTorchObs) -> torch.Tensor:
        """Return V(s) for consecutive observations of one episode. Recurrent models override this."""
        return self.state_values(obs)


class ReplayCritic[Model: OffPolicyAlgorithm = Any](Critic[Model]):
    """An adapter for the critic Q(s, a) of an algorithm that learns from `model.replay_buffer`.

    A subclass defines `state_values`, `action_values` and `next_values`. The other methods are optional.
    """

    def make_source(self, history: StepHistory, learn_locals: dict[str, Any]) -> StepSource:
        return SB3ReplaySource(self, history, learn_locals)

    def action_values(self, obs: PyTorchObs, actions: torch.Tensor) -> torch.Tensor:
        """Return Q(s, a), as [batch], for `actions` in the replay buffer's format."""
        raise NotImplementedError(f"{type(self).__name__} does not define action_values")

    def predictions(self, batch: ReplayBatch) -> torch.Tensor:
        """Return the predictions in the loss, as [batch, critic] or [batch, critic, quantile]."""
        return self.action_values(batch.observations, batch.actions)[:, None]

    def next_values(self, batch: ReplayBatch) -> torch.Tensor:
        """Return the bootstrap values of the TD target, as [batch, 1] or [batch, quantile]."""
        raise NotImplementedError(f"{type(self).__name__} does not define next_values")

    def loss_inputs(self, batch: ReplayBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the predictions and the TD targets for `batch`."""
        return self.predictions(batch), self.targets(batch, self.next_values(batch))

    def targets(self, batch: ReplayBatch, next_values: torch.Tensor) -> torch.Tensor:
        """Return the TD targets for `batch`, which bootstrap from `next_values`."""
        gamma = self.model.gamma if batch.discounts is None else batch.discounts
        return td_target(batch.rewards, (1 - batch.dones) * gamma, next_values)

    def step_values(self, obs: PyTorchObs, actions: torch.Tensor, epsilon: torch.Tensor) -> StepValues:
        """Return the estimates for steps whose `actions` were random with probability `epsilon`."""
        values = self.action_values(obs, actions)
        return StepValues(values, epsilon * (self.state_values(obs) - values), torch.zeros_like(values))

    def choices(self, obs: PyTorchObs) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Return the first entry of each deterministic action, and log π of sampled ones, or None."""
        return None, None

    def soft_values(self, obs: PyTorchObs) -> torch.Tensor:
        """Return V(s), or a sample of it, including any entropy bonus at s."""
        return self.state_values(obs)

    def sample(self, size: int) -> ReplayBatch | None:
        """Return `size` transitions from the replay buffer, or None if it has none to sample yet."""
        if (buffer := self.model.replay_buffer) is None:
            return None
        has_data = np.any(buffer.ep_length) if isinstance(buffer, HerReplayBuffer) else buffer.size()
        # A Normalizer has the methods of VecNormalize that SB3's buffers call.
        statistics = cast(VecNormalize | None, get_statistics(self.model))
        return make_buffer_proxy(buffer).sample(size, env=statistics) if has_data else None


@functools.singledispatch
def critic_for(model: BaseAlgorithm) -> Critic:
    """Return the adapter for `model`.

    `@critic_for.register(Algorithm)` adds an adapter, which also applies to the subclasses of `Algorithm`.
    """
    raise ValueError(
        f"{type(model).__name__} has no diagnostics adapter. To add one, subclass "
        "rl_plugins.ReplayCritic and register it with rl_plugins.critic_for"
    )


def validate_adapter(critic: Critic) -> None:
    """Raise ValueError if the model overrides the update that an off-policy adapter was written for.

    On-policy, the diagnostics read the model's own rollouts, which are valid for any update.
    """
    cls = type(critic.model)
    registered_cls = next(base for base in cls.__mro__ if base in critic_for.registry)
    overrides = find_overrides(critic.model, registered_cls) & {"train", "update", "update_function"}
    if overrides and isinstance(critic, ReplayCritic):
        raise ValueError(
            f"{cls.__name__} replaces {' and '.join(sorted(overrides))}, but its adapter computes the "
            f"target of {registered_cls.__name__}. Register a ReplayCritic for a subclass with "
            "rl_plugins.critic_for, as docs/diagnostics.md shows. If the target is unchanged, call "
            f"critic_for.register({cls.__name__}, critic_for.dispatch({registered_cls.__name__}))"
        )
