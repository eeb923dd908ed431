"""Proximal policy optimisation (Schulman et al., 2017).

It makes several passes over each rollout, in minibatches. With ρ = π(a|s)/π_old(a|s), and A from GAE,

    loss = mean of [ −min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A) − ent_coef·H(π(·|s)) + vf_coef·(G − V(s))² ]

So ∂loss/∂log π is A2C's with the weight w = ρ·A, or 0 once ρ has moved by ε in the direction that A favours.

The loop is in training/on_policy/loop.py:

    n_steps times:    sample actions, step the env, store the step
    then:             compute G and A, `_train_on_rollout`
"""

import math
import os
from typing import Any, ClassVar, Self, override

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule

from rl_plugins.agents.policy_gradient import (
    compute_advantage_scaling,
    compute_explained_variance,
    compute_valid_moments,
)
from rl_plugins.errors import NonFiniteError
from rl_plugins.experience.envs import AnyEnv, EnvSpaces
from rl_plugins.kernels.jit import any_route, kernel
from rl_plugins.networks.protocols import ActorCritic
from rl_plugins.training.on_policy.agent import OnPolicyAgent
from rl_plugins.training.on_policy.batch import RolloutBatch
from rl_plugins.training.on_policy.loop import OnPolicyLoop
from rl_plugins.training.on_policy.trainer import RolloutTrainer
from rl_plugins.training.settings import schedule_setting, setting
from rl_plugins.training.updates import Metrics, UpdateRecord, compute_field_means
from rl_plugins_envs import checks

KL_TOLERANCE = 1.5  # As in SB3, the epochs end once the KL divergence exceeds this multiple of target_kl.


class PPOSettings(UpdateRecord):
    normalize_advantage: bool
    clip_range: float
    clip_range_vf: float
    ent_coef: float
    vf_coef: float
    target_kl: float


class PPOMetrics(UpdateRecord):
    policy_gradient_loss: float
    entropy_loss: float
    value_loss: float
    clip_fraction: float
    approx_kl: float  # from π_old


@kernel
def compute_clipped_loss(batch: RolloutBatch, settings: PPOSettings, metrics: PPOMetrics) -> None:
    """Fill `metrics`, and `batch.grad` with ∂loss/∂(log π, H, V). `batch.steps` has the old log π and V."""
    new, grad, n = batch.evaluation, batch.grad, len(batch.steps)
    count, mean, variance = compute_valid_moments(batch.steps["advantage"], batch.steps["valid"])
    shift, scale = compute_advantage_scaling(count, mean, variance, settings.normalize_advantage and n > 1)
    clip_range, clip_range_vf = settings.clip_range, settings.clip_range_vf
    policy_loss = entropy_loss = value_loss = clipped_count = kl = 0.0
    for i, old in enumerate(batch.steps):
        advantage, log_ratio = (old.advantage - shift) * scale, np.float64(new.log_prob[i]) - old.log_prob
        ratio = math.exp(log_ratio)
        clipped = min(max(ratio, 1 - clip_range), 1 + clip_range)
        policy_loss -= min(ratio * advantage, clipped * advantage)
        grad.log_prob[i] = -ratio * advantage / n if ratio * advantage <= clipped * advantage else 0.0

        entropy_loss -= new.entropy[i]
        grad.entropy[i] = -settings.ent_coef / n

        change = np.float64(new.value[i]) - old.value
        error = old.value + min(max(change, -clip_range_vf), clip_range_vf) - old.lambda_return
        value_loss += error**2
        grad.value[i] = 0.0 if abs(change) > clip_range_vf else settings.vf_coef * 2 * error / n

        clipped_count += ratio != clipped
        kl += ratio - 1 - log_ratio
    if not math.isfinite(policy_loss + entropy_loss + value_loss + kl):
        raise NonFiniteError("non-finite loss")
    metrics.policy_gradient_loss, metrics.entropy_loss = policy_loss / n, entropy_loss / n
    metrics.value_loss, metrics.clip_fraction, metrics.approx_kl = value_loss / n, clipped_count / n, kl / n


@any_route
def update_clipped_policy(
    actor_critic: ActorCritic, batch: RolloutBatch, settings: PPOSettings, metrics: PPOMetrics
) -> None:
    """Take one gradient step on a minibatch, unless the KL divergence is already too large."""
    actor_critic.evaluate_actions(batch.obs, batch.actions, batch.evaluation)
    compute_clipped_loss(batch, settings, metrics)
    if metrics.approx_kl <= KL_TOLERANCE * settings.target_kl:
        actor_critic.backward(batch.grad)
        actor_critic.step()


