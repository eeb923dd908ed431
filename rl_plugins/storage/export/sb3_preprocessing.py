"""Embedding a model's normalisation in an SB3 policy, so that the policy acts on raw observations."""

from typing import Any, cast

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from rl_plugins.experience.normalizer import Normalizer
from rl_plugins.policies.action_heads import scale_actions
from rl_plugins.policies.dueling import CombineStreams
from rl_plugins.policies.normalizing_extractor import NormalizingExtractor, Standardize
from rl_plugins.policies.value_heads import RunningMean, rescale_layer
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.utils.overrides import find_library_base, find_overrides

# A policy that replaces one of these may read the observation other than through its features extractor.
OBSERVATION_METHODS = {
    "forward",
    "predict",
    "_predict",
    "extract_features",
    "get_distribution",
    "obs_to_tensor",
}
# In standard deviations. SB3 rounds a raw observation to float32 before any layer sees it.
MAX_ROUNDING_ERROR = 1e-4


def embed_normalizer(sb3_model: BaseAlgorithm, normalizer: Normalizer) -> None:
    """Fold `normalizer` into the policy of `sb3_model`, which has the weights that were trained with it."""
    policy = sb3_model.policy
    if overridden := find_overrides(policy, find_library_base(type(policy))) & OBSERVATION_METHODS:
        raise ValueError(
            f"to_sb3 cannot move normalize=True into {type(policy).__name__}, "
            f"which overrides {sorted(overridden)}"
        )
    if normalizer.keys:
        _wrap_extractors(sb3_model, normalizer)
    if normalizer.action_bounds is not None and not policy.squash_output:  # SB3 rescales squashed actions.
        _rescale_action_net(cast(ActorCriticPolicy, policy), normalizer.action_bounds)
    _rescale_values(policy, normalizer.reward_std)


def _wrap_extractors(sb3_model: BaseAlgorithm, normalizer: Normalizer) -> None:
    """Wrap each of the policy's features extractors in a NormalizingExtractor."""
    policy, transforms = sb3_model.policy, []
    for part in ObservationLayout(sb3_model.observation_space, exact=True).parts:
        if transform := normalizer.get_obs_transform(part.key):
            mean, std, _ = transform
            error = np.max(np.abs(np.spacing(mean.astype(np.float32))) / 2 / std)
            if part.dtype == np.float64 and error > MAX_ROUNDING_ERROR:
                name = "the observation" if part.key is None else f"observation {part.key!r}"
                raise ValueError(
                    f"to_sb3 cannot keep this model's actions: SB3 rounds {name} to float32, which moves it "
                    f"by up to {error:.2g} standard deviations. export_onnx keeps the precision"
                )
            transforms.append(transform)
    options: dict[str, Any] = {
        "keys": normalizer.keys,
        "extractor_class": policy.features_extractor_class,
        "extractor_kwargs": policy.features_extractor_kwargs,
    }
    wrappers: dict[nn.Module, nn.Module] = {}  # A shared extractor stays shared.
    prefixes: tuple[str, ...] = ()
    for path, module in list(policy.named_modules(remove_duplicate=False)):
        if isinstance(module, BaseFeaturesExtractor) and not path.startswith(prefixes):
            if module not in wrappers:
                wrapper = wrappers[module] = NormalizingExtractor(sb3_model.observation_space, **options)
                wrapper.extractor = module
                wrapper.transforms = nn.ModuleList(Standardize(*transform) for transform in transforms)
            policy.set_submodule(path, wrappers[module].to(policy.device))
            prefixes += (f"{path}.",)
    policy.features_extractor_class, policy.features_extractor_kwargs = NormalizingExtractor, options
    sb3_model.policy_kwargs |= {
        "features_extractor_class": NormalizingExtractor,
        "features_extractor_kwargs": options,
    }


def _rescale_action_net(policy: ActorCriticPolicy, bounds: np.ndarray) -> None:
    """Map the actions from [−1, 1] to `bounds`, by folding that affine map into action_net and log σ."""
    layer, options = policy.action_net, policy.dist_kwargs or {}
    is_foldable = options.get("full_std", True) and not options.get("use_expln")
    if not (type(layer) is nn.Linear and layer.bias is not None and is_foldable):
        raise ValueError(
            "to_sb3 cannot rescale this model's actions: it needs a Linear action_net with a bias, and for "
            "gSDE full_std=True and use_expln=False"
        )
    low, high = bounds.reshape(2, -1)
    scale_actions(policy, (high - low) / 2, (high + low) / 2)


def _rescale_values(policy: BasePolicy, factor: float) -> None:
    """Multiply the critic's output by `factor`, to match the unnormalised rewards that SB3 trains on."""
    if hasattr(policy, "q_net"):
        heads = [
            [module for module in network.modules() if not isinstance(module, CombineStreams)][-1]
            for network in map(policy.get_submodule, ("q_net", "q_net_target"))
        ]
    else:
        heads = [policy.get_submodule("value_net")]
    for head in heads:
        if isinstance(head, RunningMean):
            head.mean.mul_(factor)
            head.spread.mul_(factor)
        elif type(head) is nn.Linear and head.bias is not None:
            rescale_layer(head, factor)
