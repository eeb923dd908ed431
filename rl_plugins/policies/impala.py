"""The residual network of IMPALA (Espeholt et al., 2018), without its LSTM."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from rl_plugins_envs import checks


class ImpalaCNN(BaseFeaturesExtractor):
    """An extractor for channel-first images of any size.

    In a Dict, each image gets its own network, and the other entries are flattened.
    """

    def __init__(
        self, observation_space: spaces.Space, features_dim: int = 256, channels: Sequence[int] = (16, 32, 32)
    ) -> None:
        features_dim = checks.validate_int("features_dim", features_dim, 1)
        if not isinstance(channels, list | tuple) or not channels:
            raise ValueError(f"channels must be a list with a number for each stage, not {channels!r}")
        channels = [checks.validate_int("channels", channel_count, 1) for channel_count in channels]
        parts: dict[str | None, spaces.Space] = {None: observation_space}
        if isinstance(observation_space, spaces.Dict):
            parts = dict(observation_space.items())
        if not any(map(_is_image, parts.values())):
            raise ValueError(f"ImpalaCNN needs an image, a Box with three axes, not {observation_space}")
        widths = [features_dim if _is_image(part) else get_flattened_obs_dim(part) for part in parts.values()]
        super().__init__(observation_space, sum(widths))
        self.keys = list(parts.keys())
        self.networks = nn.ModuleList(
            _make_residual_network(part.shape, channels, features_dim) if _is_image(part) else nn.Flatten()
            for part in parts.values()
        )

    def forward(self, observations: Any) -> torch.Tensor:
        parts = [observations if key is None else observations[key] for key in self.keys]
        return torch.cat([network(part) for network, part in zip(self.networks, parts, strict=True)], dim=1)


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def _is_image(space: spaces.Space) -> TypeGuard[spaces.Box]:
    return isinstance(space, spaces.Box) and len(space.shape) == 3


def _make_residual_network(shape: tuple[int, ...], channels: list[int], features_dim: int) -> nn.Sequential:
    depth, height, width = shape
    if width < min(depth, height) and (width <= 4 or depth == height):
        raise ValueError(
            f"ImpalaCNN needs the channels first, and {shape} seems to have them last. "
            "SB3 transposes only uint8 images from 0 to 255"
        )
    layers: list[nn.Module] = []
    for channel_count in channels:
        layers += [nn.Conv2d(depth, channel_count, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)]
        for _ in range(2):
            convolutions = (
                nn.Conv2d(channel_count, channel_count, 3, padding=1),
                nn.Conv2d(channel_count, channel_count, 3, padding=1),
            )
            layers.append(Residual(nn.ReLU(), convolutions[0], nn.ReLU(), convolutions[1]))
        depth, height, width = channel_count, (height + 1) // 2, (width + 1) // 2
    head = nn.ReLU(), nn.Flatten(), nn.Linear(depth * height * width, features_dim), nn.ReLU()
    return nn.Sequential(*layers, *head)
