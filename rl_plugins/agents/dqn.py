"""Deep Q-learning (Mnih et al., 2015).

    y = r + γ·Q⁻(s′, a*),  a* = argmaxₐ Q⁻(s′, a)        Q⁻ is the target network
    δ = y − Q(s, a)
    loss = mean of w·Huber(δ),  so  ∂loss/∂Q(s, a) = −w·clip(δ, −1, 1) / batch size

`double` takes a* from Q (van Hasselt et al., 2016), `n_steps` puts n rewards before Q⁻, and
`prioritized` samples large errors more often, which the weights w correct for. Otherwise w = 1.
With `masked`, the networks give −∞ for illegal actions, so that no argmax takes one.

The loop is in training/off_policy/loop.py:

    at every step:             act ε-greedily, step the env, store the transition, `_on_step`
    every train_freq steps:    gradient_steps times: sample a batch, `update_q_network`
"""

import math
import os
from typing import Any, Self, override

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from rl_plugins.diagnostics.critic import critic_for
from rl_plugins.errors import NonFiniteError
from rl_plugins.experience.batch import Batch
from rl_plugins.experience.envs import AnyEnv, EnvSpaces
from rl_plugins.kernels.activations import argmax
from rl_plugins.kernels.jit import any_route, kernel
from rl_plugins.networks.protocols import Network, TrainableNetwork
from rl_plugins.networks.q_route import QRoute
from rl_plugins.policies.dueling import DuelingPolicy
from rl_plugins.returns import n_step_return
from rl_plugins.training.off_policy.agent import OffPolicyAgent, make_critic
from rl_plugins.training.off_policy.loop import OffPolicyLoop
from rl_plugins.training.settings import setting
from rl_plugins.training.updates import UpdateRecord
from rl_plugins.utils.overrides import original_hook
from rl_plugins_envs import checks


class DQNSettings(UpdateRecord):
    double: bool


class DQNMetrics(UpdateRecord):
    loss: float


@kernel
def compute_td_loss(
    batch: Batch, q: np.ndarray, next_q: np.ndarray, selector_q: np.ndarray, out: np.ndarray
) -> float:
    """Return the loss. Fill `batch.td_error` with δ, and `out` with ∂loss/∂q. `selector_q` gives a*."""
    loss = 0.0
    for i, action in enumerate(batch.action):
        if not 0 <= action < q.shape[1]:
            raise ValueError("an action is outside the action space")
        target = n_step_return(batch.rewards[i], batch.discounts[i], next_q[i, argmax(selector_q[i])])
        batch.td_error[i] = target - q[i, action]
        clipped = min(max(batch.td_error[i], -1.0), 1.0)
        loss += batch.weight[i] * clipped * (batch.td_error[i] - clipped / 2)
        for other in range(q.shape[1]):
            out[i, other] = -batch.weight[i] * clipped / len(q) if other == action else 0.0
    if not math.isfinite(loss):
        raise NonFiniteError("non-finite loss")
    return loss / len(q)


@any_route
def update_q_network(
    online: TrainableNetwork,
    target: Network,
    outputs: tuple[np.ndarray, ...],
    batch: Batch,
    settings: DQNSettings,
    metrics: DQNMetrics,
) -> None:
    """Take one gradient step. Each of the `outputs` is a buffer of shape [sample, action]."""
    q, next_q, online_next_q, grad_q = outputs
    target.infer(batch.next_obs, out=next_q)
    if settings.double:
        online.infer(batch.next_obs, out=online_next_q)
    online.forward(batch.obs, out=q)
    metrics.loss = compute_td_loss(batch, q, next_q, online_next_q if settings.double else next_q, out=grad_q)
    online.backward(grad_q)
    online.step()


