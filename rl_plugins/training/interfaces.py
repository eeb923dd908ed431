"""The types that an agent and its training loop share."""

from typing import NamedTuple, Protocol

from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq

from rl_plugins.experience.collectors.base import Collector
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.training.updates import Metrics
from rl_plugins.utils.staleness import Cache

UNLIMITED = 2**62  # a count of steps, episodes or rollouts that no run reaches


class LearnArguments(NamedTuple):
    """The arguments of `learn`. Once they are resolved, `total_timesteps` is the timestep to stop at."""

    total_timesteps: int | None
    callback: MaybeCallback
    log_interval: int | None
    tb_log_name: str = ""
    reset_num_timesteps: bool | None = False
    progress_bar: bool = False
    use_masking: bool = False


class LoopInputs(NamedTuple):
    """The parts of a model that its loop uses, and that stay the same during a run."""

    collector: Collector
    action_layout: ActionLayout
    cache: Cache
    arguments: LearnArguments


class TrainingLoop(Protocol):
    """The state of one call of `learn` or `collect_rollouts`. loop.py has the base class."""

    is_dirty: bool  # whether the user's code may have changed the model since the kernels were bound
    metrics: Metrics | None  # of the latest updates, until they are logged

    @property
    def is_in_step_callback(self) -> bool: ...

    def learn(self) -> bool:
        """Train up to `total_timesteps`. Return False if a callback has stopped the run."""

    def collect_rollouts(self, length: TrainFreq, learning_starts: int) -> RolloutReturn:
        """Collect one rollout, with no update."""

    def bind_kernels(self) -> None:
        """Bind what the loop calls to the model's present route, buffers and settings."""

    def refresh(self) -> None:
        """Check the env and the route for the user's changes, and bind the kernels."""

    def apply_schedules(self) -> None:
        """Set the learning rate and the update's settings for the present timestep."""
