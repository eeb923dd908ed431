"""Forward and backward passes through stacks of dense layers.

`weights` holds every layer's matrix and bias. The activations are stored in blocks that each fit in the CPU
cache. A block has SCRATCH_ROWS rows of scratch space, then one row for each unit of the network, inputs first
and outputs last. It has one column for each sample: with the batch along the vector registers, a layer of two
units is as efficient as a wide one. Two tables describe the network:

    layers[l] = first input unit, input count, first output unit, output count, first weight, activation, type
    inputs[i] = encoding, offset in the observation row, unit count, bytes per integer, sign bit

Several layers may read the network's inputs, but any other unit has a single reader. So an actor's and a
critic's layers are independent, and two threads can run them.

A layer with no inputs outputs its bias. A LAYER_NORM layer has a gain vector instead of the matrix. A
SILU_GELU layer has no weights, and its activation selects the function. A LOOKUP layer is a DENSE layer on
one-hot inputs, which reads the category index instead of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rl_plugins.kernels.activations import ONE, ZERO, apply_activation, backpropagate_activation
from rl_plugins.kernels.jit import call_address, helper, kernel, reshape_view, struct_with_methods
from rl_plugins.kernels.layer_norm import SCRATCH_ROWS
from rl_plugins.kernels.masks import apply_masks
from rl_plugins.kernels.matmul import multiply_column, multiply_matrices, multiply_transposed
from rl_plugins.kernels.optimizers import Optimizer, step_optimizer
from rl_plugins.kernels.threads import make_fork_join

FLOATS, ONE_HOT, CATEGORY_INDEX, INTEGERS, PIXELS = range(5)  # input encodings
DENSE, LAYER_NORM, SILU_GELU, LOOKUP = range(4)  # layer types
# A result of `get_kernel_address`, which is the Python function if the JIT is disabled.
type KernelAddress = int | Callable[..., None]


@struct_with_methods
class DenseNetwork(NamedTuple):
    """The compiled route's `Network`."""

    weights: np.ndarray
    layers: np.ndarray
    inputs: np.ndarray
    scale: np.ndarray  # for each input unit
    shift: np.ndarray
    activations: np.ndarray  # [block, unit, sample]
    first_output: int
    n_outputs: int
    obs_width: int
    n_masks: int  # the number of outputs that an observation's action mask applies to
    mask_offset: int
    split: int  # The second thread may run `layers[:split]`.
    uses_blas: bool  # for large matrix products
    # A kernel that the network does not use is never compiled, and has the address 0.
    apply_layer_norm: KernelAddress
    apply_silu_gelu: KernelAddress
    encode: KernelAddress = 0
    run_forward: KernelAddress = 0
    first_column: int = 0  # of the batch in its block, which earlier steps of a rollout may share

    def infer(self, obs: np.ndarray, out: np.ndarray) -> None:
        _run_forward_pass(self, obs, out)


@struct_with_methods
class TrainableDenseNetwork(NamedTuple):
    """The compiled route's `TrainableNetwork`. The blocks of its `network` hold a whole batch."""

    network: DenseNetwork
    layers: np.ndarray  # all layers, even if the forward pass reuses cached activations and runs none
    batch_size: int
    grad_outputs: np.ndarray  # [block, output, sample]
    grad_activations: np.ndarray  # one block for each thread
    block_gradient: np.ndarray
    optimizer: Optimizer
    backpropagate_layer_norm: KernelAddress
    backpropagate_silu_gelu: KernelAddress
    run_backward: KernelAddress = 0

    def infer(self, obs: np.ndarray, out: np.ndarray) -> None:
        _run_forward_pass(self.network, obs, out)

    def forward(self, obs: np.ndarray, out: np.ndarray) -> None:
        _run_forward_pass(self.network, obs, out)

    def backward(self, grad_output: np.ndarray) -> None:
        _run_backward_pass(self, grad_output)

    def step(self) -> float:
        return step_optimizer(self.optimizer)