class PPO(OnPolicyAgent):
    """Proximal policy optimisation, as a drop-in for `stable_baselines3.PPO`. See docs/ppo.md.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy" or a subclass of ActorCriticPolicy
    :param env: An id, a Gymnasium env or vector env, or a VecEnv
    :param learning_rate: A number, or a function of the progress remaining, which falls from 1 to 0
    :param n_steps: The steps of each env in a rollout
    :param batch_size: The steps in a minibatch. An epoch's last one may be shorter
    :param n_epochs: The passes over each rollout
    :param gamma: The discount γ
    :param gae_lambda: λ. 1 gives n-step returns, and 0 one-step TD targets
    :param clip_range: ε, as a number or a function of the progress remaining
    :param clip_range_vf: How far V may move from its old value, in the same forms. None sets no limit
    :param normalize_advantage: Give each minibatch's advantages a mean of 0 and a standard deviation of 1
    :param ent_coef: The weight of the entropy bonus
    :param vf_coef: The weight of the critic's loss
    :param max_grad_norm: The norm to which the gradient is clipped
    :param use_sde: Explore with state-dependent noise (gSDE), for Box actions
    :param sde_sample_freq: The steps for which gSDE keeps its noise, or −1 for a whole rollout
    :param rollout_buffer_class: Only SB3's default is accepted
    :param rollout_buffer_kwargs: None are accepted
    :param target_kl: End a rollout's epochs at a minibatch whose KL divergence is above 1.5 times this
    :param stats_window_size: How many episodes the logged means cover
    :param tensorboard_log: A directory for TensorBoard's logs
    :param policy_kwargs: The policy's arguments, such as `net_arch` and `optimizer_class`
    :param verbose: 1 prints the log
    :param seed: The seed of the weights, the actions, the minibatches and the env
    :param device: "auto", or a torch device such as "cpu" or "cuda". "auto" keeps small networks on the CPU
    :param normalize: True normalises observations and rewards inside the model, and rescales Box actions
        where needed: `predict` takes raw observations. "rewards" normalises only the rewards
    :param route: "compiled", "image" or "torch" requires that route for the network
    :param precision: "float32" or "bfloat16" sets the dtype in which the image route trains
    :param _init_setup_model: False leaves the call of `_setup_model` to a subclass
    """

    name, loop_class = "PPO", OnPolicyLoop
    _sb3_class: ClassVar[type[BaseAlgorithm]] = stable_baselines3.PPO
    update_function = staticmethod(update_clipped_policy)
    settings_class, metrics_class = PPOSettings, PPOMetrics
    scheduled = ("clip_range", "clip_range_vf")
    reuses_activations = False

    batch_size = setting(checks.validate_int, 1)
    n_epochs = setting(checks.validate_int, 1)
    clip_range = schedule_setting(accepts_number=True)
    clip_range_vf = schedule_setting(accepts_number=True, optional=True)
    normalize_advantage = setting(checks.validate_bool)
    target_kl = setting(checks.validate_number, optional=True)

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: AnyEnv | EnvSpaces,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | os.PathLike | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: str | torch.device = "auto",
        _init_setup_model: bool = True,
        *,
        normalize: bool | str = False,
        route: str = "auto",
        precision: str = "auto",
    ) -> None:
        self._initialize(PPO, locals())

    @override
    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "PPO",
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """Collect whole rollouts until there are `total_timesteps` steps. The defaults are as for DQN."""
        self._learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        return self

    @override
    def _train_on_rollout(self, trainer: RolloutTrainer) -> Metrics:
        epochs = []  # Each has a record of PPOMetrics for each of its minibatches.
        with trainer.open_epochs(self._get_update_override(), self.n_epochs, self.batch_size) as run_epoch:
            for epoch in range(self.n_epochs):
                self._n_updates += 1
                max_kl = math.inf if self.target_kl is None else KL_TOLERANCE * self.target_kl
                epochs.append(run_epoch("approx_kl", max_kl))
                if (kl := epochs[-1]["approx_kl"][-1]) > max_kl:
                    if self.verbose:
                        print(f"Early stopping at step {epoch} due to reaching max kl: {kl:.2f}")
                    break
        return self._summarize_epochs(epochs, trainer)

    def _summarize_epochs(self, epochs: list[np.ndarray], trainer: RolloutTrainer) -> Metrics:
        """Return what SB3 logs: means over all minibatches, but the last epoch's KL and the last loss."""
        steps, last = trainer.get_steps(), epochs[-1][-1]
        advantage_variance = compute_valid_moments(steps["advantage"], steps["valid"])[2]
        loss = last.policy_gradient_loss + self.ent_coef * last.entropy_loss + self.vf_coef * last.value_loss
        values = compute_field_means(epochs) | {
            "approx_kl": epochs[-1]["approx_kl"].mean(),
            "loss": loss,
            "explained_variance": compute_explained_variance(steps, advantage_variance),
            **{name: value for name, value in trainer.updater.schedule_values.items() if value != math.inf},
        }
        return {f"train/{name}": float(value) for name, value in values.items()}

    @override
    def _validate_can_train(self) -> None:
        super()._validate_can_train()
        if self.normalize_advantage and min(self.batch_size or 2, self.n_steps * self.n_envs) == 1:
            raise ValueError(
                "normalize_advantage needs more than one step in a minibatch, and "
                f"batch_size={self.batch_size} with n_steps={self.n_steps} gives one"
            )
