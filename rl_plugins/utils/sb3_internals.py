"""All use of SB3's private API, apart from a subclass's use of what it inherits.

tests/sb3_compat/test_internals.py fails if any of it moves.
"""

from typing import Any

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import get_parameters_by_name
from stable_baselines3.common.vec_env import VecNormalize

from rl_plugins.utils import normalization_evidence as evidence

# Methods of SB3's loops that ours never call. Overriding one would have no effect, so it is rejected.
NEVER_CALLED = {
    "collect_rollouts",
    "_sample_action",
    "_store_transition",
    "_update_info_buffer",
    "_dump_logs",
    "_setup_learn",
    "_init_callback",
    "_wrap_env",
    "_create_aliases",
    "_convert_train_freq",
}
NEVER_CALLED_ON_POLICY = NEVER_CALLED | {"_maybe_recommend_cpu", "_on_step"}
# An attribute that `to_sb3` adds, and that SB3 saves like any other.
NEEDS_VEC_NORMALIZE = "_needs_vec_normalize"


def set_up_model(model: BaseAlgorithm) -> None:
    """Build a model that was made with `_init_setup_model=False`."""
    model._setup_model()


def copy_counters(source: BaseAlgorithm, target: BaseAlgorithm) -> None:
    for name in ("num_timesteps", "_n_updates", "_episode_num", "_n_calls"):
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


def refresh_aliases(dqn: DQN) -> None:
    """Update the DQN's references to its policy's networks, after those have been replaced."""
    dqn._create_aliases()
    dqn.batch_norm_stats = get_parameters_by_name(dqn.q_net, ["running_"])
    dqn.batch_norm_stats_target = get_parameters_by_name(dqn.q_net_target, ["running_"])


def get_update_count(model: BaseAlgorithm) -> int:
    return model._n_updates


def get_last_obs(model: BaseAlgorithm) -> Any:
    """Return the model's latest observation. During a callback's `on_step`, it has just been acted on."""
    return model._last_obs


def get_last_episode_starts(model: BaseAlgorithm) -> Any:
    return model._last_episode_starts


def predict_deterministic_actions(policy: BasePolicy, obs: PyTorchObs, **masks: torch.Tensor) -> torch.Tensor:
    """Return the policy's deterministic actions, before scaling or clipping to the env's bounds."""
    return policy._predict(obs, deterministic=True, **masks)


def set_vec_normalize(model: BaseAlgorithm, vec_normalize: VecNormalize) -> None:
    """Attach statistics to a model. Its files will not hold them, but will say that they are needed."""
    model._vec_normalize_env = vec_normalize
    setattr(model, NEEDS_VEC_NORMALIZE, bool(vec_normalize.norm_obs))


def lacks_statistics(attributes: dict[str, Any], optimizer_state: dict[str, Any] | None = None) -> bool:
    """Return whether a model with these `attributes` was trained on observations scaled by VecNormalize.

    `optimizer_state` belongs to the acting network. It is not needed if `attributes` has the policy.
    """
    if attributes.get(NEEDS_VEC_NORMALIZE) is True:
        return True
    last_obs, original_obs = attributes.get("_last_obs"), attributes.get("_last_original_obs")
    if original_obs is None or not evidence.has_float_values(last_obs):
        return False
    if "gae_lambda" in attributes:  # An on-policy model has an original observation only under VecNormalize.
        return True
    if isinstance(policy := attributes.get("policy"), BasePolicy):
        optimizer_state = getattr(policy, "actor", policy).optimizer.state_dict()
    # Any other extractor than the default may itself rescale the first layer's inputs.
    policy_kwargs, policy_class = attributes.get("policy_kwargs"), attributes.get("policy_class")
    has_default_extractor = (
        isinstance(policy_kwargs, dict)
        and "features_extractor_class" not in policy_kwargs
        and getattr(policy_class, "__module__", "").startswith(("stable_baselines3.", "sb3_contrib."))
    )
    rms = evidence.estimate_input_rms(optimizer_state) if optimizer_state and has_default_extractor else None
    return evidence.detect_normalization(attributes.get("observation_space"), last_obs, original_obs, rms)
