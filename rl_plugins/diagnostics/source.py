"""The interface of step sources, which copy a training loop's steps to a StepHistory."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from rl_plugins.diagnostics.statistics import Estimates
from rl_plugins.diagnostics.step_history import StepHistory

type ReplayBatch = ReplayBufferSamples | DictReplayBufferSamples


class StepValues(NamedTuple):
    """An off-policy critic's estimates for steps that were taken. Each field is [batch]."""

    predicted: torch.Tensor  # Q(s, a)
    # Value at s that earlier predictions include but the rewards do not: an entropy bonus, or the value
    # that is lost by acting at random.
    allowances: torch.Tensor
    noise_costs: torch.Tensor  # the critic's estimate of the value that is lost to action noise at s


class ModelAdapter[Model](Protocol):
    """The part of a Critic that every source uses. critic.py imports the sources, so they cannot name it."""

    model: Model


class StepSource[Model: BaseAlgorithm = Any](ABC):
    """The reader of one `learn` call, whose local variables are in `learn_locals`.

    Between two steps of a training loop the CPU caches are cold, and each NumPy call takes microseconds. So
    steps are only buffered as they happen, and `flush` processes them in bulk.
    """

    on_policy: ClassVar[bool] = False  # If true, records are taken only between rollouts.
    default_log_freq: ClassVar[int] = 1000
    # The limits of the buffer: vector steps or rollouts, and transitions.
    MAX_PENDING, MAX_SAMPLES = 1024, 2**14

    def __init__(
        self, critic: ModelAdapter[Model], history: StepHistory, learn_locals: dict[str, Any]
    ) -> None:
        self.model, self.history, self.locals = critic.model, history, learn_locals

    @abstractmethod
    def record_step(self) -> None:
        """Buffer the vector step that the loop has just taken."""

    def count_deferrable_steps(self) -> int:
        """Return how many of the next steps may go to `record_steps` later, instead of `record_step`."""
        return 0

    def record_steps(self, rows: np.ndarray, valid: np.ndarray, epsilons: np.ndarray) -> None:
        """Buffer the steps of a compiled loop: each one's transitions, their validity, and the next ε."""
        raise NotImplementedError

    def record_rollout(self) -> None:
        """Buffer the rollout that has just ended. This is called only if `on_policy` is true."""
        raise NotImplementedError

    @abstractmethod
    def flush(self) -> None:
        """Append the buffered steps to `history`."""

    @abstractmethod
    def compute_estimates(self, rows: int, batch_size: int) -> Estimates | None:
        """Return estimates for the last `rows` vector steps or, off-policy, for a sampled batch.

        Return None if there is no data yet.
        """

    def isolate_model(self) -> contextlib.AbstractContextManager:
        """Return the context in which `flush` and `compute_estimates` cannot affect training."""
        return contextlib.nullcontext()


def is_timeout(info: dict[str, Any]) -> bool:
    """Return whether SB3 treats the step with this `info` as truncated by a time limit."""
    return info.get("terminal_observation") is not None and info.get("TimeLimit.truncated", False)
