"""A CNN's first layer, on rows of pixels: with oneDNN, or with sparse products if the images are similar."""

import functools
from typing import cast

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from rl_plugins.kernels.jit import JIT_ENABLED, kernel
from rl_plugins.kernels.matmul import TILE_COLUMNS
from rl_plugins.kernels.sparse_convolution import (
    SparseConvolution,
    backpropagate_sparse_convolution,
    convolve_sparse,
    count_differences,
)
from rl_plugins.policies.extractors import MotionCNN
from rl_plugins.spaces.observations import ObservationPart

# Sparse products use one thread. They are faster if the fraction of differing pixels is at most this limit,
# divided by oneDNN's thread count. A MotionCNN's limit is higher: oneDNN needs its differences precomputed.
MAX_DIFFERING_FRACTION, MOTION_FACTOR = {torch.float32: 0.1, torch.bfloat16: 0.04}, 3
MIN_SPARSE_BATCH_SIZE = 6  # The reference costs about as much as two or three images.


class FirstConvolution:
    """A CNN's first layer. It takes weights scaled for pixels in 0–255, which bfloat16 holds exactly."""

    def __init__(
        self, extractor: nn.Module, layer: nn.Conv2d, image: ObservationPart, dtype: torch.dtype
    ) -> None:
        self._layer, self._image, self._shape, self._dtype = layer, image, image.shape, dtype
        self._motion = extractor if type(extractor) is MotionCNN else None
        self._pixels = torch.empty(0)
        self._converted_obs: np.ndarray | None = None  # the rows whose pixels are in `_images`

    def forward(self, obs: np.ndarray, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        """Return ReLU(conv(obs))."""
        layer, planes, self._converted_obs = self._layer, self._get_planes(obs), None
        if not self._is_sparse_faster(planes):
            self._images, self._converted_obs = self._convert_images(planes), obs
            return functional.conv2d(self._images, weight, bias, layer.stride, layer.padding).relu_()
        base = functional.conv2d(self._make_reference(planes), weight, bias, layer.stride, layer.padding)
        out = torch.empty(len(obs), *base.shape[2:], len(weight))
        taps = np.ascontiguousarray(weight.float().numpy().reshape(len(weight), -1).T)
        convolve_sparse(self._sparse, planes, taps, _to_position_major(base)[0], out.flatten(1, 2).numpy())
        return out.permute(0, 3, 1, 2).to(self._dtype)

    def backward(
        self, obs: np.ndarray, weight: torch.Tensor, outputs: torch.Tensor, grad: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the gradients of the weight and the bias, from `grad`, which is ∂loss/∂outputs."""
        if not self._is_sparse_faster(planes := self._get_planes(obs)):
            images = self._images if self._converted_obs is obs else self._convert_images(planes)
            return self._backpropagate_dense(
                images, weight, torch.ops.aten.threshold_backward(grad, outputs, 0)
            )
        taps, base = torch.zeros(weight[0].numel(), len(weight)), torch.zeros(*grad.shape[2:], len(weight))
        arrays = (
            _to_position_major(outputs),
            _to_position_major(grad),
            taps.numpy(),
            base.flatten(0, 1).numpy(),
        )
        backpropagate_sparse_convolution(self._sparse, planes, *arrays)
        grad_base = base.permute(2, 0, 1)[None].to(self._dtype)
        grad_weight, grad_bias = self._backpropagate_dense(self._make_reference(planes), weight, grad_base)
        return grad_weight + taps.T.reshape(weight.shape), grad_bias

    @functools.cached_property
    def _sparse(self) -> SparseConvolution:
        layer, motion, (channels, height, width) = self._layer, self._motion, self._shape
        pixel_numbers = torch.arange(1, height * width + 1, dtype=torch.float64).view(1, 1, height, width)
        padding = cast(tuple[int, int], layer.padding)
        patches = functional.unfold(pixel_numbers, layer.weight.shape[2:], 1, padding, layer.stride)[0]
        motion_channel_count, gain = (channels - motion.colors, motion.gain) if motion else (0, 1)
        return SparseConvolution.from_patches(
            patches.long().numpy() - 1, self._shape, motion_channel_count, gain
        )

    def _get_planes(self, obs: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._image.get_view(obs)).reshape(len(obs), -1)

    def _is_sparse_faster(self, planes: np.ndarray) -> bool:
        """Estimate from three images whether sparse products are faster. Only the rounding depends on it."""
        if not JIT_ENABLED or len(planes) < MIN_SPARSE_BATCH_SIZE or len(self._layer.weight) % TILE_COLUMNS:
            return False
        samples = planes[1], planes[len(planes) // 2], planes[-1]
        fraction = sum(count_differences(self._sparse, x, planes[0]) for x in samples) / (3 * planes.shape[1])
        return fraction * torch.get_num_threads() <= MAX_DIFFERING_FRACTION[self._dtype] * (
            MOTION_FACTOR if self._motion else 1
        )

    def _make_reference(self, planes: np.ndarray) -> torch.Tensor:
        image = self._convert_pixels(planes[:1])
        image[:, : self._sparse.motion_channel_count] = 0
        return image

    def _convert_images(self, planes: np.ndarray) -> torch.Tensor:
        if self._motion is None:
            return self._convert_pixels(planes)
        # Slicing channels is several times faster in the channel-first layout.
        frames = torch.from_numpy(planes).unflatten(1, self._shape)
        return self._motion.compute_motion_channels(frames.to(self._dtype)).contiguous(
            memory_format=torch.channels_last
        )

    def _convert_pixels(self, planes: np.ndarray) -> torch.Tensor:
        (channels, height, width), image_count, self._converted_obs = self._shape, len(planes), None
        if len(self._pixels) < image_count:
            # torch aligns its allocations to a cache line, and NumPy does not.
            self._pixels = torch.empty((image_count, height, width, channels), dtype=self._dtype)
            self._bits = (
                self._pixels.view(image_count, -1).view(torch.uint8).numpy().view(f"u{self._dtype.itemsize}")
            )
        _interleave_channels(planes, (0,) * channels, self._bits[:image_count])
        return self._pixels[:image_count].permute(0, 3, 1, 2)

    def _backpropagate_dense(
        self, images: torch.Tensor, weight: torch.Tensor, grad: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        geometry = self._layer.stride, self._layer.padding, (1, 1), False, (0, 0), 1
        return torch.ops.aten.convolution_backward(
            grad, images, weight, [len(weight)], *geometry, (False, True, True)
        )[1:]


def _to_position_major(x: torch.Tensor) -> np.ndarray:
    """Return `x` as a float32 array of shape [image, position, filter]."""
    return x.permute(0, 2, 3, 1).float().contiguous().flatten(1, 2).numpy()


@kernel
def _interleave_channels(planes: np.ndarray, channels: tuple, bits: np.ndarray) -> None:
    """Convert channel-first bytes to the bits of channel-last floats. bfloat16 is float32's upper half.

    Only the length of `channels` is used. It is part of the tuple's type, and so a compile-time constant.
    """
    channel_count, dropped_bits = np.uint64(len(channels)), np.uint32(32 - 8 * bits.itemsize)
    area = np.uint64(bits.shape[1]) // channel_count
    for i in range(len(bits)):
        source, target = planes[i], bits[i]
        for pixel in range(area):
            for channel in range(channel_count):
                value = np.float32(source[np.uint64(channel) * area + np.uint64(pixel)])
                target[np.uint64(pixel) * channel_count + np.uint64(channel)] = (
                    np.float32(value).view(np.uint32) >> dropped_bits
                )
