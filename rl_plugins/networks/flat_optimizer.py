"""torch parameters and an optimiser's state as flat arrays, of which torch keeps views."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

from rl_plugins.kernels.optimizers import (
    ADAM,
    MIN_EPSILON,
    RMSPROP,
    SETTINGS_DTYPE,
    TENSORFLOW_RMSPROP,
    Optimizer,
)
from rl_plugins.utils.overrides import find_overrides
from rl_plugins.utils.torch_internals import has_hook

UPDATE_RULES: dict[type, int] = {
    torch.optim.Adam: ADAM,
    torch.optim.AdamW: ADAM,
    torch.optim.RMSprop: RMSPROP,
    RMSpropTFLike: TENSORFLOW_RMSPROP,
}
# The keys of each optimiser's moments in torch's state.
MOMENT_NAMES = {
    cls: ("exp_avg", "exp_avg_sq") if rule == ADAM else ("square_avg",) for cls, rule in UPDATE_RULES.items()
}
UNSUPPORTED_OPTIONS = ("momentum", "centered", "amsgrad", "maximize", "capturable", "differentiable")


class UnsupportedRouteError(Exception):
    """A policy cannot run on the compiled or the image route. The message becomes `route_reason`."""


class FlatOptimizer:
    """The equivalent of a torch optimiser on flattened parameters. `step_optimizer` takes its `struct`."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._rule, self._group = UPDATE_RULES[type(optimizer)], optimizer.param_groups[0]
        parameters, self.first_weight_index = self._group["params"], -1  # See SETTINGS_DTYPE.
        weights = flatten_parameters(parameters)
        gradient, views = _concatenate_tensors([torch.zeros_like(parameter) for parameter in parameters])
        for parameter, view in zip(parameters, views, strict=True):
            parameter.grad = view

        def flatten_state(
            names: Sequence[str], make_initial: Callable[[torch.Tensor], torch.Tensor]
        ) -> np.ndarray:
            entries = [(optimizer.state[p], name, make_initial(p)) for name in names for p in parameters]
            flat, views = _concatenate_tensors(
                [torch.as_tensor(state.get(key, default)) for state, key, default in entries]
            )
            for (state, key, _), view in zip(entries, views, strict=True):
                state[key] = view
            return flat

        initial_moment = float(self._rule == TENSORFLOW_RMSPROP)
        moments = flatten_state(MOMENT_NAMES[type(optimizer)], lambda p: torch.full_like(p, initial_moment))
        self.state = (
            weights,
            moments.reshape(-1, len(weights)),
            flatten_state(["step"], lambda p: p.new_zeros(())),
        )
        self.struct = Optimizer(*self.state, gradient, np.zeros(1, SETTINGS_DTYPE), np.zeros(2))

    def load_settings(self, max_norm: float) -> None:
        """Copy `max_norm` and the torch optimiser's current options into `struct`."""
        self.struct.settings[0] = self._make_settings(self._group["lr"], max_norm)

    def make_scheduled_settings(self, learning_rates: Sequence[float]) -> np.ndarray:
        """Return one record of the current settings for each of `learning_rates`."""
        max_norm = self.struct.settings["max_norm"].item()
        return np.array(
            [self._make_settings(learning_rate, max_norm) for learning_rate in learning_rates], SETTINGS_DTYPE
        )

    def _make_settings(self, learning_rate: float, max_norm: float) -> tuple:
        group, decay = self._group, self._group["weight_decay"]
        decays = (0, 1 - learning_rate * decay) if group.get("decoupled_weight_decay") else (decay, 1)
        betas = group["betas"] if self._rule == ADAM else (0, group["alpha"])
        return learning_rate, max_norm, group["eps"], *decays, *betas, self._rule, self.first_weight_index


def flatten_parameters(parameters: Sequence[torch.Tensor]) -> np.ndarray:
    """Copy `parameters` into one array, make each a view of it, and return the array."""
    weights, views = _concatenate_tensors(parameters)
    for parameter, view in zip(parameters, views, strict=True):
        parameter.data = view
    return weights


def validate_optimizer(optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]) -> None:
    """Raise UnsupportedRouteError unless a FlatOptimizer would compute the same steps as `optimizer`."""
    validate_cpu_float32(parameters)
    name, group = type(optimizer).__name__, optimizer.param_groups[0]
    if type(optimizer) not in UPDATE_RULES:
        raise UnsupportedRouteError(f"the optimiser is {name}, not Adam, AdamW or RMSprop")
    if has_hook(optimizer) or find_overrides(optimizer, type(optimizer)):
        raise UnsupportedRouteError("the optimiser has a hook or a replaced method")
    if len(optimizer.param_groups) > 1 or list(map(id, group["params"])) != list(map(id, parameters)):
        raise UnsupportedRouteError("the optimiser does not hold the network's weights as one group")
    if any(not parameter.requires_grad or has_hook(parameter) for parameter in parameters):
        raise UnsupportedRouteError("some weights are frozen or have a hook")
    if not has_matching_state(optimizer):
        raise UnsupportedRouteError("the optimiser's state has other shapes than the weights")
    if len({float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in parameters}) > 1:
        raise UnsupportedRouteError("some weights have had more steps than others")
    for option in filter(group.get, UNSUPPORTED_OPTIONS):
        raise UnsupportedRouteError(f"{name} has {option} set")
    if group["eps"] < MIN_EPSILON:
        raise UnsupportedRouteError(f"{name}'s eps is {group['eps']}, which is below {MIN_EPSILON}")


def has_matching_state(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether the moments have their parameters' shapes, which resizing a parameter breaks."""
    names = MOMENT_NAMES.get(type(optimizer), ())
    return all(state.get(name, p).shape == p.shape for p, state in optimizer.state.items() for name in names)


def validate_cpu_float32(parameters: Sequence[torch.Tensor]) -> None:
    for parameter in parameters:
        if parameter.device.type != "cpu" or parameter.dtype != torch.float32:
            raise UnsupportedRouteError(
                f"the weights are {parameter.dtype} on {parameter.device}, not float32 on the CPU"
            )


def _concatenate_tensors(tensors: Sequence[torch.Tensor]) -> tuple[np.ndarray, list[torch.Tensor]]:
    """Copy tensors into one array, and return it with a view for each of them."""
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).float().numpy()
    pieces = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors])[:-1])
    # `from_numpy` gives each view its own storage object, so saving one tensor does not write them all.
    return flat, [torch.from_numpy(piece).view(t.shape) for piece, t in zip(pieces, tensors, strict=True)]
