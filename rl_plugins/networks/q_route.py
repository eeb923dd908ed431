"""The route of DQN's online and target networks."""

from typing import cast, override

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.utils import get_parameters_by_name, polyak_update
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from rl_plugins.networks.compiled import CompiledBackend
from rl_plugins.networks.eager import TorchBackend
from rl_plugins.networks.flat_optimizer import UnsupportedRouteError, validate_optimizer
from rl_plugins.networks.image import ImageBackend
from rl_plugins.networks.layer_tables import build_layer_tables
from rl_plugins.networks.protocols import Backend, Network
from rl_plugins.networks.route import CONSTRUCTION_METHODS, Route
from rl_plugins.networks.torch_optimizer import TorchOptimizer
from rl_plugins.policies.sharing import has_shared_weights
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.utils.overrides import find_overrides
from rl_plugins.utils.torch_internals import has_hook


class QRoute(Route):
    policy: DQNPolicy
    online: Backend
    target: Backend
    _prediction_backend: Backend  # the online network, always in float32, so that `predict` agrees with SB3's

    def __init__(self, policy: DQNPolicy, layout: ObservationLayout, requested: str, precision: str) -> None:
        self.n_actions = int(cast(spaces.Discrete, policy.action_space).n)
        self._overrides = find_overrides(policy, DQNPolicy) - CONSTRUCTION_METHODS
        super().__init__(policy, layout, requested, precision)
        self._polyak_tensors = [
            [list(list_tensors(net)) for net in (policy.q_net, policy.q_net_target)]
            for list_tensors in (
                torch.nn.Module.parameters,
                lambda net: get_parameters_by_name(net, ["running_"]),
            )
        ]

    def make_acting_network(self, batch_size: int) -> Network:
        """Return a network whose argmax is the policy's action. A custom policy need not maximise Q."""
        is_greedy = not self._overrides and "_predict" not in find_overrides(self.policy.q_net, QNetwork)
        if self.layout.n_masks and not is_greedy:
            raise ValueError(
                "masked=True needs a policy that takes the largest Q, and this one has its own way"
            )
        return (
            self._prediction_backend.make_network(batch_size)
            if is_greedy
            else PolicyActionNetwork(self.policy, self.layout)
        )

    def polyak_update(self, tau: float) -> None:
        """Set target ← τ·online + (1 − τ)·target, and copy any running statistics."""
        if isinstance(self.online, CompiledBackend) and isinstance(self.target, CompiledBackend):
            source, target = self.online.weights, self.target.weights
            if tau == 1:
                target[:] = source
            else:
                target *= 1 - tau
                target += tau * source
            return
        for (sources, targets), rate in zip(self._polyak_tensors, (tau, 1.0), strict=True):
            if [x.shape for x in sources] != [x.shape for x in targets]:
                raise ValueError("the target network has other layers than the online one: change both alike")
            # SB3's update works in place, and would set a tensor that both networks share to 0.
            pairs = [(a, b) for a, b in zip(sources, targets, strict=True) if a.data_ptr() != b.data_ptr()]
            polyak_update([source for source, _ in pairs], [target for _, target in pairs], rate)

    @override
    def _list_acting_modules(self) -> list[torch.nn.Module]:
        return [self.policy, *self.policy.q_net.modules()]

    @override
    def _build_compiled_route(self) -> None:
        policy = self.policy
        self._validate_set_training_mode()
        online, target = (
            build_layer_tables(net.modules(), net, [getattr(net, "q_net", ())], self.layout)
            for net in (policy.q_net, policy.q_net_target)
        )
        if {len(online.layer_counts), len(target.layer_counts)} != {self.n_actions}:
            raise UnsupportedRouteError("the network does not have one output for each action")
        if has_shared_weights(policy.q_net, policy.q_net_target):
            raise UnsupportedRouteError("the target network shares weights with the online one")
        if [p.shape for p in online.parameters] != [p.shape for p in target.parameters]:
            raise UnsupportedRouteError("the target network has other layers than the online one")
        validate_optimizer(policy.optimizer, online.parameters)
        backend = CompiledBackend(online, policy.optimizer)
        self.online = self._prediction_backend = self._parallel_backend = backend
        self.target, self.optimizer = CompiledBackend(target), backend.optimizer

    @override
    def _build_image_route(self, dtype: torch.dtype) -> None:
        def make_backend(net: torch.nn.Module, dtype: torch.dtype) -> ImageBackend:
            if not isinstance(net, QNetwork) or has_hook(net):
                raise UnsupportedRouteError(f"the {type(net).__name__} has a hook, or is no QNetwork")
            for name in sorted(find_overrides(net, QNetwork) - CONSTRUCTION_METHODS - {"_predict"}):
                raise UnsupportedRouteError(f"{type(net).__name__} has its own {name}")
            return ImageBackend(net, net.q_net, self.layout, self.n_actions, dtype)

        self._validate_set_training_mode()
        self.target = make_backend(self.policy.q_net_target, dtype)
        self._prediction_backend = make_backend(self.policy.q_net, torch.float32)
        self._set_torch_backend(make_backend(self.policy.q_net, dtype))

    @override
    def _build_torch_route(self) -> None:
        policy, sizes = self.policy, (self.layout, self.n_actions)
        owner = policy if "set_training_mode" in self._overrides else policy.q_net
        self.target = TorchBackend(policy.q_net_target, policy.q_net_target, *sizes)
        self._prediction_backend = online = TorchBackend(owner, policy.q_net, *sizes)
        self._set_torch_backend(online)

    def _set_torch_backend(self, online: TorchBackend) -> None:
        target = set(self.policy.q_net_target.parameters()) - set(self.policy.q_net.parameters())
        parameters = [parameter for parameter in self.policy.parameters() if parameter not in target]
        self.optimizer = online.optimizer = TorchOptimizer(self.policy.optimizer, parameters)
        self.online = online

    def _validate_set_training_mode(self) -> None:
        if "set_training_mode" in self._overrides:
            raise UnsupportedRouteError(f"{type(self.policy).__name__} has its own set_training_mode")


class PolicyActionNetwork:
    """A Network that outputs the one-hot encoding of the action from the policy's own `predict`."""

    def __init__(self, policy: DQNPolicy, layout: ObservationLayout) -> None:
        self._policy, self._layout = policy, layout

    def infer(self, obs: np.ndarray, out: np.ndarray) -> None:
        actions = self._policy.predict(self._layout.unpack_rows(obs), deterministic=True)[0]
        out[:] = actions[:, None] == np.arange(out.shape[1])
        if not out.any(axis=1).all():
            raise ValueError(f"the policy chose {actions}, which is outside {self._policy.action_space}")
