"""Rescaling of a Gaussian policy's actions."""

from typing import cast

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy


def scale_actions(policy: ActorCriticPolicy, factors: np.ndarray, shifts: np.ndarray) -> None:
    """Modify a linear `action_net` and log σ, so that the policy samples factor·a + shift instead of a."""
    factor, shift = (torch.as_tensor(values).to(policy.log_std) for values in (factors, shifts))
    action_net = cast(torch.nn.Linear, policy.action_net)
    action_net.weight.data.mul_(factor[:, None])
    action_net.bias.data.mul_(factor).add_(shift)
    policy.log_std.data.add_(factor.log())
