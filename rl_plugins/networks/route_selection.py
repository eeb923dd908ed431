"""Selection of the Route subclass for an actor-critic policy."""

from typing import cast

import torch
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from rl_plugins.networks.actor_critic import (
    ActorCriticRoute,
    get_unsupported_reason,
    uses_sde,
)
from rl_plugins.networks.baselines import BaselineRoute
from rl_plugins.networks.custom_policies import CustomEvaluationRoute, CustomPolicyRoute
from rl_plugins.networks.gsde import GSDERoute
from rl_plugins.policies.baseline import WithBaseline
from rl_plugins.spaces.observations import ObservationLayout


def select_actor_critic_route(
    policy: BasePolicy,
    layout: ObservationLayout,
    requested: str,
    precision: str,
    requires_flat: bool = False,
) -> ActorCriticRoute:
    """Build the fastest route for `policy` that computes the same results as its own methods.

    `requested` is the model's `route` argument. `requires_flat` is as in TorchOptimizer.
    """
    policy = cast(ActorCriticPolicy, policy)
    if uses_sde(policy):
        _move_sde_noise(policy)
    arguments = policy, layout, requested, precision, requires_flat
    if not get_unsupported_reason(policy):
        return ActorCriticRoute(*arguments)
    fallback_class = (
        CustomPolicyRoute if get_unsupported_reason(policy, ["evaluate_actions"]) else CustomEvaluationRoute
    )
    specialized_class = (
        BaselineRoute if isinstance(policy, WithBaseline) else GSDERoute if uses_sde(policy) else None
    )
    if specialized_class is None:
        return fallback_class(*arguments)
    if (specialized_route := specialized_class(*arguments)).name == "compiled":
        return specialized_route
    route = fallback_class(*arguments)
    route.reason = specialized_route.reason
    return route


def _move_sde_noise(policy: ActorCriticPolicy) -> None:
    """Move gSDE's sampled noise to the policy's device. It is not a buffer, so `Module.to` skips it."""
    attributes = vars(policy.action_dist)
    for name in ("exploration_mat", "exploration_matrices"):
        if isinstance(noise := attributes.get(name), torch.Tensor):
            attributes[name] = noise.to(policy.device)
