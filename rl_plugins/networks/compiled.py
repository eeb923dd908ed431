"""The compiled route: numba kernels that operate on the memory of torch's parameters and optimiser state."""

from collections.abc import Callable

import numpy as np
import torch

from rl_plugins.kernels import dense
from rl_plugins.kernels.dense import DenseNetwork, TrainableDenseNetwork
from rl_plugins.kernels.jit import get_kernel_address
from rl_plugins.kernels.layer_norm import apply_layer_norm, backpropagate_layer_norm
from rl_plugins.kernels.matmul import MIN_MACS_FOR_BLAS, MIN_MACS_FOR_THREAD, TILE_COLUMNS
from rl_plugins.kernels.silu_gelu import apply_silu_gelu, backpropagate_silu_gelu
from rl_plugins.networks.flat_optimizer import FlatOptimizer, flatten_parameters
from rl_plugins.networks.layer_tables import LayerTables
from rl_plugins.networks.protocols import ALL_OUTPUTS, ActivationCache

# The samples in a block. Narrow layers are fastest within the L1 cache, and BLAS on large products.
NARROW_BLOCK_COLUMNS, WIDE_BLOCK_COLUMNS, BLAS_BLOCK_COLUMNS = 64, 256, 1024
WIDE_LAYER_WEIGHTS, VERY_WIDE_LAYER_WEIGHTS = 2**15, 2**19
# The largest layer's multiply-adds that amortise passing a tower to the second thread, and starting it.
MIN_MACS_FOR_SPLIT, MIN_MACS_TO_START_THREAD = 2**16, 2**24


