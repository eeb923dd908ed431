"""A plain CNN's forward and backward passes, on torch's kernels without autograd.

This saves memory traffic: pixels are converted once, directly into the kernels' memory layout, and the
weight-sized arrays are reused between updates.
"""

import functools
import inspect
import operator
from typing import cast

import llvmlite.binding
import numpy as np
import torch
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import nn
from torch.nn import functional

from rl_plugins.networks.first_convolution import FirstConvolution
from rl_plugins.networks.flat_optimizer import UnsupportedRouteError, validate_cpu_float32
from rl_plugins.networks.layer_tables import is_plain_flatten, validate_key_order, validate_unmodified
from rl_plugins.policies.extractors import MotionCNN
from rl_plugins.spaces.observations import ObservationLayout, ObservationPart
from rl_plugins.utils.overrides import find_overrides
from rl_plugins.utils.torch_internals import has_hook

PRECISIONS = ("auto", "float32", "bfloat16")
# The kernel that interleaves the channels is unrolled over them.
MAX_CHANNELS = 64
# The attributes that define a code object's behaviour, regardless of its docstring and argument names.
_get_instructions = operator.attrgetter("co_code", "co_names", "co_argcount", "co_kwonlyargcount")


def select_dtype(precision: str) -> torch.dtype:
    """Return the dtype for `precision`. "auto" needs native bfloat16, as emulation is slower than float32."""
    has_bfloat16 = llvmlite.binding.get_host_cpu_features().get("avx512bf16")
    return (
        torch.bfloat16 if precision == "bfloat16" or (precision == "auto" and has_bfloat16) else torch.float32
    )