class DQN(OffPolicyAgent):
    """Deep Q-learning, as a drop-in for `stable_baselines3.DQN`. docs/dqn.md lists the differences.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", "DuelingPolicy" or a subclass of DQNPolicy
    :param env: An id, a Gymnasium env or vector env, or a VecEnv, with Discrete actions
    :param learning_rate: A number, or a function of the progress remaining, which falls from 1 to 0
    :param buffer_size: How many transitions the replay buffer holds
    :param learning_starts: How many random steps come before the first update
    :param batch_size: The samples in an update
    :param tau: How far the target network moves towards the online one at a sync. 1 copies it
    :param gamma: The discount γ
    :param train_freq: The steps of each env between rounds of updates, or a pair such as (2, "episode")
    :param gradient_steps: The updates in a round, or −1 for one per transition collected
    :param replay_buffer_class: One of SB3's buffers, such as HerReplayBuffer, in place of the built-in one
    :param replay_buffer_kwargs: That buffer's arguments
    :param optimize_memory_usage: Use SB3's buffer that stores each observation once
    :param n_steps: How many rewards come before Q⁻ in the target
    :param target_update_interval: The timesteps between syncs of the target network
    :param exploration_fraction: The share of the run over which ε falls
    :param exploration_initial_eps: ε, the chance of a random action, at the start
    :param exploration_final_eps: ε once it has fallen
    :param max_grad_norm: The norm to which the gradient is clipped
    :param stats_window_size: How many episodes the logged means cover
    :param tensorboard_log: A directory for TensorBoard's logs
    :param policy_kwargs: The policy's arguments, such as `net_arch` and `optimizer_class`
    :param verbose: 1 prints the log
    :param seed: The seed of the weights, the exploration, the sampling and the env
    :param device: "auto", or a torch device such as "cpu" or "cuda". "auto" keeps small networks on the CPU
    :param double: Take a* from the online network
    :param masked: Obey the env's `action_masks()`, in acting and in the target
    :param prioritized: Sample transitions in proportion to |δ|^α
    :param priority_alpha: α
    :param priority_beta: How fully w corrects for the priorities at first. It rises to 1 over the run
    :param normalize: True normalises observations and rewards inside the model: `predict` takes raw
        observations. "rewards" normalises only the rewards
    :param route: "compiled", "image" or "torch" requires that route for the network
    :param precision: "float32" or "bfloat16" sets the dtype in which the image route trains
    :param _init_setup_model: False leaves the call of `_setup_model` to a subclass
    """

    name, _sb3_class, loop_class = "DQN", stable_baselines3.DQN, OffPolicyLoop
    policy_aliases = stable_baselines3.DQN.policy_aliases | {"DuelingPolicy": DuelingPolicy}
    update_function = staticmethod(update_q_network)
    settings_class, metrics_class = DQNSettings, DQNMetrics

    target_update_interval = setting(checks.validate_int)
    double = setting(checks.validate_bool)
    masked = setting(checks.validate_bool, fixed=True)

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: AnyEnv | EnvSpaces,
        learning_rate: float | Schedule = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | os.PathLike | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: str | torch.device = "auto",
        _init_setup_model: bool = True,
        *,
        double: bool = False,
        masked: bool = False,
        prioritized: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: float = 0.4,
        normalize: bool | str = False,
        route: str = "auto",
        precision: str = "auto",
    ) -> None:
        self._initialize(DQN, locals())

    @override
    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str = "DQN",
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """Take `total_timesteps` steps: by default the rest of an unfinished run, or a tuned model's budget.

        Unless `reset_num_timesteps` says otherwise, the first call after `load` continues the saved run.
        """
        self._learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        return self

    @property
    def q_net(self) -> QNetwork:
        return self.policy.q_net

    @property
    def q_net_target(self) -> QNetwork:
        return self.policy.q_net_target

    @override
    @original_hook
    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % self._get_sync_interval() == 0:
            self._sync_target_network()
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self.exploration_rate = self._compute_exploration_rate(self.num_timesteps)

    @override
    def _get_sync_interval(self) -> int:
        return self.target_update_interval // self.n_envs or 1

    @override
    def _compute_exploration_rate(self, timestep: int) -> float:
        """Return ε. Its schedule keeps the length that the run began with, even if the run is extended."""
        return self.exploration_schedule(max(1 - timestep / (self._first_total or 1), 0.0))

    @staticmethod
    @override
    def _create_networks(route: QRoute, batch_size: int) -> tuple[TrainableNetwork, Network]:
        return route.online.make_trainable_network(batch_size), route.target.make_network(batch_size)

    @staticmethod
    @override
    def _create_outputs(route: QRoute, batch_size: int) -> tuple[np.ndarray, ...]:
        return tuple(np.zeros((4, batch_size, route.n_actions), dtype=np.float32))


critic_for.register(DQN, make_critic)
