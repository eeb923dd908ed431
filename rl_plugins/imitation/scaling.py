"""Scaling raw observations and actions inside a policy, by the statistics of the demonstrations."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space

from rl_plugins.imitation.demonstrations import Demonstrations
from rl_plugins.imitation.packing import pack_observations
from rl_plugins.policies.action_heads import scale_actions
from rl_plugins.policies.extractors import RescaleExtractor, StandardizeExtractor
from rl_plugins.spaces.actions import find_awkward_bounds
from rl_plugins.spaces.observations import ObservationLayout

# An entry is out of scale if, with its bounds mapped to ±1, it exceeds these limits.
MAX_MAGNITUDE, MIN_STD = 20, 1e-3


def make_input_scaling_kwargs(demos: Demonstrations, only_out_of_scale: bool = False) -> dict[str, Any]:
    """Return the policy_kwargs that standardise Box inputs. They are empty for images or only categories.

    An actor that explores leaves the expert's few states, so for one, set `only_out_of_scale` to keep the
    scaling by bounds wherever that is adequate.
    """
    layout = ObservationLayout(demos.observation_space)
    if any(is_image_space(part.space) for part in layout.parts):
        return {}
    rows, means, stds, has_selected = pack_observations(layout, demos.observations), [], [], False
    for part in layout.parts:
        size = sum(part.category_counts) or part.size
        mean, std = np.zeros(size), np.ones(size)
        if isinstance(part.space, spaces.Box):
            values = part.get_view(rows).reshape(len(rows), size).astype(float)
            sample_mean, sample_std = values.mean(axis=0), values.std(axis=0)
            # A standard deviation within float32's rounding error counts as 0.
            is_varying, is_selected = sample_std > 1e-6 * np.abs(sample_mean), np.ones(size, dtype=bool)
            if only_out_of_scale:
                if part.space.dtype.kind == "f":
                    rescaler = RescaleExtractor(part.space)
                    mean, std = (-rescaler.shift / rescaler.scale).numpy(), 1 / rescaler.scale.numpy()
                is_selected = (np.abs(values - mean).max(axis=0) > MAX_MAGNITUDE * std) | (
                    is_varying & (sample_std < MIN_STD * std)
                )
            sample_std = np.where(is_varying, sample_std, np.abs(sample_mean).clip(1))
            mean = np.where(is_selected, sample_mean, mean)
            std = np.where(is_selected, sample_std, std)
            has_selected = has_selected or bool(is_selected.any())
        means += mean.tolist()
        stds += std.tolist()
    policy_kwargs = {
        "features_extractor_class": StandardizeExtractor,
        "features_extractor_kwargs": {"mean": means, "std": stds},
    }
    return policy_kwargs if has_selected else {}


@contextlib.contextmanager
def standardize_actions(
    policy: ActorCriticPolicy, actions: np.ndarray, is_untrained: bool
) -> Iterator[np.ndarray]:
    """Make a Gaussian policy with wide bounds act in [−1, 1] for the block. Yield `actions` in those units.

    Adam moves a weight by about its learning rate, so reaching actions in the thousands would take too long.
    Afterwards the last layer is scaled back. If `is_untrained`, its initial weights count as already in [−1,
    1].
    """
    space = policy.action_space
    is_rescalable = type(policy.action_net) is torch.nn.Linear and not policy.use_sde
    if not (
        isinstance(space, spaces.Box)
        and is_rescalable
        and find_awkward_bounds(space).any()
        and (space.low < space.high).all()
    ):
        yield actions
        return
    centre, half_range = (space.high + space.low).ravel() / 2, (space.high - space.low).ravel() / 2
    if not is_untrained:
        scale_actions(policy, 1 / half_range, -centre / half_range)
    try:
        yield ((actions - centre) / half_range).astype(np.float32)
    finally:
        scale_actions(policy, half_range, centre)
