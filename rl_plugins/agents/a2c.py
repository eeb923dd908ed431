"""Advantage actor-critic (Mnih et al., 2016), with all envs in step.

Every `n_steps` steps it takes one gradient step on the loss of policy_gradient.py, as a mean, with

    wₜ = Gₜ − V(sₜ)

At λ = 1, Gₜ is the rewards up to the rollout's end, and then V. Below 1, w is GAE (Schulman et al., 2016).

The loop is in training/on_policy/loop.py:

    n_steps times:    sample actions, step the env, store the step
    then:             compute G, `update_actor_critic`
"""

import os
from collections.abc import Collection
from typing import Any, Self, override

import stable_baselines3
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule

from rl_plugins.agents.policy_gradient import (
    compute_advantage_scaling,
    compute_explained_variance,
    compute_policy_gradient,
    compute_valid_moments,
)
from rl_plugins.experience.envs import AnyEnv, EnvSpaces
from rl_plugins.kernels.jit import any_route
from rl_plugins.networks.protocols import ActorCritic
from rl_plugins.training.on_policy.agent import OnPolicyAgent
from rl_plugins.training.on_policy.batch import RolloutBatch
from rl_plugins.training.on_policy.loop import OnPolicyLoop
from rl_plugins.training.settings import setting
from rl_plugins.training.updates import UpdateRecord
from rl_plugins_envs import checks

RMS_PROP_EPS = 1e-5


class A2CSettings(UpdateRecord):
    normalize_advantage: bool
    ent_coef: float
    vf_coef: float


class A2CMetrics(UpdateRecord):
    policy_loss: float
    entropy_loss: float
    value_loss: float
    explained_variance: float


@any_route
def compute_a2c_gradient(
    actor_critic: ActorCritic, batch: RolloutBatch, settings: A2CSettings, metrics: A2CMetrics
) -> None:
    n, mean, variance = compute_valid_moments(batch.steps["advantage"], batch.steps["valid"])
    shift, scale = compute_advantage_scaling(n, mean, variance, settings.normalize_advantage)
    policy_loss, entropy_loss, value_loss = compute_policy_gradient(
        actor_critic, batch, n, shift, scale, settings.ent_coef, settings.vf_coef
    )
    metrics.policy_loss = policy_loss / n
    metrics.entropy_loss = entropy_loss / n
    metrics.value_loss = value_loss / n
    metrics.explained_variance = compute_explained_variance(batch.steps, variance)


@any_route
def update_actor_critic(
    actor_critic: ActorCritic, batch: RolloutBatch, settings: A2CSettings, metrics: A2CMetrics
) -> None:
    compute_a2c_gradient(actor_critic, batch, settings, metrics)
    actor_critic.step()


class A2C(OnPolicyAgent):
    """Advantage actor-critic, as a drop-in for `stable_baselines3.A2C`. docs/a2c.md lists the differences.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy" or a subclass of ActorCriticPolicy
    :param env: An id, a Gymnasium env or vector env, or a VecEnv
    :param learning_rate: A number, or a function of the progress remaining, which falls from 1 to 0
    :param n_steps: The steps of each env in a rollout
    :param gamma: The discount γ
    :param gae_lambda: λ. 1 gives n-step returns, and 0 one-step TD targets
    :param ent_coef: The weight of the entropy bonus
    :param vf_coef: The weight of the critic's loss
    :param max_grad_norm: The norm to which the gradient is clipped
    :param rms_prop_eps: RMSprop's ε
    :param use_rms_prop: False takes the policy's own optimiser, which is Adam
    :param use_sde: Explore with state-dependent noise (gSDE), for Box actions
    :param sde_sample_freq: The steps for which gSDE keeps its noise, or −1 for a whole rollout
    :param rollout_buffer_class: Only SB3's default is accepted
    :param rollout_buffer_kwargs: None are accepted
    :param normalize_advantage: Give each rollout's advantages a mean of 0 and a standard deviation of 1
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
    :param _init_setup_model: False leaves the call of `_setup_model` to a subclass
    """

    name, _sb3_class, loop_class = "A2C", stable_baselines3.A2C, OnPolicyLoop
    update_function = staticmethod(update_actor_critic)
    settings_class, metrics_class = A2CSettings, A2CMetrics

    rms_prop_eps = setting(checks.validate_number, 0, 1e30, exclusive_low=True, fixed=True)
    use_rms_prop = setting(checks.validate_bool, fixed=True)
    normalize_advantage = setting(checks.validate_bool)

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: AnyEnv | EnvSpaces,
        learning_rate: float | Schedule = 7e-4,
        n_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = RMS_PROP_EPS,
        use_rms_prop: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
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
        self._initialize(A2C, locals())

    @override
    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str = "A2C",
        reset_num_timesteps: bool | None = None,
        progress_bar: bool = False,
    ) -> Self:
        """Collect whole rollouts until there are `total_timesteps` steps. The defaults are as for DQN."""
        self._learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
        return self

    @override
    def to_sb3(self) -> stable_baselines3.A2C:
        return self._convert_to_sb3(policy_kwargs=self._add_rms_prop(self._get_settings()["policy_kwargs"]))

    @override
    def _validate_can_train(self) -> None:
        super()._validate_can_train()
        if self.normalize_advantage and self.n_steps * self.n_envs == 1:
            raise ValueError("normalize_advantage needs more than one step in a rollout, and n_steps is 1")

    @override
    def _get_policy_kwargs(self) -> dict[str, Any]:
        if self.rms_prop_eps != RMS_PROP_EPS and not self._uses_rms_prop_eps():
            raise ValueError(
                "rms_prop_eps would be ignored: give the optimiser its eps in optimizer_kwargs alone"
            )
        return self._add_rms_prop(super()._get_policy_kwargs())

    def _add_rms_prop(self, policy_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return `policy_kwargs` with A2C's optimiser, unless they name another."""
        if not self.use_rms_prop or "optimizer_class" in policy_kwargs:
            return dict(policy_kwargs)
        options = {"alpha": 0.99, "eps": self.rms_prop_eps} | (policy_kwargs.get("optimizer_kwargs") or {})
        return policy_kwargs | {"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": options}

    def _uses_rms_prop_eps(self) -> bool:
        has_eps = "eps" in (self.policy_kwargs.get("optimizer_kwargs") or {})
        return self.use_rms_prop and "optimizer_class" not in self.policy_kwargs and not has_eps

    @override
    def _get_optimizer_overrides(self, changed_settings: Collection[str]) -> dict[str, Any]:
        is_changed = "rms_prop_eps" in changed_settings and self._uses_rms_prop_eps()
        return {"eps": self.rms_prop_eps} if is_changed else {}