@kernel
def _run_forward_pass(network: DenseNetwork, obs: np.ndarray, out: np.ndarray) -> None:
    if obs.shape[1] != network.obs_width or len(out) != len(obs) or out.shape[1] != network.n_outputs:
        raise ValueError("obs must be a batch's observation rows, and out must have shape [sample, output]")
    blocks, column_count = network.activations, network.activations.shape[2]
    for start in range(0, len(obs), column_count):
        block, out_rows = start // column_count % len(blocks), out[start : start + column_count]
        if block == 0:
            call_address(network.encode, (network, obs[start : start + len(blocks) * column_count]))
            # A network that reuses cached activations has no layers, and so no task for the second thread.
            address, split = network.run_forward, min(network.split, len(network.layers))
            _run_layer_ranges(
                split > 0, (address, network, split, len(network.layers)), (address, network, 0, split)
            )
        for sample in range(len(out_rows)):
            for i in range(out_rows.shape[1]):
                out_rows[sample, i] = blocks[block, network.first_output + i, network.first_column + sample]
    if network.n_masks:
        apply_masks(obs, network.mask_offset, network.n_masks, out)


@kernel
def _run_backward_pass(trainable: TrainableDenseNetwork, grad_output: np.ndarray) -> None:
    blocks, column_count = trainable.grad_outputs, trainable.grad_outputs.shape[2]
    if len(grad_output) != trainable.batch_size or grad_output.shape[1] != blocks.shape[1]:
        raise ValueError("grad_output must have the shape of the outputs, [sample, output]")
    for block in range(len(blocks)):
        grad_rows = grad_output[block * column_count : (block + 1) * column_count]
        for i in range(blocks.shape[1]):
            for sample in range(column_count):  # Padding columns get a zero gradient.
                blocks[block, i, sample] = grad_rows[sample, i] if sample < len(grad_rows) else ZERO
    address, split = trainable.run_backward, trainable.network.split
    _run_layer_ranges(
        split > 0, (address, trainable, split, len(trainable.layers)), (address, trainable, 0, split)
    )


@helper
def _run_layers(
    address: KernelAddress, network: DenseNetwork | TrainableDenseNetwork, start: int, stop: int
) -> None:
    if start < stop:
        call_address(address, (network, start, stop))


_run_layer_ranges = make_fork_join(_run_layers)


@kernel
def run_layers_forward(network: DenseNetwork, start: int, stop: int) -> None:
    """Compute the activations of `network.layers[start:stop]` in every block."""
    weights, layers = network.weights, network.layers[start:stop]
    for block in range(len(network.activations)):
        units = network.activations[block]
        for x_start, x_size, y_start, y_size, weight_start, activation, layer_type in layers:
            x, y = units[x_start : x_start + x_size], units[y_start : y_start + y_size]
            if layer_type == SILU_GELU:
                call_address(network.apply_silu_gelu, (activation, x, y))
                continue
            bias_start = weight_start + y_size * (1 if layer_type == LAYER_NORM else x_size)
            weight, bias = weights[weight_start:bias_start], weights[bias_start : bias_start + y_size]
            if layer_type == LAYER_NORM:
                call_address(network.apply_layer_norm, (weight, bias, x, y, units[:SCRATCH_ROWS]))
            elif layer_type == LOOKUP:
                for i in range(y_size):
                    for sample in range(y.shape[1]):
                        y[i, sample] = weight[i * x_size + int(x[0, sample])] + bias[i]
            elif y.shape[1] == 1:
                multiply_column(reshape_view(weight, (y_size, x_size)), x, y, bias)
            else:
                multiply_matrices(reshape_view(weight, (y_size, x_size)), x, y, bias, network.uses_blas)
            apply_activation(activation, y)