class Convolutions:
    """The CNN of `owner`'s features extractor. Its weights stay float32, and each pass uses `dtype`."""

    def __init__(self, owner: BaseModel, layout: ObservationLayout, dtype: torch.dtype) -> None:
        extractor, self.image = _find_cnn(cast(nn.Module, owner.features_extractor), layout)
        self.layers, self.dtype = _read_layers(extractor, self.image), dtype
        self._first_layer = FirstConvolution(extractor, cast(nn.Conv2d, self.layers[0]), self.image, dtype)
        self._biases = [cast(torch.Tensor, layer.bias) for layer in self.layers]
        self._scale = 1 / 255 if owner.normalize_images else 1.0
        self._weights: dict[int, torch.Tensor] = {}  # the results of `_convert_weight`, by layer index
        self._source_weights: dict[int, np.ndarray] = {}  # copies of the weights that they came from

    @torch.no_grad()
    def forward(self, obs: np.ndarray, part_count: int = 1) -> list[torch.Tensor]:
        """Return each layer's output, rounded as if `obs` had been passed in `part_count` equal batches."""
        weight, bias = self._convert_weight(0), self._biases[0].to(self.dtype)
        if part_count == 1:
            activations = [self._first_layer.forward(obs, weight, bias)]
        else:
            activations = [
                torch.cat([self._first_layer.forward(x, weight, bias) for x in np.split(obs, part_count)])
            ]
        for i, layer in enumerate(self.layers[1:], 1):
            weight, bias = self._convert_weight(i), self._biases[i].to(self.dtype)
            if isinstance(layer, nn.Linear):
                z = functional.linear(activations[-1].flatten(1), weight, bias)
            else:
                z = functional.conv2d(activations[-1], weight, bias, layer.stride, layer.padding)
            activations.append(z.relu_())
        return activations

    @torch.no_grad()
    def backward(self, obs: np.ndarray, activations: list[torch.Tensor], grad: torch.Tensor) -> None:
        """Set each parameter's `grad` from ∂loss/∂features, using the weights of the latest `forward`."""
        grad = grad.to(self.dtype, copy=True)
        for i, layer in reversed(list(enumerate(self.layers))):
            x, y, weight = activations[i - 1], activations[i], self._weights[i]
            gradient, product_buffer = self._gradients[i]
            if i:
                torch.ops.aten.threshold_backward.grad_input(grad, y, 0, grad_input=grad)
            if not i:
                grad_weight, grad_bias = self._first_layer.backward(obs, weight, y, grad)
            elif isinstance(layer, nn.Linear):
                grad_weight = torch.mm(grad.T, x.flatten(1), out=product_buffer)
                grad_bias = grad.sum(0, dtype=torch.float32)
                grad = (grad @ weight).view(x.shape).contiguous(memory_format=torch.channels_last)
            else:
                geometry = layer.stride, layer.padding, (1, 1), False, (0, 0), 1
                grad, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
                    grad, x, weight, self._biases[i].shape, *geometry, (True, True, True)
                )
            gradient.copy_(grad_weight)
            layer.weight.grad = gradient if i else gradient.mul_(self._scale)
            self._biases[i].grad = grad_bias.float()

    @functools.cached_property
    def _gradients(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each layer, the weight's float32 gradient, and a buffer for it in `dtype`."""
        gradients = [torch.zeros_like(layer.weight) for layer in self.layers]
        return [(gradient, gradient.to(self.dtype)) for gradient in gradients]

    def _convert_weight(self, i: int) -> torch.Tensor:
        """Return the weight of layer `i` in `dtype`, and channels-last if it is a convolution's."""
        weight = self.layers[i].weight
        if weight.dim() == 4:
            # Reordering the weights takes several times as long as comparing them with the previous ones.
            current = weight.detach().numpy()
            if i not in self._source_weights or not np.array_equal(current, self._source_weights[i]):
                self._source_weights[i] = current.copy()
                # Scaling the first layer's weights instead of the pixels saves a pass over the images.
                scaled = weight if i else weight * self._scale
                self._weights[i] = scaled.to(self.dtype, memory_format=torch.channels_last)
        elif i not in self._weights or self.dtype == weight.dtype:
            self._weights[i] = weight.to(self.dtype)
        else:
            self._weights[i].copy_(weight)
        return self._weights[i]


def _find_cnn(extractor: nn.Module, layout: ObservationLayout) -> tuple[nn.Module, ObservationPart]:
    """Return the extractor of the only image, and that image. All other parts must only be flattened."""
    for module in extractor.modules():
        validate_unmodified(module)
    if not layout.is_dict:
        return extractor, layout.parts[0]
    if type(extractor) is not CombinedExtractor or type(parts := extractor.extractors) is not nn.ModuleDict:
        raise UnsupportedRouteError(f"the features come from a {type(extractor).__name__}")
    validate_key_order(extractor, parts, layout)
    images = [
        pair for pair in zip(parts.values(), layout.parts, strict=True) if not is_plain_flatten(pair[0])
    ]
    if len(images) != 1:
        raise UnsupportedRouteError(f"the CombinedExtractor has {len(images)} networks, not one")
    return images[0]


def _has_nature_cnn_forward(extractor: nn.Module) -> bool:
    """Return whether its `forward` is `return self.linear(self.cnn(x))`, as in SB3's custom CNN example."""
    forward = type(extractor).forward
    return (
        isinstance(extractor, BaseFeaturesExtractor)
        and find_overrides(extractor, BaseFeaturesExtractor) == {"forward"}
        and inspect.isfunction(forward)
        and _get_instructions(forward.__code__) == _get_instructions(NatureCNN.forward.__code__)
    )


def _read_layers(extractor: nn.Module, image: ObservationPart) -> list[nn.Conv2d | nn.Linear]:
    """Return the convolutions and the linear layer of `extractor`, each of which must precede a ReLU."""
    if not (type(extractor) is MotionCNN or _has_nature_cnn_forward(extractor)):
        raise UnsupportedRouteError(f"the features come from a {type(extractor).__name__}")
    if not is_image_space(image.space) or image.shape[0] > MAX_CHANNELS:
        raise UnsupportedRouteError(f"the observations are not uint8 images of up to {MAX_CHANNELS} channels")
    stacks = extractor.cnn, extractor.linear
    modules = [part for stack in stacks if type(stack) is nn.Sequential for part in stack]
    convolution_count = sum(type(module) is nn.Conv2d for module in modules)
    expected = [nn.Conv2d, nn.ReLU] * max(convolution_count, 1) + [nn.Flatten, nn.Linear, nn.ReLU]
    layers = [module for module in modules if isinstance(module, nn.Conv2d | nn.Linear)]
    has_expected_order = list(map(type, modules)) == expected and set(map(type, stacks)) == {nn.Sequential}
    # A weight that is used twice needs the sum of two gradients.
    parameter_ids = [id(p) for layer in layers for p in (layer.weight, layer.bias)]
    if not (
        has_expected_order
        and all(map(_is_supported_layer, layers))
        and len({*parameter_ids}) == len(parameter_ids)
        and is_plain_flatten(modules[-3])
    ):
        raise UnsupportedRouteError(
            f"the {type(extractor).__name__} is not a plain stack of convolutions, or has frozen weights"
        )
    validate_cpu_float32(list(extractor.parameters()))
    return layers


def _is_supported_layer(layer: nn.Conv2d | nn.Linear) -> bool:
    has_supported_geometry = type(layer) is nn.Linear or (
        (layer.dilation, layer.groups, layer.padding_mode, type(layer.padding)) == ((1, 1), 1, "zeros", tuple)
    )
    return has_supported_geometry and all(
        isinstance(p, nn.Parameter) and p.requires_grad and not has_hook(p)
        for p in (layer.weight, layer.bias)
    )
