"""Conversions between the env's units and the normalised units in which a model's networks work."""

from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from rl_plugins.experience.normalizer import get_normalizer


def normalize_obs(model: BaseAlgorithm, obs: Any) -> Any:
    """Return `obs` as the networks receive it. Observations from VecNormalize are already normalised."""
    return normalizer.normalize_obs(obs) if (normalizer := get_normalizer(model)) else obs


def unnormalize_values(model: BaseAlgorithm, values: np.ndarray) -> np.ndarray:
    """Return the critic's `values` in the env's reward units, if `model` has `normalize=True`."""
    return values * normalizer.reward_std if (normalizer := get_normalizer(model)) else values


def get_reward_scale(model: BaseAlgorithm) -> float | None:
    """Return the env's reward units per unit of the critic's values, or None if rewards are not scaled."""
    if normalizer := get_normalizer(model):
        return normalizer.reward_std if normalizer.settings["scales_rewards"].item() else None
    env = model.get_vec_normalize_env()
    return np.sqrt(env.ret_rms.var + env.epsilon).item() if env is not None and env.norm_reward else None