@kernel
def run_layers_backward(trainable: TrainableDenseNetwork, start: int, stop: int) -> None:
    """Write ∂loss/∂weights of `layers[start:stop]` into the optimiser's gradient, from `grad_outputs`."""
    network, total_gradient = trainable.network, trainable.optimizer.gradient
    grad, uses_blas = trainable.grad_activations[min(start, 1)], network.uses_blas
    for block in range(len(network.activations)):
        units, gradient = network.activations[block], trainable.block_gradient if block else total_gradient
        for i in range(network.n_outputs):
            for sample in range(grad.shape[1]):
                grad[network.first_output + i, sample] = trainable.grad_outputs[block, i, sample]
        for layer in range(stop - 1, start - 1, -1):
            x_start, x_size, y_start, y_size, weight_start, activation, layer_type = trainable.layers[layer]
            x, grad_x = units[x_start : x_start + x_size], grad[x_start : x_start + x_size]
            y, grad_y = units[y_start : y_start + y_size], grad[y_start : y_start + y_size]
            if layer_type == SILU_GELU:
                call_address(trainable.backpropagate_silu_gelu, (activation, x, grad_y, grad_x))
                continue
            bias_start = weight_start + y_size * (1 if layer_type == LAYER_NORM else x_size)
            backpropagate_activation(activation, y, grad_y)
            _sum_rows(grad_y, gradient[bias_start : bias_start + y_size])
            weight, grad_weight = network.weights[weight_start:bias_start], gradient[weight_start:bias_start]
            if layer_type == LAYER_NORM:
                scratch = grad[:SCRATCH_ROWS]
                call_address(
                    trainable.backpropagate_layer_norm, (weight, x, grad_y, grad_weight, grad_x, scratch)
                )
            elif layer_type == LOOKUP:
                grad_weight.fill(0)
                for i in range(y_size):
                    for sample in range(y.shape[1]):
                        grad_weight[i * x_size + int(x[0, sample])] += grad_y[i, sample]
            elif x_size:
                multiply_transposed(grad_y, x, reshape_view(grad_weight, (y_size, x_size)), grad_x, uses_blas)
                if x_start > SCRATCH_ROWS:
                    multiply_matrices(
                        reshape_view(weight, (y_size, x_size)).T, grad_y, grad_x, None, uses_blas
                    )
            if block:
                _add_in_place(
                    gradient[weight_start : bias_start + y_size],
                    total_gradient[weight_start : bias_start + y_size],
                )


@kernel
def encode_observations(network: DenseNetwork, batch: np.ndarray) -> None:
    """Write `batch` to the input units as SB3 preprocesses it: categories one-hot, and pixels in [0, 1]."""
    column_count = network.activations.shape[2]
    for start in range(0, len(batch), column_count):
        obs = batch[start : start + column_count]
        inputs = network.activations[start // column_count][SCRATCH_ROWS:]
        columns, first_input = slice(network.first_column, network.first_column + len(obs)), 0
        for encoding, offset, size, itemsize, sign_bit in network.inputs:
            if encoding == FLOATS:
                for i in range(size):
                    x = inputs[first_input + i][columns]
                    scale, shift = network.scale[first_input + i], network.shift[first_input + i]
                    for sample in range(len(obs)):
                        x[sample] = obs[sample, offset + i] * scale + shift
            elif encoding in (INTEGERS, PIXELS):
                obs_bytes, divisor = obs.view(np.uint8), np.float32(255 if encoding == PIXELS else 1)
                for i in range(size):
                    x = inputs[first_input + i][columns]
                    scale, shift = network.scale[first_input + i], network.shift[first_input + i]
                    byte_index = offset + i * itemsize
                    for sample in range(len(obs)):
                        high_byte = np.int64(obs_bytes[sample, byte_index + 1]) if itemsize == 2 else 0
                        bits = np.int64(obs_bytes[sample, byte_index]) + 256 * high_byte
                        x[sample] = np.float32((bits ^ sign_bit) - sign_bit) / divisor * scale + shift
            else:
                for i in range(size if encoding == ONE_HOT else 0):
                    inputs[first_input + i][columns].fill(0)
                for sample in range(len(obs)):
                    category = obs[sample, offset]
                    if not 0 <= category < size:
                        raise ValueError("an observation is outside its space")
                    unit, value = (int(category), ONE) if encoding == ONE_HOT else (0, category)
                    inputs[first_input + unit][columns][sample] = value
            first_input += size


@helper
def _add_in_place(x: np.ndarray, total: np.ndarray) -> None:
    for i in range(len(total)):
        total[i] += x[i]


@helper
def _sum_rows(y: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(y)):
        total = ZERO
        for sample in range(y.shape[1]):
            total += y[i, sample]
        out[i] = total
