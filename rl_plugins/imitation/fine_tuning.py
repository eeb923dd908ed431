"""Building a model for fine-tuning from a cloned policy.

An untrained critic's advantages are noise, and a few updates on them can destroy the cloned policy. So the
critic is fitted first, on rollouts of the frozen policy.
"""

import copy
from typing import Any, cast, override

import numpy as np
import torch
from gymnasium.spaces import MultiBinary
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from rl_plugins.agents.a2c import A2C
from rl_plugins.agents.maskable_ppo import MaskablePPO
from rl_plugins.agents.ppo import PPO
from rl_plugins.experience.envs import EnvSpaces
from rl_plugins.experience.normalizer import get_normalizer
from rl_plugins.imitation.validation import get_spaces
from rl_plugins.policies.baseline import BaselinePolicy, MaskableBaselinePolicy
from rl_plugins.policies.value_heads import rescale_layer
from rl_plugins.storage.export.sb3_model import validate_sb3_spaces
from rl_plugins.training.agent import Agent
from rl_plugins_envs import checks

WARM_UP_STEPS, ROLLOUT_STEPS = 8192, 1024  # summed over all envs
# The command line's settings. A clone is nearly deterministic, so a small step changes log π a lot.
FINE_TUNING_SETTINGS = {"learning_rate": 1e-4, "target_kl": 0.01}
MASKABLE_POLICIES: dict[type, type] = {BaselinePolicy: MaskableBaselinePolicy}
MASKABLE_POLICIES |= {policy: MaskablePPO.policy_aliases[name] for name, policy in A2C.policy_aliases.items()}


def make_fine_tuning_model[Model: BaseAlgorithm](
    clone: Agent, algorithm: type[Model], env: Any, settings: dict[str, Any], warm_up: int = WARM_UP_STEPS
) -> Model:
    """Return an `algorithm` with the policy of `clone`, and a critic that is fitted for `warm_up` steps."""
    warm_up = checks.validate_int("warm_up", warm_up)
    base_policy = getattr(algorithm, "policy_aliases", {}).get("MlpPolicy", object)
    policy = clone.policy_class
    if masked := issubclass(base_policy, MaskableActorCriticPolicy):
        if policy not in MASKABLE_POLICIES:
            raise ValueError(f"{policy.__name__} has no counterpart that takes action masks")
        policy = MASKABLE_POLICIES[policy]
    elif not issubclass(base_policy, ActorCriticPolicy):
        raise ValueError(f"into needs the class of an algorithm with an ActorCriticPolicy, not {algorithm!r}")
    if not issubclass(algorithm, Agent):
        validate_sb3_spaces(clone._spaces)
    if "policy_kwargs" in settings or "policy" in settings:
        raise ValueError("the policy is the clone's: leave out the settings policy and policy_kwargs")
    if not callable(env):  # as A3C's is
        clone._spaces.validate_env(EnvSpaces(*get_spaces(env), 1))
    if settings.get("normalize"):  # The clone scales its own inputs, and its actions are the env's.
        settings = settings | {"normalize": "rewards"}
    model = algorithm(policy, env, policy_kwargs=copy.deepcopy(clone.policy_kwargs), **settings)
    clone._spaces.validate_env(venv := cast(VecEnv, model.get_env()))
    if (vec_normalize := model.get_vec_normalize_env()) and vec_normalize.norm_obs:
        raise ValueError("the policy was cloned on unnormalised observations: set norm_obs=False")
    # The clone's value head is untrained, and the algorithm may initialise its own differently.
    value_head_weights = {
        name: value for name, value in model.policy.state_dict().items() if name.startswith("value_net.")
    }
    weights = clone.policy.state_dict() | value_head_weights
    if masked and isinstance(clone.action_space, MultiBinary):  # A bit's logit z becomes the pair (0, z).
        for name in ("action_net.weight", "action_net.bias"):
            weights[name] = torch.stack([0 * weights[name], weights[name]], dim=1).flatten(0, 1)
    model.policy.load_state_dict(weights)
    if warm_up and getattr(model, "baseline", "value") == "value":  # REINFORCE may have no critic.
        _fit_critic(model, venv, MaskablePPO if masked else PPO, clone.policy_kwargs, warm_up)
    return model


def _fit_critic(
    model: BaseAlgorithm, env: VecEnv, algorithm: type[PPO], policy_kwargs: dict[str, Any], step_count: int
) -> None:
    """Train the critic of `model` by a PPO whose advantages are all 0, so the actor has no gradient."""
    # Weight decay would move the actor.
    options = {name: value for name, value in policy_kwargs.items() if not name.startswith("optimizer_")}
    settings: dict[str, Any] = {
        "n_steps": max(min(ROLLOUT_STEPS, step_count) // env.num_envs, 1),
        "gamma": cast(OnPolicyAlgorithm, model).gamma,
        "device": model.device,
    }
    settings |= {"learning_rate": 1e-3, "normalize_advantage": False, "seed": model.seed}
    if normalizer := get_normalizer(model):
        settings["normalize"] = "rewards"
    critic_trainer = algorithm(
        cast(type[ActorCriticPolicy], type(model.policy)),
        env,
        policy_kwargs=copy.deepcopy(options),
        **settings,
    )
    critic_trainer.policy.load_state_dict(model.policy.state_dict())
    critic_trainer.policy.pi_features_extractor.requires_grad_(False)
    critic_trainer.learn(step_count, _CriticOnlyCallback())
    model.policy.load_state_dict(critic_trainer.policy.state_dict())
    if normalizer and critic_trainer.normalizer:
        normalizer.load_state_dict(critic_trainer.normalizer.state_dict())


class _CriticOnlyCallback(BaseCallback):
    """Zeroes the advantages, and scales the critic's targets to about 1 during updates, as in Pop-Art."""

    model: PPO
    _return_scale = 1.0

    @override
    def _on_rollout_end(self) -> None:
        buffer, head = self.model.rollout_buffer, self.model.policy.value_net
        if type(head) is torch.nn.Linear:  # BaselinePolicy's heads scale themselves.
            valid = buffer.steps["valid"][: buffer.pos] > 0
            head.bias.data += float(buffer.advantages[valid].mean())
            returns = buffer.returns[valid]
            self._return_scale = float(max(returns.std(), np.abs(returns.mean()) / 10)) or 1.0
            rescale_layer(head, 1 / self._return_scale)
            buffer.returns /= self._return_scale
            buffer.values /= self._return_scale
        buffer.advantages = 0

    @override
    def _on_rollout_start(self) -> None:
        if self._return_scale != 1:
            rescale_layer(self.model.policy.value_net, self._return_scale)
        self._return_scale = 1.0

    _on_training_end = _on_rollout_start

    @override
    def _on_step(self) -> bool:
        return True
