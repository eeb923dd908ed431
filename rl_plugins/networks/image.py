"""The image route: `Convolutions` computes the features, and autograd runs the later layers in float32."""

import copy
from collections.abc import Callable
from typing import cast, override

import numpy as np
import torch
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import preprocess_obs

from rl_plugins.networks.convolutions import Convolutions
from rl_plugins.networks.eager import TorchBackend
from rl_plugins.networks.protocols import ActivationCache
from rl_plugins.spaces.observations import ObservationLayout


class ImageBackend(TorchBackend):
    """A Backend for `module`'s CNN extractor, followed by `head`, which maps the features to the outputs."""

    def __init__(
        self,
        module: BaseModel,
        head: Callable[..., torch.Tensor],
        layout: ObservationLayout,
        n_outputs: int,
        dtype: torch.dtype,
    ) -> None:
        self._cnn = Convolutions(module, layout, dtype)
        super().__init__(module, head, layout, n_outputs)
        # A rollout's activations for each layer, and the index of the step that this network computes.
        self._cache: list[torch.Tensor] | None = None
        self._step, self._n_steps = 0, 1

    @override
    def make_activation_cache(self, batch_size: int, n_steps: int) -> ActivationCache:
        reusing = self.make_network(batch_size)
        recomputing = self.make_trainable_network(n_steps * batch_size)
        reusing._cache, reusing._n_steps, recomputing._n_steps = [], n_steps, n_steps
        steps = [copy.copy(reusing) for _ in range(n_steps)]
        for step, network in enumerate(steps):
            network._step = step
        return ActivationCache(steps, reusing, recomputing)

    @override
    @torch.no_grad()
    def infer(self, obs: np.ndarray, out: np.ndarray) -> None:
        activations, batch_size = self._cnn.forward(obs), len(obs)
        if (cache := self._cache) is not None:
            for x in () if cache else activations:
                shape, strides = (self._n_steps * batch_size, *x.shape[1:]), (x[0].numel(), *x.stride()[1:])
                cache.append(torch.empty_strided(shape, strides, dtype=x.dtype))
            for cached, x in zip(cache, activations, strict=True):
                cached[self._step * batch_size : (self._step + 1) * batch_size] = x
        self._compute_outputs(self._join_features(activations[-1].float(), obs), out, training=False)
        self._apply_masks(obs, out)

    @override
    @torch.enable_grad()
    def forward(self, obs: np.ndarray, out: np.ndarray) -> None:
        self._obs, self._activations = obs, self._cache or self._cnn.forward(obs, self._n_steps)
        self._features = self._activations[-1].detach().float().requires_grad_()
        self._outputs = self._compute_outputs(self._join_features(self._features, obs), out, training=True)
        self._apply_masks(obs, out)

    @override
    def _backpropagate(self, grad_output: torch.Tensor) -> None:
        super()._backpropagate(grad_output)
        self._cnn.backward(self._obs, self._activations, cast(torch.Tensor, self._features.grad))
        del self._obs, self._activations, self._features

    def _join_features(self, features: torch.Tensor, obs: np.ndarray) -> torch.Tensor:
        """Return the head's input: `features` and a Dict's other parts, in CombinedExtractor's order."""
        if not self._layout.is_dict:
            # The head may work in place, and the backward pass needs the features unchanged.
            return features.clone() if features.requires_grad else features
        parts, normalize_images = [], self._module.normalize_images
        for part in self._layout.parts:
            if part is self._cnn.image:
                parts.append(features)
            else:
                values = preprocess_obs(torch.from_numpy(part.get_view(obs)), part.space, normalize_images)
                parts.append(cast(torch.Tensor, values).reshape(len(obs), -1))
        return torch.cat(parts, dim=1)
