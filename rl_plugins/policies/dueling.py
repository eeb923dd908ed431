"""The dueling head (Wang et al., 2016): Q(s, a) = V(s) + A(s, a) − meanₐ′ A(s, a′)."""

from typing import Any, cast, override

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn

from rl_plugins.policies.extractors import select_extractor_class
from rl_plugins.policies.sharing import unshare_target
from rl_plugins_envs import checks


class CombineStreams(nn.Module):
    """A layer that maps [V, A₁, …, Aₙ] to [Q₁, …, Qₙ], along the last axis."""

    def forward(self, streams: torch.Tensor) -> torch.Tensor:
        value, advantage = streams[..., :1], streams[..., 1:]
        return value + advantage - advantage.mean(dim=-1, keepdim=True)


class DuelingNetwork:
    """A mixin that gives one of SB3's Q-networks two linear heads on its hidden layers, for V and A."""

    def __init__(self, *args: Any, layer_norm: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layer_norm = layer_norm

    def streams(self, obs: PyTorchObs) -> tuple[torch.Tensor, torch.Tensor]:
        """Return V, with a last axis of size 1, and the centred advantages. Their sum is Q."""
        q = cast(nn.Module, self)(obs)
        value = q.mean(dim=-1, keepdim=True)
        return value, q - value

    def _make_hidden_layers(self, sb3_layers: nn.Sequential) -> tuple[list[nn.Module], int]:
        """Return `sb3_layers` without the head and with any layer norms, and their output width."""
        *hidden, head = sb3_layers
        width = cast(nn.Linear, head).in_features
        if not self.layer_norm:
            return hidden, width
        layers: list[nn.Module] = []
        for layer in hidden:
            layers += [layer, nn.LayerNorm(layer.out_features)] if isinstance(layer, nn.Linear) else [layer]
        # After a CNN there are no hidden layers by default, so it is the features that are normalised.
        return layers or [nn.LayerNorm(width)], width

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"layer_norm": self.layer_norm}  # type: ignore[misc]


class DuelingQNetwork(DuelingNetwork, QNetwork):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        hidden, width = self._make_hidden_layers(self.q_net)
        self.q_net = nn.Sequential(*hidden, nn.Linear(width, 1 + int(self.action_space.n)), CombineStreams())


class DuelingOptions:
    """A mixin with both dueling policies' arguments. The default extractor suits the observations."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        layer_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        self.layer_norm = checks.validate_bool("layer_norm", layer_norm)
        extractor_class = features_extractor_class or select_extractor_class(observation_space)
        kwargs["features_extractor_class"] = extractor_class
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)  # type: ignore[call-arg]
        unshare_target(cast(DQNPolicy, self))

    def _make_network[Network: nn.Module](self, network_class: type[Network]) -> Network:
        policy = cast(DQNPolicy, self)  # or a QRDQNPolicy, which has the same attributes
        arguments = policy._update_features_extractor(policy.net_args)
        return network_class(**arguments, layer_norm=self.layer_norm).to(policy.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"layer_norm": self.layer_norm}  # type: ignore[misc]


class DuelingPolicy(DuelingOptions, DQNPolicy):
    """A dueling policy for SB3's DQN and this package's."""

    @override
    def make_q_net(self) -> DuelingQNetwork:
        return self._make_network(DuelingQNetwork)

    def streams(self, observation: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return V and the centred advantages as arrays. `observation` is as in `predict`."""
        return compute_streams(self.q_net, observation)


def compute_streams(network: BaseModel, observation: Any) -> tuple[np.ndarray, np.ndarray]:
    obs, is_batch = network.obs_to_tensor(observation)
    network.set_training_mode(False)  # as `predict` does
    with torch.no_grad():
        value, advantages = (stream.cpu().numpy() for stream in cast(DuelingNetwork, network).streams(obs))
    return (value[..., 0], advantages) if is_batch else (value[0, ..., 0], advantages[0])
