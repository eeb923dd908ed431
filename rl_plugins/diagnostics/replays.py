"""Step sources for off-policy algorithms, whose loops do not store value estimates."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor

from rl_plugins.diagnostics.isolation import isolate_module
from rl_plugins.diagnostics.source import ModelAdapter, ReplayBatch, StepSource, StepValues, is_timeout
from rl_plugins.diagnostics.statistics import Estimates, Segment
from rl_plugins.diagnostics.step_history import StepHistory
from rl_plugins.utils.randomness import RandomStreams
from rl_plugins.utils.sb3_internals import get_last_obs


class PendingSteps(NamedTuple):
    """Steps that the critic has not evaluated yet.

    Observations and actions are [time × env, ...]. The other fields are [time, env].
    """

    obs: Any
    actions: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    epsilon: np.ndarray  # [time], ignoring the warm-up
    next_obs: Any  # for each step in `make_bootstrap_mask(truncated)`, in order


def make_bootstrap_mask(truncated: np.ndarray) -> np.ndarray:
    """Return where a segment needs V(s′): at each truncation, and in the last row."""
    mask = truncated > 0
    mask[-1] = True
    return mask


class ReplayAdapter[Model](ModelAdapter[Model], Protocol):
    """The methods of a ReplayCritic that a ReplaySource calls."""

    def sample(self, size: int) -> ReplayBatch | None: ...

    def state_values(self, obs: PyTorchObs) -> torch.Tensor: ...

    def soft_values(self, obs: PyTorchObs) -> torch.Tensor: ...

    def step_values(self, obs: PyTorchObs, actions: torch.Tensor, epsilon: torch.Tensor) -> StepValues: ...

    def loss_inputs(self, batch: ReplayBatch) -> tuple[torch.Tensor, torch.Tensor]: ...

    def choices(self, obs: PyTorchObs) -> tuple[torch.Tensor | None, torch.Tensor | None]: ...


class ReplaySource[Model: OffPolicyAlgorithm = Any](StepSource[Model]):
    """A step source that buffers steps until there are enough for one batched pass of the critic."""

    MAX_BYTES = 2**22

    def __init__(
        self, critic: ReplayAdapter[Model], history: StepHistory, learn_locals: dict[str, Any]
    ) -> None:
        super().__init__(critic, history, learn_locals)
        self.critic, model = critic, self.model
        self._random = RandomStreams(model.num_timesteps % 2**32)
        self._pending: list[Any] = []
        self._flushed_timesteps = model.num_timesteps
        skips_warm_up = getattr(model, "use_sde", False) and model.use_sde_at_warmup
        self._warmup_timesteps = 0 if skips_warm_up else model.learning_starts
        self._last_ended = np.full(model.n_envs, model.num_timesteps == 0)
        subspaces = getattr(model.observation_space, "spaces", {"": model.observation_space}).values()
        obs_bytes = sum(
            np.prod(subspace.shape, dtype=int) * subspace.dtype.itemsize for subspace in subspaces
        )
        max_samples = min(self.MAX_SAMPLES, self.MAX_BYTES // int(obs_bytes))
        self._max_pending = min(max(max_samples // model.n_envs, 1), self.MAX_PENDING)

    def isolate_model(self) -> contextlib.AbstractContextManager:
        stack = contextlib.ExitStack()
        stack.enter_context(self._random.use_as_global(self.model.device))
        stack.enter_context(isolate_module(self.model.policy))
        return stack

    def _flush_isolated(self) -> None:
        """Flush a full buffer between two records."""
        with self.isolate_model():
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        steps, self._pending = self._stack_pending(self._pending), []
        device, n_envs = self.model.device, steps.rewards.shape[1]
        obs, next_obs = self._to_tensors(steps.obs), self._to_tensors(steps.next_obs)
        actions = torch.as_tensor(steps.actions, dtype=torch.float32, device=device)
        valid_counts = steps.valid.sum(axis=1)
        start_timesteps = self._flushed_timesteps + valid_counts.cumsum() - valid_counts
        self._flushed_timesteps += valid_counts.sum()
        is_warmup = start_timesteps < self._warmup_timesteps
        random_probabilities = np.where(is_warmup, 1, steps.epsilon).repeat(n_envs)
        epsilon = torch.as_tensor(random_probabilities, dtype=torch.float32, device=device)
        values, allowances, noise_costs = (
            _to_numpy(tensor).reshape(-1, n_envs) for tensor in self.critic.step_values(obs, actions, epsilon)
        )
        bootstrap_values = np.zeros_like(values)
        bootstrap_values[make_bootstrap_mask(steps.truncated)] = self.model.gamma * _to_numpy(
            self.critic.soft_values(next_obs)
        )
        # A step that only reset the env counts as a separate, terminated episode.
        terminated = np.logical_or(steps.terminated, ~steps.valid)
        truncated = np.logical_and(steps.truncated, ~terminated)
        ended = np.vstack([self._last_ended, terminated | truncated])
        self._last_ended = ended[-1]
        segment = Segment(
            values,
            steps.rewards,
            allowances,
            noise_costs,
            terminated,
            truncated,
            bootstrap_values,
            ended[:-1],
            steps.valid,
        )
        self.history.add(np.array(segment, dtype=np.float32))

    def compute_estimates(self, rows: int, batch_size: int) -> Estimates | None:
        if (batch := self.critic.sample(batch_size)) is None:
            return None
        baselines = _to_numpy(self.critic.state_values(batch.observations))
        predictions, targets = map(_to_numpy, self.critic.loss_inputs(batch))
        # Reduce quantiles to their mean.
        values, targets = np.atleast_3d(predictions).mean(axis=2), targets.mean(axis=1)
        choices = (
            None if tensor is None else _to_numpy(tensor)
            for tensor in self.critic.choices(batch.observations)
        )
        return Estimates(values, targets, baselines, targets, *choices)

    def _to_tensors(self, obs: Any) -> PyTorchObs:
        return obs_as_tensor(obs, self.model.device)

    @abstractmethod
    def _stack_pending(self, pending: list[Any]) -> PendingSteps:
        """Convert `pending`, which has an entry from `record_step` for each vector step, to arrays."""


class SB3ReplaySource[Model: OffPolicyAlgorithm](ReplaySource[Model]):
    """A step source that reads the local variables of SB3's off-policy `collect_rollouts`."""

    def __init__(
        self, critic: ReplayAdapter[Model], history: StepHistory, learn_locals: dict[str, Any]
    ) -> None:
        super().__init__(critic, history, learn_locals)
        self._rewards: list[float] = []
        self._dones: list[bool] = []
        self._final_obs: dict[tuple[int, int], Any] = {}  # at time limits, by (time, env)
        self._is_dict = isinstance(self.model.observation_space, spaces.Dict)

    def record_step(self) -> None:
        if len(self._pending) == self._max_pending:
            self._flush_isolated()
        model, loop_locals = self.model, self.locals
        self._rewards += loop_locals["rewards"].tolist()
        self._dones += (dones := loop_locals["dones"].tolist())
        # If the buffer ignores time limits, the critic learns them as terminations.
        if True in dones and getattr(model.replay_buffer, "handle_timeout_termination", True):
            for env_index, info in enumerate(loop_locals["infos"]):
                if dones[env_index] and is_timeout(info):
                    self._final_obs[len(self._pending), env_index] = info["terminal_observation"]
        # SB3 relies on envs not writing to observations that they have returned, but reshapes a dict's.
        obs, self._latest_obs = get_last_obs(model), loop_locals["new_obs"]
        if self._is_dict:
            obs, self._latest_obs = dict(obs), dict(self._latest_obs)
        self._pending.append((obs, loop_locals["buffer_actions"], getattr(model, "exploration_rate", 0.0)))

    def _stack_pending(self, pending: list[Any]) -> PendingSteps:
        obs, actions, epsilon = zip(*pending, strict=True)
        rewards, ended = (
            np.reshape(self._rewards, (len(obs), -1)),
            np.reshape(self._dones, (len(obs), -1)) > 0,
        )
        final_obs, truncated = self._final_obs, np.zeros_like(ended)
        self._rewards, self._dones, self._final_obs = [], [], {}
        for index in final_obs:
            truncated[index] = True
        next_obs = [
            final_obs[time, env_index]
            if truncated[time, env_index]
            else _get_env_obs(self._latest_obs, env_index)
            for time, env_index in np.argwhere(make_bootstrap_mask(truncated))
        ]
        return PendingSteps(
            obs=_join_obs(obs, np.concatenate),
            actions=np.concatenate(actions).reshape(ended.size, -1),
            rewards=rewards,
            terminated=ended & ~truncated,
            truncated=truncated,
            valid=np.ones_like(truncated),
            epsilon=np.array(epsilon),
            next_obs=_join_obs(next_obs, np.array),
        )


def _get_env_obs(obs: Any, env_index: int) -> Any:
    return {key: array[env_index] for key, array in obs.items()} if isinstance(obs, dict) else obs[env_index]


def _join_obs(observations: Sequence[Any], join: Callable[[Any], np.ndarray]) -> Any:
    """Apply `join` to `observations`, key by key if they are dicts."""
    if isinstance(observations[0], dict):
        return {key: join([obs[key] for obs in observations]) for key in observations[0]}
    return join(observations)


def _to_numpy(values: torch.Tensor) -> np.ndarray:
    return values.detach().cpu().numpy().astype(float)
