"""REINFORCE (Williams, 1992). From N whole episodes,

    ∇R̄ ≈ (1/N)·Σₙ Σₜ wₜ·∇log π(aₜ|sₜ)

    weight="to_go"      wₜ = Gₜ − b(sₜ),  the rewards from step t on
    weight="episode"    wₜ = G₀ − b(s₀),  those of the whole episode

The baseline b is 0, the mean of earlier returns, or a learned V(s). It never depends on the batch that it is
subtracted from: that would bias the gradient, and leave none at all with one episode. Every baseline is kept
as the policy's V(s). Unless that is learned, its last layer is nothing but a bias.

The loop is EpisodeLoop, in training/on_policy/loop.py:

    until N episodes have ended:    sample actions, step the env, store the step
    then:                           `_compute_returns`, `update`
"""

import math
import os
import warnings
from typing import Any, ClassVar, Self, override

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule

from rl_plugins.agents.policy_gradient import compute_policy_gradient, compute_valid_moments
from rl_plugins.experience.buffers.rollout_buffer import MAX_ROLLOUT_STEPS, RolloutBuffer
from rl_plugins.experience.envs import AnyEnv, EnvSpaces
from rl_plugins.kernels.jit import any_route, kernel
from rl_plugins.networks.protocols import ActorCritic
from rl_plugins.policies.baseline import BASELINES
from rl_plugins.policies.value_heads import rescale_layer
from rl_plugins.training.on_policy.agent import OnPolicyAgent
from rl_plugins.training.on_policy.batch import RolloutBatch
from rl_plugins.training.on_policy.loop import EpisodeLoop
from rl_plugins.training.settings import setting
from rl_plugins.training.updates import UpdateRecord
from rl_plugins.utils.overrides import original_hook
from rl_plugins_envs import checks

WEIGHTS = ("to_go", "episode")
EPISODES_PER_ENV = 4
AVERAGING_EPISODES = 10  # the time constant of the running statistics


class REINFORCESettings(UpdateRecord):
    n_episodes: float
    ent_coef: float
    vf_coef: float


class REINFORCEMetrics(UpdateRecord):
    policy_loss: float
    entropy_loss: float
    value_loss: float


@kernel
def propagate_first_advantage(steps: np.ndarray) -> None:
    """Give each step the baseline and the advantage of its episode's first step."""
    for t in range(1, len(steps)):
        for env in range(steps.shape[1]):
            step, previous = steps[t, env], steps[t - 1, env]
            if not step.episode_start:
                step.baseline, step.advantage = previous.baseline, previous.advantage


@any_route
def update_on_episodes(
    actor_critic: ActorCritic, batch: RolloutBatch, settings: REINFORCESettings, metrics: REINFORCEMetrics
) -> None:
    """Take one gradient step. The metrics are sums over the steps."""
    metrics.policy_loss, metrics.entropy_loss, metrics.value_loss = compute_policy_gradient(
        actor_critic, batch, settings.n_episodes, 0.0, 1.0, settings.ent_coef, settings.vf_coef
    )
    actor_critic.step()


def validate_baseline(name: str, value: str | None) -> str:
    # The command line parses the word "none" as None.
    return checks.validate_choice(name, "none" if value is None else value, BASELINES)


