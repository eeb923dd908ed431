"""The diagnostics' adapter and step source for rl_plugins.DQN.

They evaluate the networks on the model's own route, since torch would dominate the training time.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import PyTorchObs

from rl_plugins.diagnostics.critic import Critic, ReplayCritic, critic_for
from rl_plugins.diagnostics.discrete import DQNCritic, MaskedObs, compute_masked_q, gather_actions
from rl_plugins.diagnostics.replays import PendingSteps, ReplaySource, make_bootstrap_mask
from rl_plugins.diagnostics.source import StepSource
from rl_plugins.diagnostics.step_history import StepHistory
from rl_plugins.experience.buffers.replay_view import ReplayView
from rl_plugins.experience.collectors.base import Collector
from rl_plugins.experience.normalizer import get_statistics
from rl_plugins.experience.transitions import Transitions
from rl_plugins.kernels.jit import bind
from rl_plugins.networks.q_route import QRoute
from rl_plugins.spaces.observations import ObservationLayout

BLOCK_SIZE, IMAGE_BLOCK_SIZE = 256, 32


class OwnDQNCritic(DQNCritic):
    """The adapter for rl_plugins.DQN. `route` returns the model's current route."""

    _generator: Any = np.random

    def __init__(
        self, model: Any, route: Callable[[], QRoute], layout: ObservationLayout, collector: Collector | None
    ) -> None:
        super().__init__(model)
        self.route, self.layout, self.collector = route, layout, collector

    def make_source(self, history: StepHistory, learn_locals: dict[str, Any]) -> StepSource:
        # Another adapter may draw random numbers or call torch, and so needs full isolation.
        use_compiled = type(self) is OwnDQNCritic and isinstance(self.model.replay_buffer, ReplayView)
        return CollectorSource(
            self, history, learn_locals, self.collector, CompiledDQNCritic(self) if use_compiled else None
        )

    def to_tensors(self, observation: Any) -> tuple[PyTorchObs, bool]:
        return super().to_tensors(self.layout.subtract_start(observation))

    def sample(self, size: int) -> Any:
        if not isinstance(buffer := self.model.replay_buffer, ReplayView):
            return super().sample(size)
        if not len(buffer):
            return None
        rows, layout = buffer.sample_rows(size, self._generator), buffer.replay.layout
        batch = buffer.convert_to_sb3_samples(rows, get_statistics(self.model))
        return batch._replace(
            observations=_attach_masks(batch.observations, layout, rows.obs),
            next_observations=_attach_masks(batch.next_observations, layout, rows.next_obs),
        )

    def next_values(self, batch: Any) -> torch.Tensor:
        if not self.model.double:
            return super().next_values(batch)
        best_actions = self.compute_q(batch.next_observations).argmax(1)
        return gather_actions(self.compute_target_q(batch.next_observations), best_actions)[:, None]


class CompiledDQNCritic(OwnDQNCritic):
    """An adapter that evaluates Q on the compiled or image route.

    It changes no running statistics and no global generator, so it needs no isolation.
    """

    current: QRoute

    def __init__(self, general_critic: OwnDQNCritic) -> None:
        super().__init__(
            general_critic.model, general_critic.route, general_critic.layout, general_critic.collector
        )
        self._generator = np.random.RandomState(self.model.num_timesteps % 2**32)
        self._calls_by_backend: dict[Any, tuple] = {}

    def compute_q(self, obs: PyTorchObs) -> torch.Tensor:
        return compute_masked_q(partial(self._evaluate, self.current.online), obs)

    def compute_target_q(self, obs: PyTorchObs) -> torch.Tensor:
        return compute_masked_q(partial(self._evaluate, self.current.target), obs)

    def _evaluate(self, backend: Any, obs: Any) -> torch.Tensor:
        """Return Q as [batch, action], by running `backend` on fixed-size blocks of `obs`."""
        layout, n_actions = self.layout, self.model.action_space.n
        if backend not in self._calls_by_backend:
            size = IMAGE_BLOCK_SIZE if self.current.name == "image" else BLOCK_SIZE
            block, out = layout.allocate_rows(size), np.zeros((size, n_actions), dtype=np.float32)
            self._calls_by_backend[backend] = block, out, bind(backend.make_network(size).infer, block, out)
        block, out, evaluate = self._calls_by_backend[backend]
        rows = layout.allocate_rows(len(layout.parts[0].select_value(obs)))
        layout.pack_rows(obs, rows)
        # Column-major, because torch is slow to reduce over a short last axis.
        q = np.empty((n_actions, len(rows)), dtype=np.float32).T
        for start in range(0, len(rows), len(block)):
            n = min(len(block), len(rows) - start)
            block[:n] = rows[start : start + n]
            evaluate()
            q[start : start + n] = out[:n]
        return torch.from_numpy(q)


