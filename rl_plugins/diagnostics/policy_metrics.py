"""Metrics of a policy's inputs, actions and episodes, which AdvantageCallback records."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor

from rl_plugins.diagnostics.statistics import Estimates, summarize_policy
from rl_plugins.diagnostics.units import normalize_obs
from rl_plugins.policies.extractors import SmallImageCombinedExtractor
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.utils.sb3_internals import get_last_obs

# These pass vector observations to the network unscaled. Any other extractor may scale them.
UNSCALED_EXTRACTORS = (FlattenExtractor, CombinedExtractor, SmallImageCombinedExtractor)
EPISODE_FIELD_BY_KEY = {"rollout/ep_rew_mean": "r", "rollout/ep_len_mean": "l"}


def compute_policy_metrics(model: BaseAlgorithm, estimates: Estimates) -> dict[str, float]:
    """Return the metrics under policy/ and actions/."""
    space = model.policy.action_space
    if isinstance(space, spaces.Box):
        low, high = (-1, 1) if model.policy.squash_output else (space.low.item(0), space.high.item(0))
    else:
        low, high = 0, ActionLayout(space).choice_counts[0] - 1
    is_continuous = isinstance(space, spaces.Box)
    return summarize_policy(estimates, low, high, is_continuous) | _compute_largest_input(model)


def compute_episode_means(model: BaseAlgorithm) -> dict[str, float]:
    """Return the mean return and length of the recent episodes, under the keys that `model` logs."""
    if not (episodes := model.ep_info_buffer):
        return {}
    return {
        key: sum(float(episode[field]) for episode in episodes) / len(episodes)
        for key, field in EPISODE_FIELD_BY_KEY.items()
    }


def _compute_largest_input(model: BaseAlgorithm) -> dict[str, float]:
    """Return the largest magnitude in the latest observation's Box subspaces, excluding images."""
    obs, space = get_last_obs(model), model.observation_space
    if obs is None or getattr(model.policy, "features_extractor_class", None) not in UNSCALED_EXTRACTORS:
        return {}
    obs = normalize_obs(model, obs)
    arrays_and_spaces = (
        [(obs[key], subspace) for key, subspace in space.items()]
        if isinstance(space, spaces.Dict)
        else [(obs, space)]
    )
    magnitudes = [
        np.abs(array, dtype=float).max()
        for array, subspace in arrays_and_spaces
        if isinstance(subspace, spaces.Box) and not is_image_space(subspace)
    ]
    return {"policy/largest_input": max(magnitudes)} if magnitudes else {}
