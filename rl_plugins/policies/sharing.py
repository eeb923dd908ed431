"""Handling of modules that are passed to a policy in `policy_kwargs`, such as a pre-trained encoder."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch


def unshare_target(policy: torch.nn.Module) -> None:
    """Replace the target network with a deep copy if it shares weights with the online network.

    SB3 passes a module in `policy_kwargs` to both networks, and its target update then sets the weights to 0.
    """
    for name in ("q_net", "quantile_net"):
        target = getattr(policy, f"{name}_target", None)
        if target is not None and has_shared_weights(getattr(policy, name), target):
            setattr(policy, f"{name}_target", copy.deepcopy(target).eval())


def has_shared_weights(module: torch.nn.Module, other: torch.nn.Module) -> bool:
    ids, other_ids = ({*map(id, net.parameters()), *map(id, net.buffers())} for net in (module, other))
    return not ids.isdisjoint(other_ids)


@contextlib.contextmanager
def preserve_frozen_weights(policy_kwargs: dict[str, Any]) -> Iterator[None]:
    """Restore the frozen parameters in `policy_kwargs` on exit.

    SB3's orthogonal initialisation overwrites every layer of the features extractor, including frozen ones.
    """
    frozen = [(p, p.detach().clone()) for p in _iterate_parameters(policy_kwargs) if not p.requires_grad]
    try:
        yield
    finally:
        for parameter, values in frozen:
            parameter.data.copy_(values)


def _iterate_parameters(value: object) -> Iterator[torch.nn.Parameter]:
    if isinstance(value, torch.nn.Module):
        yield from value.parameters()
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _iterate_parameters(part)
