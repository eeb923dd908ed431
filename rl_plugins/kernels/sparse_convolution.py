"""A first convolution layer that processes only the pixels in which the images of a batch differ.

A game's frames are mostly identical, and a convolution is linear. So with the first image as the reference,

    conv(x) = conv(reference) + conv(x − reference)

and the second term is a sparse matrix product, whose rows are output positions and columns the filter's taps.
A motion channel is already a difference of two frames of one image, so its reference is 0.
"""

from typing import NamedTuple

import numpy as np

from rl_plugins.kernels.activations import RELU, apply_activation
from rl_plugins.kernels.jit import helper, kernel, reshape_view
from rl_plugins.kernels.matmul import add_sparse_product


class SparseConvolution(NamedTuple):
    """The index tables and scratch space of the layer.

    Images are rows of channel-first bytes. Outputs have the shape [image, position, filter].
    """

    channel_count: int
    motion_channel_count: int  # These channels come first. Each is gain·(the next frame's channel − itself).
    gain: float
    starts: np.ndarray  # for each pixel of a channel, the index of its first entry
    positions: np.ndarray  # for each entry, an output position whose receptive field has the pixel
    taps: np.ndarray  # for each entry, the tap that covers the pixel at that position
    tap_count: int  # per channel
    differs: np.ndarray  # scratch space, for a channel's pixels, padded to whole words
    pixels: np.ndarray
    rows: np.ndarray  # scratch space, for an image's matrix
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def from_patches(
        cls, patches: np.ndarray, shape: tuple, motion_channel_count: int, gain: float
    ) -> SparseConvolution:
        """Build the tables from `patches[tap, position]`: the pixel under a tap, or −1 in the padding."""
        area, (taps, positions) = shape[1] * shape[2], np.nonzero(patches >= 0)
        order = np.argsort(pixels := patches[taps, positions], kind="stable")
        tables = np.searchsorted(pixels[order], range(area + 1)), positions[order], taps[order]
        unsigned_tables = [table.astype(np.uint32) for table in tables]
        pixel_scratch = np.zeros(-(-area // 8) * 8, np.uint8), np.zeros(area + 8, np.uint32)
        rows, columns, values = (np.zeros(shape[0] * len(taps), dtype) for dtype in ("u4", "u4", "f4"))
        sizes = shape[0], motion_channel_count, float(gain)
        return cls._make([*sizes, *unsigned_tables, len(patches), *pixel_scratch, rows, columns, values])


@kernel
def count_differences(layer: SparseConvolution, image: np.ndarray, reference: np.ndarray) -> int:
    """Return the number of pixels in which `image` differs from `reference`."""
    total = 0
    for channel in range(layer.channel_count):
        new, old, _ = _get_channel_planes(layer, image, reference, channel)
        for i in range(len(new)):
            total += new[i] != old[i]
    return total


@kernel
def convolve_sparse(
    layer: SparseConvolution, images: np.ndarray, weight: np.ndarray, base: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with ReLU(conv(images)). `weight` is [tap, filter]; `base` is conv(reference) + bias."""
    flat_base = reshape_view(base, (base.size,))
    for i in range(len(images)):
        flat = reshape_view(out[i], (base.size,))
        for j in range(len(flat)):
            flat[j] = flat_base[j]
        entry_count = _fill_difference_matrix(layer, images[i], images[0])
        add_sparse_product(layer.rows, layer.columns, layer.values[:entry_count], weight, out[i])
        apply_activation(RELU, out[i])


@kernel
def backpropagate_sparse_convolution(
    layer: SparseConvolution,
    images: np.ndarray,
    outputs: np.ndarray,
    grad: np.ndarray,
    grad_weight: np.ndarray,
    grad_base: np.ndarray,
) -> None:
    """Add to `grad_weight` and `grad_base` from `grad`, which is ∂loss/∂outputs and is overwritten."""
    total = reshape_view(grad_base, (grad_base.size,))
    for i in range(len(images)):
        y, grad_y = reshape_view(outputs[i], (len(total),)), reshape_view(grad[i], (len(total),))
        for j in range(len(total)):
            grad_y[j] *= np.float32(y[j] > 0)
            total[j] += grad_y[j]
        entry_count = _fill_difference_matrix(layer, images[i], images[0])
        add_sparse_product(layer.columns, layer.rows, layer.values[:entry_count], grad[i], grad_weight)


@helper
def _get_channel_planes(
    layer: SparseConvolution, image: np.ndarray, reference: np.ndarray, channel: int
) -> tuple:
    """Return `(new, old, factor)`, such that `channel` differs from the reference by factor·(new − old)."""
    area = len(layer.starts) - 1
    plane = image[channel * area : (channel + 1) * area]
    if channel >= layer.motion_channel_count:
        return plane, reference[channel * area : (channel + 1) * area], 1.0
    next_channel, max_value = channel + layer.channel_count - layer.motion_channel_count, np.uint8(0)
    for i in range(len(plane)):
        max_value = max(max_value, plane[i])
    return image[next_channel * area : (next_channel + 1) * area] if max_value else plane, plane, layer.gain


@helper
def _fill_difference_matrix(layer: SparseConvolution, image: np.ndarray, reference: np.ndarray) -> int:
    """Write the sparse matrix of `image` − `reference` into `layer`, and return its entry count.

    Indices are unsigned, or numba would test each for being negative.
    """
    differs, words, entry_count, one = (
        layer.differs,
        layer.differs.view(np.uint64),
        np.uint64(0),
        np.uint64(1),
    )
    for channel in range(layer.channel_count):
        new, old, factor = _get_channel_planes(layer, image, reference, channel)
        for i in range(len(new)):
            differs[i] = new[i] != old[i]
        pixel_count = np.uint64(0)
        for word in range(len(words)):
            if words[word]:
                for byte in range(8):
                    layer.pixels[pixel_count] = pixel = np.uint64(8 * word + byte)
                    pixel_count += differs[pixel]  # A branch would be mispredicted.
        for pixel in layer.pixels[:pixel_count]:
            value = np.float32(factor) * (np.float32(new[pixel]) - np.float32(old[pixel]))
            for entry in range(layer.starts[pixel], layer.starts[pixel + one]):
                layer.rows[entry_count], layer.values[entry_count] = layer.positions[entry], value
                layer.columns[entry_count] = channel * layer.tap_count + layer.taps[entry]
                entry_count += one
    return np.int64(entry_count)  # type: ignore[return-value]
