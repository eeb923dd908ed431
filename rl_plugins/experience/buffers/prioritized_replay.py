"""Prioritised replay (Schaul et al., 2016), the proportional form:

    P(i) ∝ (|δᵢ| + ε)^α        wᵢ = (N·P(i))^−β / the batch's largest

The priorities are the leaves of a tree in which node k holds the sum of nodes 2k and 2k + 1.
"""

import functools
from collections.abc import Callable
from typing import Any, override

import numpy as np

from rl_plugins.experience.batch import Batch
from rl_plugins.experience.buffers.frames import FrameStore
from rl_plugins.experience.buffers.replay_buffer import EMPTY_BUFFER_MESSAGE, ReplayBuffer
from rl_plugins.kernels.jit import bind, helper, kernel
from rl_plugins.kernels.rng import sample_uniform
from rl_plugins.spaces.observations import ObservationLayout

EPSILON = 1e-6


class PrioritizedReplayBuffer(ReplayBuffer):
    """A replay buffer that samples by priority. A new transition gets the maximum priority so far."""

    def __init__(
        self,
        layout: ObservationLayout,
        capacity: int,
        n_actions: int,
        frames: FrameStore | None = None,
        *,
        alpha: float,
        beta: float,
    ) -> None:
        super().__init__(layout, capacity, n_actions, frames)
        self.alpha, self.beta = alpha, beta
        self.tree = np.zeros(2 * self.capacity)
        self._max_priority, self._current_beta = np.ones(1), np.full(1, beta)

    def update_priorities(self, batch: Batch) -> None:
        self._update_from_batch(batch)

    def anneal_beta(self, progress_remaining: float) -> None:
        """Move β linearly from `beta` to 1 as `progress_remaining` goes from 1 to 0."""
        self._current_beta[0] = 1 - (1 - self.beta) * progress_remaining

    def clear(self) -> None:
        self._set_leading_priorities(np.zeros(len(self)))
        super().clear()
        self._max_priority[0] = 1

    def state_dict(self) -> dict[str, Any]:
        priorities = self.tree[self.capacity : self.capacity + len(self)]
        return super().state_dict() | {
            "priorities": priorities,
            "largest_priority": self._max_priority.item(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A replay saved without priorities starts with equal ones.
        state = {"priorities": np.ones(len(state["rows"])), "largest_priority": 1.0, **state}
        priorities, max_priority = state["priorities"], float(state["largest_priority"])
        is_valid = ((priorities > 0) & (priorities <= max_priority)).all() and 0 < max_priority < np.inf
        if not is_valid or priorities.shape != (len(state["rows"]),):
            raise ValueError(
                f"priorities has shape {priorities.shape} and largest_priority is {max_priority}; expected "
                f"{len(state['rows'])} positive priorities, none above a finite largest_priority"
            )
        super().load_state_dict(state)
        self._max_priority[0] = max_priority

    def _copy_from_state(self, state: dict[str, Any], order: slice | np.ndarray) -> None:
        super()._copy_from_state(state, order)
        self._set_leading_priorities(state["priorities"][order])

    def _set_leading_priorities(self, priorities: np.ndarray) -> None:
        """Set the first `len(priorities)` leaves and their sums. Untouched nodes take no physical memory."""
        self.tree[self.capacity : self.capacity + len(priorities)] = priorities
        _rebuild_sums(self.tree, self.capacity, self.capacity + len(priorities) - 1)

    @override
    def _bind_add(self, rows: np.ndarray, valid: np.ndarray, stream: str) -> Callable[[], object]:
        add = super()._bind_add(rows, valid, stream)
        prioritize = bind(_set_newest_priorities, self.tree, self._added_count, valid, self._max_priority)
        return lambda: (add(), prioritize())

    @functools.cached_property
    def _sample_slots(self) -> Callable[[np.ndarray, Batch], None]:
        return bind(
            _sample_by_priority, self.tree, self._current_beta, example_args=self._make_example_args()
        )

    @functools.cached_property
    def _update_from_batch(self) -> Callable[[Batch], None]:
        return bind(
            _set_td_priorities,
            self.tree,
            self.alpha,
            self._max_priority,
            example_args=self._make_example_args()[1:],
        )


@helper
def _set_priority(tree: np.ndarray, slot: int, priority: float) -> None:
    node = len(tree) // 2 + slot
    # Sums are recomputed, never incremented, so rounding errors cannot accumulate.
    while node > 1:
        tree[node] = priority
        priority += tree[node ^ 1]
        node >>= 1
    tree[1] = priority


@kernel
def _set_newest_priorities(
    tree: np.ndarray, added_count: np.ndarray, valid: np.ndarray, max_priority: np.ndarray
) -> None:
    step_index = added_count[0]
    for is_stored in valid:
        if is_stored:
            step_index -= 1
            _set_priority(tree, step_index % (len(tree) // 2), max_priority[0])


@kernel
def _set_td_priorities(tree: np.ndarray, alpha: float, max_priority: np.ndarray, batch: Batch) -> None:
    for i, slot in enumerate(batch.slot):
        priority = (abs(batch.td_error[i]) + EPSILON) ** alpha
        _set_priority(tree, slot, priority)
        max_priority[0] = max(max_priority[0], priority)


@kernel
def _rebuild_sums(tree: np.ndarray, first: int, last: int) -> None:
    """Recompute the ancestors of the nodes from `first` to `last`."""
    while last > 1:
        first, last = max(first // 2, 1), last // 2
        for node in range(last, first - 1, -1):
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel
def _sample_by_priority(tree: np.ndarray, beta: np.ndarray, rng: np.ndarray, out: Batch) -> None:
    """Fill `out.slot` and `out.weight`, with one sample from each equal share of the total priority."""
    # `last_slot` is filled later, so its memory serves as scratch space here.
    index, weight, draws = out.slot, out.weight, out.last_slot.view(np.float64)
    capacity, sample_count = len(tree) // 2, len(index)
    if not tree[1]:
        raise ValueError(EMPTY_BUFFER_MESSAGE)
    for i in range(sample_count):
        index[i], draws[i] = 1, (i + sample_uniform(rng)) / sample_count * tree[1]
    # All samples descend one level together, so that their cache misses overlap.
    is_descending = True
    while is_descending:
        is_descending = False
        for i in range(sample_count):
            left = 2 * index[i]
            if left < len(tree):
                # Rounding must not lead into an empty part of the tree.
                goes_right = (draws[i] >= tree[left]) & (tree[left + 1] > 0)
                index[i], draws[i], is_descending = (
                    left + goes_right,
                    draws[i] - goes_right * tree[left],
                    True,
                )
    min_priority = np.inf
    for i in range(sample_count):
        min_priority = min(min_priority, tree[index[i]])
    for i in range(sample_count):
        weight[i] = (min_priority / tree[index[i]]) ** beta[0]
        index[i] -= capacity
