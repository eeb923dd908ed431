"""What A3C's coordinator sends to a worker, and what it gets back."""

from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from rl_plugins.training.a3c.monitor_files import MonitorRow
from rl_plugins.training.updates import Metrics

# The timestep count and the final infos of each step, or of several steps if there are no callbacks.
type StepCounts = list[tuple[int, list[dict[str, Any]]]]


class WorkerTask(NamedTuple):
    step_count: int
    settings: dict[str, Any]  # the model's, which a callback may have changed
    optimizer_options: dict[str, Any]
    env_calls: list[methodcaller]
    has_callbacks: bool
    needs_locals: bool
    has_diagnostics: bool


class WorkerReport(NamedTuple):
    """All that the callbacks and the log need of a finished task."""

    rollouts: list[tuple[StepCounts, bytes | None]]  # with the buffer's steps, for the diagnostics
    step_locals: dict[str, Any]  # by name, and then by step
    staleness: list[int]  # of each update
    metrics: Metrics | None  # of the last update
    buffers: dict[str, np.ndarray]  # the policy's
    monitor_rows: list[MonitorRow]
