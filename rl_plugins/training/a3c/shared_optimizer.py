"""Weights and optimiser statistics that several workers update without locks (Recht et al., 2011)."""

import math
from collections.abc import Buffer, Callable, Sequence

import numpy as np

from rl_plugins.kernels.jit import bind
from rl_plugins.kernels.optimizers import Optimizer, step_optimizer
from rl_plugins.networks.flat_optimizer import FlatOptimizer

CACHE_LINE = 64


class SharedWeights:
    """A FlatOptimizer's `state` on `memory`. Its version is the number of updates made so far."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], n_workers: int, memory: Buffer) -> None:
        # One counter for each worker, since concurrent increments of one could be lost.
        self._counts = np.frombuffer(memory, np.int64, n_workers)
        offsets = _compute_offsets(shapes, n_workers)
        self._state = [
            np.frombuffer(memory, np.float32, math.prod(shape), offset).reshape(shape)
            for shape, offset in zip(shapes, offsets, strict=False)
        ]
        self._step: Callable[[Optimizer], float] | None = None
        self._squares = np.zeros(2)

    @staticmethod
    def count_bytes(shapes: Sequence[tuple[int, ...]], n_workers: int) -> int:
        return _compute_offsets(shapes, n_workers)[-1]

    def get_state(self) -> list[np.ndarray]:
        return self._state

    def write_state(self, state: Sequence[np.ndarray]) -> None:
        for array, values in zip(self._state, state, strict=True):
            array[:] = values

    def get_weights(self) -> tuple[np.ndarray, int]:
        """Return the weights and their version."""
        return self._state[0], sum(self._counts.tolist())

    def apply_gradient(
        self, worker: int, gradient: np.ndarray, settings: np.ndarray
    ) -> tuple[np.ndarray, int]:
        """Take an optimiser step. Return the weights and the version after it."""
        weights, moments, steps = self._state
        optimizer = Optimizer(weights, moments, steps, gradient, settings, self._squares)
        self._step = self._step or bind(step_optimizer, example_args=(optimizer,))
        self._step(optimizer)
        self._counts[worker] += 1
        return self.get_weights()


class SharedOptimizer:
    """A worker's interface to the SharedWeights. `local` has the worker's own weights and gradient."""

    def __init__(self, shared: SharedWeights, local: FlatOptimizer, worker: int, n_workers: int) -> None:
        self._shared, self._local, self._worker = shared, local.struct, worker
        # Two workers that began at the same weight would contend for every cache line, which is seven times
        # slower. A multiple of 64 leaves each weight in the same vector lane, and so its rounding the same.
        local.first_weight_index = len(local.struct.weights) * worker // n_workers // 64 * 64
        self._version, self._staleness = 0, list[int]()
        self._latest: tuple[np.ndarray, int] | None = None

    def copy_weights(self) -> None:
        """Copy θ′ ← θ. The last step returned θ, which on Ray saves a round trip."""
        self._local.weights[:], self._version = self._latest or self._shared.get_weights()

    def step(self) -> None:
        self._latest = self._shared.apply_gradient(self._worker, self._local.gradient, self._local.settings)
        self._staleness.append(self._latest[1] - self._version - 1)

    def take_staleness(self) -> list[int]:
        """Return, for each update of the task, how many others came between its copy and its step."""
        staleness, self._staleness, self._latest = self._staleness, [], None
        return staleness


def _compute_offsets(shapes: Sequence[tuple[int, ...]], n_workers: int) -> list[int]:
    sizes = [8 * n_workers, *(4 * math.prod(shape) for shape in shapes)]
    return np.cumsum([-(-size // CACHE_LINE) * CACHE_LINE for size in sizes]).tolist()