class CompiledBackend:
    """A Backend for the network that `tables` describes. Without `optimizer`, it cannot be trained."""

    def __init__(self, tables: LayerTables, optimizer: torch.optim.Optimizer | None = None) -> None:
        self.tables, layer_counts = tables, tables.layer_counts
        self._max_layer_size = max(parameter.numel() for parameter in tables.parameters)
        # With a layer norm, two threads would share its scratch rows.
        has_two_towers = layer_counts[0] < layer_counts[-1] and dense.LAYER_NORM not in tables.layer_types
        self._critic_start = layer_counts[-2] if has_two_towers else 0
        self._uses_blas = torch.get_num_threads() > 2
        wide_columns = BLAS_BLOCK_COLUMNS if self._uses_blas else WIDE_BLOCK_COLUMNS
        is_narrow = self._max_layer_size < WIDE_LAYER_WEIGHTS
        self._max_column_count = NARROW_BLOCK_COLUMNS if is_narrow else wide_columns
        if optimizer is None:
            self.weights = flatten_parameters(tables.parameters)
        else:
            self.optimizer = FlatOptimizer(optimizer)
            self.weights = self.optimizer.struct.weights

    def make_network(self, batch_size: int, outputs: slice = ALL_OUTPUTS) -> DenseNetwork:
        return self._build_network(self._allocate_blocks(1, self._compute_column_count(batch_size)), outputs)

    def make_trainable_network(self, batch_size: int) -> TrainableDenseNetwork:
        column_count = self._compute_column_count(batch_size)
        blocks = self._allocate_blocks(-(-batch_size // column_count), column_count)
        return self._build_trainable_network(self._build_network(blocks), batch_size)

    def make_activation_cache(self, batch_size: int, n_steps: int) -> ActivationCache | None:
        column_count = self._compute_column_count(batch_size)
        # The steps' columns must be contiguous in the blocks.
        if batch_size == 1 or (batch_size % column_count and column_count % batch_size):
            return None
        if self._max_layer_size >= VERY_WIDE_LAYER_WEIGHTS and column_count < WIDE_BLOCK_COLUMNS:
            return None  # Summing the small blocks' gradients would cost more than the cache saves.
        network = self._build_network(
            self._allocate_blocks(-(-n_steps * batch_size // column_count), column_count)
        )
        steps = []
        for start in range(0, n_steps * batch_size, batch_size):
            blocks = network.activations[start // column_count : -(-(start + batch_size) // column_count)]
            steps.append(network._replace(activations=blocks, first_column=start % column_count))
        recomputing = self._build_trainable_network(network, n_steps * batch_size)
        reusing = recomputing._replace(network=network._replace(layers=network.layers[:0]))
        return ActivationCache(steps, reusing, recomputing)

    def is_second_thread_useful(self, batch_size: int, n_passes: int) -> bool:
        column_count = self._compute_column_count(batch_size)
        if n_passes * max(batch_size, column_count) * self._max_layer_size < MIN_MACS_TO_START_THREAD:
            return False
        return self._is_split(column_count) or self._has_tiled_product(column_count, MIN_MACS_FOR_THREAD)

    def _is_split(self, column_count: int) -> bool:
        """Return whether the actor's and the critic's layers are large enough to run on separate threads."""
        return self._critic_start > 0 and self._has_tiled_product(column_count, MIN_MACS_FOR_SPLIT)

    def _has_tiled_product(self, column_count: int, min_mac_count: int) -> bool:
        """Return whether the largest layer's product has `min_mac_count` multiply-adds and avoids BLAS.

        BLAS has threads of its own.
        """
        mac_count = column_count * self._max_layer_size
        goes_to_blas = self._uses_blas and mac_count >= MIN_MACS_FOR_BLAS
        return column_count > 1 and mac_count >= min_mac_count and not goes_to_blas

    def _build_network(self, blocks: np.ndarray, outputs: slice = ALL_OUTPUTS) -> DenseNetwork:
        """Create a network on the activation `blocks`, with only the layers that `outputs` depend on."""
        tables, layer_counts = self.tables, self.tables.layer_counts
        start, stop, _ = outputs.indices(len(layer_counts))
        is_split = stop - start == len(layer_counts) and self._is_split(blocks.shape[2])
        x, w = blocks[0], self.weights  # example arguments
        network = DenseNetwork(
            weights=self.weights,
            layers=tables.layers[layer_counts[start - 1] if start else 0 : layer_counts[stop - 1]],
            inputs=tables.inputs,
            scale=tables.scale,
            shift=tables.shift,
            activations=blocks,
            first_output=tables.first_output + start,
            n_outputs=stop - start,
            obs_width=tables.layout.width,
            n_masks=0 if start else tables.layout.n_masks,
            mask_offset=tables.layout.mask_offset,
            split=self._critic_start if is_split else 0,
            uses_blas=self._uses_blas,
            apply_layer_norm=self._get_address_if_used(dense.LAYER_NORM, apply_layer_norm, w, w, x, x, x),
            apply_silu_gelu=self._get_address_if_used(dense.SILU_GELU, apply_silu_gelu, 0, x, x),
        )
        return network._replace(
            encode=get_kernel_address(dense.encode_observations, network, x),
            run_forward=get_kernel_address(dense.run_layers_forward, network, 0, 0),
        )

    def _build_trainable_network(self, network: DenseNetwork, batch_size: int) -> TrainableDenseNetwork:
        block_count, _, column_count = network.activations.shape
        grads = (
            np.zeros((block_count, network.n_outputs, column_count), np.float32),
            self._allocate_blocks(2, column_count),
        )
        x, w = grads[1][0], np.empty_like(self.weights)
        layer_norm = self._get_address_if_used(dense.LAYER_NORM, backpropagate_layer_norm, w, x, x, w, x, x)
        silu_gelu = self._get_address_if_used(dense.SILU_GELU, backpropagate_silu_gelu, 0, x, x, x)
        layers, optimizer = self.tables.layers, self.optimizer.struct
        trainable = TrainableDenseNetwork(
            network, layers, batch_size, *grads, w, optimizer, layer_norm, silu_gelu
        )
        return trainable._replace(run_backward=get_kernel_address(dense.run_layers_backward, trainable, 0, 0))

    def _get_address_if_used(
        self, layer_type: int, function: Callable[..., None], *example_args: object
    ) -> dense.KernelAddress:
        return get_kernel_address(function, *example_args) if layer_type in self.tables.layer_types else 0

    def _compute_column_count(self, batch_size: int) -> int:
        """Return the samples per block: a whole number of tiles, with `batch_size` divided about equally."""
        block_count = -(-batch_size // self._max_column_count)
        return 1 if batch_size == 1 else -(-batch_size // (block_count * TILE_COLUMNS)) * TILE_COLUMNS

    def _allocate_blocks(self, block_count: int, column_count: int) -> np.ndarray:
        """Return zeroed blocks that are aligned to a cache line, so that no vector load spans two."""
        size = block_count * (self.tables.first_output + len(self.tables.layer_counts)) * column_count
        padded = np.zeros(size + 16, dtype=np.float32)
        return padded[-padded.ctypes.data % 64 // 4 :][:size].reshape(block_count, -1, column_count)
