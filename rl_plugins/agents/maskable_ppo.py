"""PPO with invalid action masking (Huang and Ontañón, 2022).

    π(a|s) = softmax of the logits, with −∞ for each action that is illegal in s

So an illegal action is never taken, adds nothing to the entropy, and gets no gradient. The rest is ppo.py.
"""

import os
from typing import Any, ClassVar, Self, override

import sb3_contrib
import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule

from rl_plugins.agents.ppo import PPO
from rl_plugins.experience.envs import AnyEnv, EnvSpaces
from rl_plugins.policies.baseline import BaselinePolicy, MaskableBaselinePolicy
from rl_plugins.training.settings import setting
from rl_plugins_envs import checks


class MaskablePPO(PPO):
    """PPO that obeys the env's `action_masks()`, as a drop-in for `sb3_contrib.MaskablePPO`.

    See docs/masks.md.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", BaselinePolicy or a MaskableActorCriticPolicy
    :param env: An id, a Gymnasium env or vector env, or a VecEnv, with `action_masks()`
    :param learning_rate: A number, or a function of the progress remaining, which falls from 1 to 0
    :param n_steps: The steps of each env in a rollout
    :param batch_size: The steps in a minibatch, or None for the whole rollout
    :param n_epochs: The passes over each rollout
    :param gamma: The discount γ
    :param gae_lambda: λ. 1 gives n-step returns, and 0 one-step TD targets
    :param clip_range: ε, as a number or a function of the progress remaining
    :param clip_range_vf: How far V may move from its old value, in the same forms. None sets no limit
    :param normalize_advantage: Give each minibatch's advantages a mean of 0 and a standard deviation of 1
    :param ent_coef: The weight of the entropy bonus
    :param vf_coef: The weight of the critic's loss
    :param max_grad_norm: The norm to which the gradient is clipped
    :param rollout_buffer_class: Only sb3-contrib's default is accepted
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

    name, _sb3_class = "MaskablePPO", sb3_contrib.MaskablePPO
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict(sb3_contrib.MaskablePPO.policy_aliases)
    masked = True
    batch_size = setting(checks.validate_int, 1, optional=True)

    def __init__(
        self,
        policy: str | type[MaskableActorCriticPolicy | BaselinePolicy],
        env: AnyEnv | EnvSpaces,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int | None = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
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
        policy = MaskableBaselinePolicy if policy is BaselinePolicy else policy
        self._initialize(MaskablePPO, locals())

    @override
    def learn(  # type: ignore[override]
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 1,
        tb_log_name: str = "MaskablePPO",
        reset_num_timesteps: bool | None = None,
        use_masking: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as PPO does. If `use_masking` is False, every action is legal."""
        arguments = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        self._learn(*arguments, use_masking)
        return self

    @override
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Return a legal action for one observation or a batch. Without `action_masks`, all are legal."""
        return self._get_predictor()(observation, deterministic, action_masks), state

    @override
    def _get_policy_kwargs(self) -> dict[str, Any]:
        return self.policy_kwargs  # A maskable policy has no `use_sde`.
