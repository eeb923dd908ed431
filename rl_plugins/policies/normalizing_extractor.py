"""The features extractor that carries a model's observation statistics into SB3, for `to_sb3`."""

from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


class Standardize(nn.Module):
    """Computes clip((x − mean) / std) in float32.

    `mean_residual` holds what float32 rounds off the mean, which matters where the mean is far above the std.
    """

    mean: torch.Tensor
    mean_residual: torch.Tensor
    std: torch.Tensor
    clip: torch.Tensor

    def __init__(self, mean: np.ndarray, std: np.ndarray, clip: np.ndarray) -> None:
        super().__init__()
        buffers = {"mean": mean, "mean_residual": mean - mean.astype(np.float32), "std": std, "clip": clip}
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ((x - self.mean - self.mean_residual) / self.std).clamp(-self.clip, self.clip)


class NormalizingExtractor(BaseFeaturesExtractor):
    """Standardises the parts of an observation named by `keys`, and then runs an `extractor_class`.

    The key of a bare Box is None. The statistics are buffers, and do not change in training.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        keys: list[str | None],
        extractor_class: type[BaseFeaturesExtractor],
        extractor_kwargs: dict[str, Any],
    ) -> None:
        extractor = extractor_class(observation_space, **extractor_kwargs)
        super().__init__(observation_space, extractor.features_dim)
        is_dict = isinstance(observation_space, spaces.Dict)
        parts = cast(
            dict[str | None, spaces.Box], observation_space if is_dict else {None: observation_space}
        )
        self.keys, self.extractor = keys, extractor
        self.transforms = nn.ModuleList(
            Standardize(*(np.full(parts[key].shape, value) for value in (0.0, 1.0, np.inf))) for key in keys
        )

    def forward(self, observations: Any) -> torch.Tensor:
        if not isinstance(observations, dict):
            return self.extractor(self.transforms[0](observations))
        parts = {
            key: transform(observations[key])
            for key, transform in zip(self.keys, self.transforms, strict=True)
        }
        return self.extractor(observations | parts)
