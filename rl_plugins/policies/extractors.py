"""Features extractors, for `policy_kwargs={"features_extractor_class": ...}`."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from torch import nn

from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins_envs import checks

MIN_NATURE_CNN_SIZE = 36  # Its three convolutions reduce this height or width to 1.


def select_extractor_class(space: spaces.Space) -> type[BaseFeaturesExtractor]:
    """Return the extractor that suits a space whose images are channel-first."""
    if isinstance(space, spaces.Dict):
        return SmallImageCombinedExtractor if any(map(_is_small_image, space.values())) else CombinedExtractor
    return NatureCNN if is_image_space(space) and not _is_small_image(space) else FlattenExtractor


def get_policy_name(space: spaces.Space) -> str:
    """Return the name of SB3's policy for an env's observation space."""
    names = {FlattenExtractor: "MlpPolicy", NatureCNN: "CnnPolicy"}
    return names.get(select_extractor_class(ObservationLayout(space).space), "MultiInputPolicy")


def add_default_extractor(space: spaces.Space, settings: dict[str, Any]) -> dict[str, Any]:
    """Return a model's `settings`, with an extractor in `policy_kwargs` if MultiInputPolicy's would fail."""
    extractor = select_extractor_class(ObservationLayout(space).space)
    if settings.get("policy") != "MultiInputPolicy" or extractor is not SmallImageCombinedExtractor:
        return settings
    policy_kwargs = {"features_extractor_class": extractor, **(settings.get("policy_kwargs") or {})}
    return settings | {"policy_kwargs": policy_kwargs}


def _is_small_image(space: spaces.Space) -> bool:
    return is_image_space(space) and min(cast(spaces.Box, space).shape[1:]) < MIN_NATURE_CNN_SIZE


class SmallImageCombinedExtractor(CombinedExtractor):
    """SB3's extractor for a Dict, except that it flattens images that are too small for NatureCNN."""

    def __init__(self, observation_space: spaces.Dict, cnn_output_dim: int = 256) -> None:
        entries = [
            (key, spaces.flatten_space(entry) if _is_small_image(entry) else entry)
            for key, entry in observation_space.items()
        ]
        super().__init__(spaces.Dict(entries), cnn_output_dim)


class RescaleExtractor(BaseFeaturesExtractor):
    """Flattens a Box and maps each entry's bounds to −1 and 1. Unbounded entries are unchanged.

    A network learns slowly from an input as small as MountainCar's velocity, which is at most 0.07.
    """

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, observation_space: spaces.Space) -> None:
        space = observation_space
        if not isinstance(space, spaces.Box) or space.dtype in (np.uint8, np.bool_):
            raise ValueError(f"RescaleExtractor needs a Box of numbers, not {space}")
        super().__init__(space, space.low.size)
        low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
        # Many envs write "no bound" as the largest float32.
        is_bounded = (low > -1e30) & (high < 1e30) & (low < high)
        low, high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)
        for name, values in (("scale", 2 / (high - low)), ("shift", (low + high) / (low - high))):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return observations.flatten(1) * self.scale + self.shift


class StandardizeExtractor(BaseFeaturesExtractor):
    """Flattens an observation without images, and computes (x − mean) / std. Categories arrive one-hot."""

    scale: torch.Tensor
    shift: torch.Tensor

    def __init__(self, observation_space: spaces.Space, mean: Sequence[float], std: Sequence[float]) -> None:
        parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {}
        super().__init__(
            observation_space, sum(map(get_flattened_obs_dim, parts.values() or [observation_space]))
        )
        self.keys = tuple(parts)
        flat_mean, flat_std = np.ravel(mean).astype(float), np.ravel(std).astype(float)
        if not (
            len(flat_mean) == len(flat_std) == self.features_dim
            and (flat_std > 0).all()
            and np.isfinite(flat_mean).all()
        ):
            raise ValueError(
                f"mean and std must be {self.features_dim} numbers each, with mean finite and std above 0; "
                f"got mean={flat_mean} and std={flat_std}"
            )
        for name, values in (("scale", 1 / flat_std), ("shift", -flat_mean / flat_std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, observations: Any) -> torch.Tensor:
        parts = [observations[key] for key in self.keys] if self.keys else [observations]
        return torch.cat([part.flatten(1) for part in parts], dim=1) * self.scale + self.shift


class SmallCNN(BaseFeaturesExtractor):
    """The network of the first DQN paper (Mnih et al., 2013), with a third of NatureCNN's arithmetic."""

    def __init__(self, observation_space: spaces.Space, features_dim: int = 256) -> None:
        shape = observation_space.shape
        if not (
            isinstance(observation_space, spaces.Box) and shape and len(shape) == 3 and min(shape[1:]) >= 20
        ):
            raise ValueError(
                f"{type(self).__name__} needs channel-first images of at least 20×20, not {observation_space}"
            )
        super().__init__(observation_space, checks.validate_int("features_dim", features_dim, 1))
        first, second = nn.Conv2d(shape[0], 16, 8, stride=4), nn.Conv2d(16, 32, 4, stride=2)
        self.cnn = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten())
        with torch.no_grad():
            width = self.cnn(torch.zeros(1, *shape)).shape[1]
        self.linear = nn.Sequential(nn.Linear(width, self.features_dim), nn.ReLU())

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.linear(self.cnn(observations))


class MotionCNN(SmallCNN):
    """SmallCNN on the newest frame of a stack, and on `gain` times each difference of successive frames.

    A ball of two pixels is then as strong an input as the walls are. A frame has `colors` channels.
    """

    def __init__(
        self, observation_space: spaces.Space, features_dim: int = 256, gain: float = 16, colors: int = 1
    ) -> None:
        super().__init__(observation_space, features_dim)
        self.gain = checks.validate_number("gain", gain)
        self.colors = checks.validate_int("colors", colors, 1)
        if (channels := cast(spaces.Box, observation_space).shape[0]) % colors:
            raise ValueError(
                f"observation_space has {channels} channels; expected a multiple of colors={colors}"
            )

    def compute_motion_channels(self, frames: torch.Tensor) -> torch.Tensor:
        """Return `gain` times the differences of successive `frames`, followed by the newest frame."""
        earlier, later = frames[:, : -self.colors], frames[:, self.colors :]
        # A blank frame is padding after a reset, so its difference counts as no motion.
        gain = self.gain * earlier.abs().sum(dim=(2, 3), keepdim=True).sign()
        return torch.cat([gain * (later - earlier), frames[:, -self.colors :]], dim=1)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return super().forward(self.compute_motion_channels(observations))
