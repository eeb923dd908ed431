"""Loading and validating an optimiser's state. torch accepts an invalid one, and fails at the next step."""

import functools
from numbers import Real
from typing import Any

import numpy as np
import torch

from rl_plugins.networks.flat_optimizer import MOMENT_NAMES

# The state entry that each option adds.
OPTIONAL_MOMENTS = {"momentum": "momentum_buffer", "centered": "grad_avg", "amsgrad": "max_exp_avg_sq"}


def load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Load `state` into `optimizer`, validate it, and add the moments that its options require."""
    optimizer.load_state_dict(state)
    validate_optimizer_state(optimizer)
    if type(optimizer) not in MOMENT_NAMES:
        return
    if not all(isinstance(key, torch.Tensor) for key in optimizer.state):
        raise ValueError("the optimiser has state for a parameter that is in none of its param_groups")
    for group in optimizer.param_groups:
        if any(parameter.is_cpu for parameter in group["params"]):
            group["capturable"] = False  # torch supports it only on CUDA.
        # An option that was enabled since the last step has no moments yet.
        for parameter in filter(optimizer.state.get, group["params"]):
            for name in (name for option, name in OPTIONAL_MOMENTS.items() if group.get(option)):
                optimizer.state[parameter].setdefault(name, torch.zeros_like(parameter))


def validate_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Raise ValueError if the options or moments are invalid for an optimiser class that we compile."""
    if (moments := MOMENT_NAMES.get(type(optimizer))) is None:
        return
    optimizer_class: type = type(optimizer)
    for group in optimizer.param_groups:
        for option, value in _get_default_options(optimizer_class).items():
            if option not in group and option != "differentiable":
                raise ValueError(
                    f"the state is of another optimiser than {optimizer_class.__name__}: it has no {option}"
                )
            if _classify_value(group.get(option, value)) != _classify_value(value):
                raise ValueError(
                    f"the optimiser's {option} is {group.get(option)!r}; expected a value of the type of "
                    f"{value!r}"
                )
        for parameter in group["params"]:
            entries = optimizer.state.get(parameter, {})
            if entries and not entries.keys() >= {"step", *moments}:
                raise ValueError(
                    f"the optimiser's state has {list(entries)}; expected {['step', *moments]} for "
                    f"{type(optimizer).__name__}"
                )
            # Both torch's fused kernels and ours would read past a short array.
            for name, value in entries.items():
                shape = () if name == "step" else parameter.shape
                if _classify_value(value) not in ("number", "tensor") or np.shape(value) != shape:
                    raise ValueError(
                        f"the optimiser's {name} has shape {tuple(np.shape(value))}; expected "
                        f"{tuple(shape)}. After resizing a weight, give the policy a new optimiser"
                    )


@functools.cache
def _get_default_options(optimizer_class: type) -> dict[str, Any]:
    return optimizer_class([torch.zeros(1)]).defaults


def _classify_value(value: object) -> str | list | None:
    """Return "flag", "number", "tensor" or None for `value`, or a list of those for a sequence."""
    if isinstance(value, tuple | list):
        return list(map(_classify_value, value))
    if isinstance(value, torch.Tensor):
        return "tensor" if value.dim() else "number"
    if isinstance(value, bool | np.bool_ | None):
        return "flag"
    return "number" if isinstance(value, Real) else None
