"""Updates on a finished rollout: one on all of its steps, or epochs of minibatches."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rl_plugins.experience.buffers.rollout_buffer import RolloutBuffer
from rl_plugins.kernels.jit import bind, get_compiled_call, require_compiled_call
from rl_plugins.kernels.rng import shuffle
from rl_plugins.networks.actor_critic import ActorCriticRoute
from rl_plugins.networks.flat_optimizer import FlatOptimizer
from rl_plugins.networks.protocols import ActorCritic
from rl_plugins.training.on_policy.batch import RolloutBatch, gather_minibatch, make_rollout_batch
from rl_plugins.training.on_policy.compiled_loop import run_minibatches
from rl_plugins.training.on_policy.rollout_collector import RolloutCollector
from rl_plugins.training.updates import MAX_CACHED_ROWS, Metrics, Updater
from rl_plugins.utils import interrupts
from rl_plugins.utils.staleness import Cache

MAX_MINIBATCH_LOOP_WORK = 2**30  # samples times weights in one `run_minibatches`, for which Ctrl-C waits
MAX_MINIBATCH_SIZES = 3  # With next-step autoreset, the size of an epoch's last minibatch varies.

# A subclass's own `update` method.
type UpdateOverride = Callable[[ActorCritic, RolloutBatch], Sequence[float] | None]


class WholeBatch(NamedTuple):
    batch: RolloutBatch  # views of the rollout buffer
    reusing: ActorCritic  # Its forward pass reuses the activations of acting, if those were kept.
    recomputing: ActorCritic


class Minibatch(NamedTuple):
    batch: RolloutBatch
    actor_critic: ActorCritic
    gather: Callable[[np.ndarray], None]  # It copies the steps at these indices into `batch`.


class RolloutTrainer:
    """The networks and the batches for updates from one rollout buffer, on one route."""

    def __init__(
        self,
        route: ActorCriticRoute,
        updater: Updater,
        buffer: RolloutBuffer,
        rollout_collector: RolloutCollector,
        rng: np.ndarray,
    ) -> None:
        self.route, self.updater, self.buffer, self.rollout_collector = (
            route,
            updater,
            buffer,
            rollout_collector,
        )
        self._rng, self._steps = rng, buffer.steps
        self._whole_batches: dict[int, WholeBatch] = {}  # by the rollout's length
        self._minibatches: dict[int, Minibatch] = {}  # by size
        self._cache = Cache()

    def update_on_rollout(self, override: UpdateOverride | None, log_keys: Sequence[str]) -> Metrics | None:
        """Make one update on all steps. Return None if `override` took no gradient step."""
        batch, reusing, recomputing = self.get_whole_batch(self.buffer.pos)
        actor_critic = reusing if self.buffer.activations_valid else recomputing
        with self.route.use_second_thread(len(batch.obs)):
            if override:
                values = override(actor_critic, batch)
                return dict(zip(log_keys, values, strict=True)) if values else None
            self.updater.bind_update(len(batch.obs), actor_critic, batch)()
        return self.updater.get_metrics()

    @contextlib.contextmanager
    def open_epochs(
        self, override: UpdateOverride | None, n_epochs: int, batch_size: int | None
    ) -> Iterator[Callable[[str, float], np.ndarray]]:
        """Yield `run_epoch(stop_metric, stop_limit)`, which shuffles the steps and updates on each minibatch.

        That returns a record of metrics for each update, and stops once `stop_metric` exceeds `stop_limit`.
        """
        indices = np.flatnonzero(self.get_steps()["valid"])
        size, dtype = min(batch_size or len(indices), len(indices)), self.updater.metrics.dtype

        def run_epoch(stop_metric: str, stop_limit: float) -> np.ndarray:
            shuffle(indices, self._rng)
            column, done_count = (dtype.names or ()).index(stop_metric), 0
            rows = np.zeros((math.ceil(len(indices) / size), len(dtype)))
            while done_count < len(rows) and not (done_count and rows[done_count - 1, column] > stop_limit):
                rest = indices[done_count * size :]
                done_count += self._run_minibatches(
                    override, rest, size, column, stop_limit, rows[done_count:]
                )
                interrupts.deliver_signals()
            return rows[:done_count].view(dtype)[:, 0]

        with self.route.use_second_thread(size, n_epochs * len(indices) // size):
            yield run_epoch

    def get_steps(self) -> np.ndarray:
        """Return a flat view of the rollout's records."""
        return self.buffer.steps[: self.buffer.pos].reshape(-1)

    def get_whole_batch(self, length: int) -> WholeBatch:
        """Return the batch and the networks for the first `length` steps of each env."""
        if self._steps is not self.buffer.steps:
            self._drop_batches()
        if (whole := self._whole_batches.get(length)) is None:
            if sum(self._whole_batches) * self.buffer.n_envs > MAX_CACHED_ROWS:
                self._whole_batches.clear()
            obs, actions = self.buffer.get_flat_views(slice(length))
            reusing, recomputing = (
                self.rollout_collector.sampler.reusing,
                self.rollout_collector.sampler.recomputing,
            )
            if length != self.rollout_collector.reuse_steps or reusing is None or recomputing is None:
                reusing = recomputing = self.route.make_actor_critic(len(obs))
            batch = make_rollout_batch(obs, actions, self.buffer.steps[:length].reshape(-1))
            whole = self._whole_batches[length] = WholeBatch(batch, reusing, recomputing)
        return whole

    def _run_minibatches(
        self,
        override: UpdateOverride | None,
        indices: np.ndarray,
        size: int,
        stop_column: int,
        stop_limit: float,
        out: np.ndarray,
    ) -> int:
        """Update on the next minibatch of `indices`, or on several if compiled. Return their number."""
        batch, actor_critic, gather = self._get_minibatch(indices[:size])
        if override:
            gather(indices[:size])
            out[0] = override(actor_critic, batch)
            return 1
        update = self.updater.bind_update(len(batch.obs), actor_critic, batch)
        if self.route.name == "compiled" and isinstance(optimizer := self.route.optimizer, FlatOptimizer):
            count = min(len(indices), MAX_MINIBATCH_LOOP_WORK // len(optimizer.struct.weights)) // size
            if count > 1 and (compiled := get_compiled_call(update)):
                loop = self._cache(_bind_minibatch_loop, self.updater, gather, update, compiled.address)
                return loop(indices[: count * size].reshape(count, size), stop_column, float(stop_limit), out)
        gather(indices[:size])
        update()
        out[0] = self.updater.metric_values
        return 1

    def _get_minibatch(self, indices: np.ndarray) -> Minibatch:
        if self._steps is not self.buffer.steps:
            self._drop_batches()
        if (minibatch := self._minibatches.get(len(indices))) is None:
            if len(self._minibatches) >= MAX_MINIBATCH_SIZES:
                del self._minibatches[min(self._minibatches)]
            arrays = *self.buffer.get_flat_views(slice(None)), self.buffer.steps.reshape(-1)
            batch = make_rollout_batch(*(array[indices] for array in arrays))
            gather = bind(gather_minibatch, *arrays, batch, example_args=(indices,))
            minibatch = Minibatch(batch, self.route.make_actor_critic(len(indices)), gather)
            self._minibatches[len(indices)] = minibatch
        return minibatch

    def _drop_batches(self) -> None:
        """Drop all that refers to the buffer's old arrays, after it has grown."""
        self._steps, self._whole_batches, self._minibatches = self.buffer.steps, {}, {}


def _bind_minibatch_loop(
    updater: Updater, gather: Callable[[np.ndarray], None], update: Callable[[], None], address: int
) -> Callable[[np.ndarray, int, float, np.ndarray], int]:
    """Bind `run_minibatches`. `address` is the update's, which changes when a user's is compiled again."""
    calls = require_compiled_call(gather), require_compiled_call(update)
    examples = np.zeros((2, 2), np.intp), 0, 1.0, np.zeros((2, 2))
    return bind(run_minibatches, *calls, updater.metric_values, example_args=examples)
