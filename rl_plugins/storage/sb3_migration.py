"""Converting the contents of files from older SB3 releases to what the current release writes."""

import re
from typing import Any, NamedTuple

import torch

EXTRACTOR_PREFIX = "features_extractor."


class Release(NamedTuple):
    """The major and minor version of the SB3 release that wrote a file."""

    major: int
    minor: int


def parse_release(version: str) -> Release:
    if (match := re.match(r"(\d+)\.(\d+)", version)) is None:
        raise ValueError(f"its Stable-Baselines3 version is {version[:20]!r}, expected one such as '2.9.0'")
    return Release(*map(int, match.groups()))


def migrate_policy_kwargs(policy_kwargs: Any) -> Any:
    """Drop removed options, and convert `net_arch` to the form that SB3 has used since 1.8."""
    if not isinstance(policy_kwargs, dict):
        return policy_kwargs
    policy_kwargs = {name: value for name, value in policy_kwargs.items() if name != "device"}
    if policy_kwargs.get("sde_net_arch") is None:
        policy_kwargs.pop("sde_net_arch", None)
    match policy_kwargs.get("net_arch"):
        case [dict(separate_layers)]:
            policy_kwargs["net_arch"] = separate_layers
    return policy_kwargs


def migrate_weights(
    weights: dict[str, torch.Tensor], release: Release, is_actor_critic: bool
) -> dict[str, torch.Tensor]:
    """Add the actor's and the critic's aliases of the features extractor, which SB3 has had since 1.7."""
    if release < (1, 8) and any(name.startswith("mlp_extractor.shared_net.") for name in weights):
        raise ValueError(
            f"Stable-Baselines3 {release.major}.{release.minor} wrote it with a net_arch whose layers the "
            "actor and the critic share, and SB3 1.8 removed those. Use the model with that release, or copy "
            "its mlp_extractor.shared_net into the features extractor of a new model"
        )
    if not is_actor_critic or release >= (1, 7):
        return weights
    extractor_weights = {
        name: tensor for name, tensor in weights.items() if name.startswith(EXTRACTOR_PREFIX)
    }
    aliases = {prefix + name: w for prefix in ("pi_", "vf_") for name, w in extractor_weights.items()}
    return aliases | weights


def migrate_dqn_optimizer(state: dict[str, Any], release: Release) -> None:
    """Remove the target network's stateless parameters, which DQN's optimiser listed before SB3 2.4."""
    group, *other_groups = state["param_groups"]
    if release < (2, 4) and not other_groups:
        group["params"] = group["params"][: len(group["params"]) // 2]