class CollectorSource(ReplaySource):
    """A step source that copies each step from the transitions of a Collector."""

    default_log_freq = MAX_PENDING = 2500

    def __init__(
        self, critic: Any, history: StepHistory, learn_locals: dict[str, Any], collector: Any, compiled: Any
    ) -> None:
        super().__init__(critic, history, learn_locals)
        self._general_critic, self._compiled_critic, self._collector = critic, compiled, collector
        # Appending to bytes is the fastest way to copy a small array.
        self._rows, self._valid = bytearray(), bytearray()
        self._step_rows, self._step_valid = collector.transitions.rows.data, collector.valid.data

    def isolate_model(self) -> contextlib.AbstractContextManager:
        if use_compiled := self._compiled_critic:
            self._compiled_critic.current = route = self._general_critic.route()
            use_compiled = route.name != "torch"
        self.critic = self._compiled_critic if use_compiled else self._general_critic
        return contextlib.nullcontext() if use_compiled else super().isolate_model()

    def record_step(self) -> None:
        if len(self._pending) == self._max_pending:
            self._flush_isolated()
        self._rows += self._step_rows
        self._valid += self._step_valid
        self._pending.append(self.model.exploration_rate)

    def count_deferrable_steps(self) -> int:
        return self._max_pending - len(self._pending)

    def record_steps(self, rows: np.ndarray, valid: np.ndarray, epsilons: np.ndarray) -> None:
        self._rows += rows.data
        self._valid += valid.data
        self._pending += epsilons.tolist()

    def _to_tensors(self, obs: Any) -> Any:
        return (
            obs._replace(obs=super()._to_tensors(obs.obs))
            if isinstance(obs, MaskedObs)
            else super()._to_tensors(obs)
        )

    def _stack_pending(self, pending: list[Any]) -> PendingSteps:
        layout, shape = self._collector.layout, (len(pending), self.model.n_envs)
        steps = Transitions(np.frombuffer(self._rows, np.float32).reshape(shape[0] * shape[1], -1))
        valid = np.frombuffer(self._valid, bool).reshape(shape)
        self._rows, self._valid = bytearray(), bytearray()
        terminated, truncated = steps.terminated.reshape(shape) > 0, steps.truncated.reshape(shape) > 0
        if not getattr(self.model.replay_buffer, "handle_timeout_termination", True):
            terminated |= truncated
        next_rows = steps.next_obs[make_bootstrap_mask(truncated).ravel()]
        obs, next_obs = layout.unpack_rows(steps.obs), layout.unpack_rows(next_rows)
        rewards = steps.reward.reshape(shape)
        if (statistics := get_statistics(self.model)) is not None:
            obs, next_obs = statistics.normalize_obs(obs), statistics.normalize_obs(next_obs)
            rewards = statistics.normalize_reward(rewards)
        if isinstance(self._general_critic, DQNCritic):  # Other adapters take plain tensors.
            obs, next_obs = _attach_masks(obs, layout, steps.obs), _attach_masks(next_obs, layout, next_rows)
        actions = steps.action[:, None]
        return PendingSteps(obs, actions, rewards, terminated, truncated, valid, np.array(pending), next_obs)


def make_source(critic: Critic, history: StepHistory, learn_locals: dict[str, Any]) -> StepSource:
    """Return `critic.make_source(...)`, or a CollectorSource for a user's adapter of our DQN.

    ReplayCritic's default source reads SB3's loop variables, which our DQN does not set.
    """
    if type(critic).make_source is ReplayCritic.make_source:
        for cls in type(critic.model).__mro__[:-1]:
            if cls in critic_for.registry and isinstance(
                own_critic := critic_for.dispatch(cls)(critic.model), OwnDQNCritic
            ):
                return CollectorSource(critic, history, learn_locals, own_critic.collector, None)
    return critic.make_source(history, learn_locals)


def _attach_masks(obs: Any, layout: ObservationLayout, rows: np.ndarray) -> Any:
    """Return `obs` with the action masks stored in `rows`, if `layout` has any."""
    return MaskedObs(obs, layout.get_illegal_view(rows).copy()) if layout.n_masks else obs