class REINFORCE(OnPolicyAgent):
    """The Monte Carlo policy gradient, with a choice of baselines. See docs/reinforce.md.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy" or a subclass of ActorCriticPolicy
    :param env: An id, a Gymnasium env or vector env, or a VecEnv
    :param learning_rate: Adam's: a number, or a function of the progress remaining, which falls from 1 to 0
    :param n_episodes: N, the episodes in an update. By default there are 4 for each env
    :param gamma: The discount γ
    :param baseline: "none", the running "mean" of the returns, or a learned "value"
    :param weight: "to_go" or "episode": which rewards weight a step's log π
    :param ent_coef: The weight of the entropy bonus
    :param vf_coef: The weight of the critic's loss
    :param max_grad_norm: The norm to which the gradient is clipped
    :param stats_window_size: How many episodes the logged means cover
    :param tensorboard_log: A directory for TensorBoard's logs
    :param policy_kwargs: The policy's arguments, such as `net_arch` and `optimizer_class`
    :param verbose: 1 prints the log
    :param seed: The seed of the weights, the actions and the env
    :param device: "auto", or a torch device such as "cpu" or "cuda". "auto" keeps small networks on the CPU
    :param normalize: True normalises observations and rewards inside the model, and rescales Box actions
        where needed: `predict` takes raw observations. "rewards" normalises only the rewards
    :param route: "compiled", "image" or "torch" requires that route for the network
    :param precision: "float32" or "bfloat16" sets the dtype in which the image route trains
    """

    name, _sb3_class, loop_class = "REINFORCE", stable_baselines3.A2C, EpisodeLoop
    update_function = staticmethod(update_on_episodes)
    settings_class, metrics_class = REINFORCESettings, REINFORCEMetrics
    keeps_unfinished_batch = True
    saved_statistics: ClassVar = {"_batch_count": "n_batches", "_return_scale": "return_size"}

    n_episodes = setting(checks.validate_int, 1, MAX_ROLLOUT_STEPS, optional=True)
    baseline = setting(validate_baseline)
    weight = setting(checks.validate_choice, WEIGHTS)
    n_steps = setting(fixed=True)
    gae_lambda = setting(fixed=True)

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: AnyEnv | EnvSpaces,
        learning_rate: float | Schedule = 3e-3,
        n_episodes: int | None = None,
        gamma: float = 0.99,
        *,
        baseline: str = "value",
        weight: str = "to_go",
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = math.inf,
        stats_window_size: int = 100,
        tensorboard_log: str | os.PathLike | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: str | torch.device = "auto",
        normalize: bool | str = False,
        route: str = "auto",
        precision: str = "auto",
    ) -> None:
        self.n_steps, self.gae_lambda = 0, 1.0
        self._initialize(REINFORCE, locals())

    @override
    def _setup_model(self) -> None:
        super()._setup_model()
        self.policy.value_net.weight.data.zero_()  # Random weights would assume a scale for the rewards.
        self._batch_count, self._return_scale = 0, 0.0

    @override
    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 10,
        tb_log_name: str = "REINFORCE",
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """Take `total_timesteps` steps, with DQN's defaults. The next call completes an unfinished batch."""
        arguments = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        if self._learn(*arguments) and self.num_timesteps and not self._n_updates:
            warnings.warn(
                f"{self.num_timesteps:,} steps held too few whole episodes for an update", stacklevel=2
            )
        return self

    @override
    def _get_episodes_per_batch(self) -> int:
        return self.n_episodes or EPISODES_PER_ENV * self.n_envs

    @override
    def _compute_returns(self, buffer: RolloutBuffer) -> None:
        if self.baseline != "value":  # Only a critic can bootstrap on truncation.
            buffer.next_values *= 1 - buffer.truncated
        buffer.compute_returns_and_advantage()
        if self.weight == "episode":
            propagate_first_advantage(buffer.steps[: buffer.pos])

    @override
    @original_hook
    def update(self, actor_critic: ActorCritic, batch: RolloutBatch) -> tuple[float, ...] | None:
        """Take one gradient step on a batch of whole episodes, and update the baseline."""
        n, head = self._get_episodes_per_batch(), self.policy.value_net
        returns, advantages, valid = (batch.steps[name] for name in ("lambda_return", "advantage", "valid"))
        step_count, mean, variance = compute_valid_moments(returns, valid)
        self._batch_count += 1
        rate = max(1 / self._batch_count, n / (n + AVERAGING_EPISODES))
        if scale := max(math.sqrt(variance), abs(mean) / 10):
            self._return_scale += (scale - self._return_scale) * (rate if self._return_scale else 1)
        if self._batch_count == 1 and self.baseline != "none":  # The first batch only initialises b.
            head.bias.data.add_(compute_valid_moments(advantages, valid)[1])
            return None

        # During the step the critic fits numbers near 1, whatever the rewards' scale, as in Pop-Art.
        # The unit is a power of two, so that scaling and unscaling are exact.
        unit = 2.0 ** round(math.log2(self._return_scale or 1))
        vf_coef = self.vf_coef * unit if self.baseline == "value" else 0.0
        rescale_layer(head, 1 / unit)
        returns /= unit
        try:
            policy_loss, entropy_loss, value_loss = self._call_update_function(
                (actor_critic, batch), n_episodes=n, vf_coef=vf_coef
            )
        finally:
            rescale_layer(head, unit)
            returns *= unit
        if self.baseline == "mean":
            head.bias.data.add_(rate * compute_valid_moments(advantages, valid)[1])
        return policy_loss / n, entropy_loss / step_count, value_loss * unit**2 / step_count

    @override
    def to_sb3(self) -> stable_baselines3.A2C:
        """Return an A2C with copies of the weights, optimiser and counters, since SB3 has no REINFORCE."""
        return self._convert_to_sb3(use_rms_prop=False)

    def _clear_unused_critic(self, baseline: str) -> None:
        """Zero the weights that `baseline` does not use, which another baseline may have trained."""
        if baseline != "value":
            self.policy.value_net.weight.data.zero_()
        if baseline == "none":
            self.policy.value_net.bias.data.zero_()

    @override
    def _on_run_start(self) -> None:
        self._clear_unused_critic(self.baseline)

    @override
    def _on_assignment(self, name: str, value: Any) -> None:
        super()._on_assignment(name, value)
        if name == "baseline" and self._loop:
            self._clear_unused_critic(value)

    @override
    def _on_new_weights(self) -> None:
        """Discard the unfinished batch, which another policy collected."""
        self._needs_reset |= not self._loop

    @override
    def _get_policy_kwargs(self) -> dict[str, Any]:
        return self.policy_kwargs

    @override
    def _validate_policy(self, policy: Any) -> None:
        super()._validate_policy(policy)
        if type(policy.value_net) is not torch.nn.Linear or policy.value_net.bias is None or policy.use_sde:
            raise ValueError(
                "REINFORCE needs a policy without gSDE whose value_net is SB3's; it has baseline= itself"
            )
