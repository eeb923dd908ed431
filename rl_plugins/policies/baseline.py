"""An actor-critic policy with a selectable baseline b in ∇R̄ ≈ mean of (G − b)·∇log π."""

from typing import TYPE_CHECKING, Any, override

import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from rl_plugins.policies.extractors import select_extractor_class
from rl_plugins.policies.sharing import preserve_frozen_weights
from rl_plugins.policies.value_heads import Lighten, NoBaseline, RunningMean, ScaledValue
from rl_plugins_envs import checks

BASELINES = ("none", "mean", "value")
if TYPE_CHECKING:
    _Base = ActorCriticPolicy
else:
    _Base = object


class WithBaseline(_Base):
    """A mixin that adds `baseline` to an actor-critic policy, and selects its default extractor."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        baseline: str = "value",
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        **kwargs: Any,
    ) -> None:
        self.baseline = checks.validate_choice("baseline", baseline, BASELINES)
        extractor = features_extractor_class or select_extractor_class(observation_space)
        super().__init__(
            observation_space, action_space, lr_schedule, features_extractor_class=extractor, **kwargs
        )

    @override
    def _build(self, lr_schedule: Schedule) -> None:
        # SB3's networks are built first, so a seed gives the same actor with every baseline.
        with preserve_frozen_weights(self.features_extractor_kwargs):
            super()._build(lr_schedule)
        head: nn.Module
        if self.baseline == "value":
            head = ScaledValue(self.mlp_extractor.latent_dim_vf)
            self.mlp_extractor.value_net.insert(0, Lighten())
        else:
            head = RunningMean() if self.baseline == "mean" else NoBaseline()
            self.mlp_extractor.value_net = nn.Sequential()
        self.value_net = head  # type: ignore[assignment]
        settings = {"lr": lr_schedule(1), **self.optimizer_kwargs}
        self.optimizer = self.optimizer_class(self.parameters(), **settings)

    @override
    def evaluate_actions(
        self, obs: PyTorchObs, actions: torch.Tensor, *args: Any, **masks: Any
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        values, log_prob, entropy = super().evaluate_actions(obs, actions, *args, **masks)
        head: nn.Module = self.value_net
        if isinstance(head, ScaledValue) and self.training and log_prob.requires_grad:
            log_prob.register_hook(head.update_actor_gradient_rms)
        return values, log_prob, entropy

    @override
    def _get_constructor_parameters(self) -> dict[str, Any]:
        parameters = {"baseline": self.baseline, "share_features_extractor": self.share_features_extractor}
        return super()._get_constructor_parameters() | parameters


class BaselinePolicy(WithBaseline, ActorCriticPolicy):
    """A policy for A2C, PPO and TRPO, whose `baseline` is "none", "mean" or "value"."""


class MaskableBaselinePolicy(WithBaseline, MaskableActorCriticPolicy):  # type: ignore[misc]
    """BaselinePolicy for MaskablePPO."""
