"""Chunks: runs of steps that a compiled loop takes without returning to Python.

A chunk ends at the next step at which a callback, a log row or a target sync is due. It calls the same
kernels as the Python loop, in the same order, and so gives the same run.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rl_plugins.errors import NonFiniteError
from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.collectors.compiled_steps import CompiledSteps, get_compiled_steps
from rl_plugins.networks.flat_optimizer import FlatOptimizer
from rl_plugins.networks.route import Route
from rl_plugins.storage import schedules
from rl_plugins.training.agent import Agent
from rl_plugins.training.interfaces import LoopInputs
from rl_plugins.utils import interrupts


class ChunkRunner:
    """Plans and counts the chunks of one `learn` call, for either family of algorithms."""

    def __init__(
        self, model: Agent, route: Route, optimizer: FlatOptimizer, collector: Collector, steps: CompiledSteps
    ) -> None:
        self._model, self._route, self._optimizer, self._collector = model, route, optimizer, collector
        self.steps = steps
        # What the optimiser reads at its next step.
        self.optimizer_settings = optimizer.struct.settings
        self.final_infos: list[dict[str, Any]] = []  # of the episodes that ended in the latest chunk
        steps.limit_chunk_length(sum(weights.numel() for weights in model.policy.parameters()))

    def can_plan_updates(self) -> bool:
        """Return whether the learning rate is known in advance. Any other schedule may have a state."""
        schedule = self._model.lr_schedule
        is_linear = schedules.is_linear(schedule) and not self.steps.has_reset_only_steps
        return is_linear or schedules.is_constant(schedule)

    def plan_optimizer_settings(self, timesteps: range) -> np.ndarray:
        """Return the optimiser's settings for an update at each of `timesteps`."""
        model = self._model
        if schedules.is_constant(model.lr_schedule):
            return self.optimizer_settings.repeat(len(timesteps))
        total = model._total_timesteps
        rates = [model.lr_schedule(model._compute_progress_remaining(t, total)) for t in timesteps]
        return self._optimizer.make_scheduled_settings(rates)

    @contextlib.contextmanager
    def open_chunk(self, batch_size: int, pass_count: int) -> Iterator[Any]:
        """Hand the envs to compiled code, yield its record of counts, and then add those to the model's.

        The chunk will make about `pass_count` passes of `batch_size` rows through the network.
        """
        model, steps = self._model, self.steps
        interrupts.deliver_signals()
        try:
            with (
                steps.open_chunk(model.num_timesteps) as counts,
                self._route.use_second_thread(batch_size, pass_count),
            ):
                yield counts
        except NonFiniteError as error:
            if steps.counts["bad_env"].item():  # The collector has named the step already.
                raise
            timestep = model.num_timesteps + steps.counts["timesteps"].item()
            raise NonFiniteError(f"{error} at step {timestep}") from None
        finally:
            model.num_timesteps += steps.counts["timesteps"].item()
            model._n_updates += steps.counts["updates"].item()
            model._has_run_chunk = True
            self._take_final_infos()

    def _take_final_infos(self) -> None:
        """Take the infos of the chunk's episodes, and leave the collector those of the last step."""
        infos = self._collector.final_infos
        self.final_infos = infos.copy()
        if infos:
            transitions = self._collector.transitions
            del infos[: len(infos) - np.count_nonzero(transitions.terminated + transitions.truncated)]


def make_chunk_runner(model: Agent, route: Route, inputs: LoopInputs, use_masks: bool) -> ChunkRunner | None:
    """Return None unless both the envs and the route are compiled."""
    if route.name != "compiled" or not isinstance(route.optimizer, FlatOptimizer):
        return None
    steps = get_compiled_steps(inputs.collector, use_masks, inputs.cache)
    return ChunkRunner(model, route, route.optimizer, inputs.collector, steps) if steps else None
