"""Gradient clipping and the optimiser step, for gradients that autograd has computed."""

import math
from collections.abc import Callable, Sequence

import torch

from rl_plugins.errors import NonFiniteError
from rl_plugins.kernels.jit import bind
from rl_plugins.kernels.optimizers import step_optimizer
from rl_plugins.networks.flat_optimizer import (
    FlatOptimizer,
    UnsupportedRouteError,
    has_matching_state,
    validate_optimizer,
)

# Up to about this many weights, a whole compiled update takes less time than torch spends on its calls.
MAX_SMALL_NETWORK_WEIGHTS = 250_000


class TorchOptimizer:
    """A torch optimiser with gradient clipping, which uses a FlatOptimizer where that is faster.

    With `requires_flat` it always uses one, or raises UnsupportedRouteError. Unused weights then get a zero
    gradient.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: Sequence[torch.Tensor],
        requires_flat: bool = False,
    ) -> None:
        self._optimizer, self._parameters, self._requires_flat = optimizer, parameters, requires_flat
        self.flat: FlatOptimizer | None = None
        self._flat_step: Callable[[], float] | None = None
        try:
            validate_optimizer(optimizer, parameters)
        except UnsupportedRouteError:
            if requires_flat:
                raise
        else:
            # For a small network, torch's clipping and step cost about as much as its backward pass.
            # For a large one, torch has a fused kernel for Adam alone.
            is_small = sum(parameter.numel() for parameter in parameters) <= MAX_SMALL_NETWORK_WEIGHTS
            if requires_flat or is_small or not isinstance(optimizer, torch.optim.Adam):
                self.flat = FlatOptimizer(optimizer)
        self._has_matching_state = has_matching_state(optimizer)
        if self.flat is None and self._has_matching_state:
            _enable_fused_adam(optimizer)

    def load_settings(self, max_norm: float) -> None:
        self._max_norm = max_norm
        if self.flat:
            self.flat.load_settings(max_norm)

    def zero_grad(self) -> None:
        if not self._has_matching_state:  # A fused step would read past the end of the state.
            raise ValueError("a weight has been resized: give the policy a new optimiser")
        if self.flat is None:
            self._optimizer.zero_grad()
        else:
            for parameter in self._parameters:
                parameter.grad = None

    def gather_gradients(self) -> None:
        """After the backward pass, copy the gradients to the flat optimiser."""
        if self.flat is None:
            return
        gradients = [gradient for p in self._parameters if (gradient := p.grad) is not None]
        if len(gradients) < len(self._parameters):
            if not self._requires_flat:
                self.flat = None  # Unused weights need separate step counts, which only torch supports.
                return
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        torch.cat([g.reshape(-1) for g in gradients], out=torch.from_numpy(self.flat.struct.gradient))

    def step(self) -> float:
        if self.flat:
            self._flat_step = self._flat_step or bind(step_optimizer, self.flat.struct)
            return self._flat_step()
        norm = torch.nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        if not math.isfinite(norm_value := norm.item()):
            raise NonFiniteError("non-finite gradient of the loss")
        if norm_value > self._max_norm:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self._max_norm, norm)
        self._optimizer.step()
        return norm_value


def move_state_to_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Give the optimiser's state its parameters' device and dtype. `Module.to` converts only the module."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if not isinstance(value, torch.Tensor):
                    continue
                if name != "step" and value.shape == parameter.shape and value.is_floating_point():
                    state[name] = value.to(parameter.device, parameter.dtype)
                elif group.get("fused") or group.get("capturable"):  # Otherwise `step` stays on the CPU.
                    state[name] = value.to(parameter.device)


def _enable_fused_adam(optimizer: torch.optim.Optimizer) -> None:
    """Switch Adam to torch's fused implementation, unless the user has selected an implementation."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return
    for group in optimizer.param_groups:
        has_default_implementation = (
            group["fused"] is None and group["foreach"] is None and not group["differentiable"]
        )
        if has_default_implementation and all(
            p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in group["params"]
        ):
            group["fused"] = True
            for parameter in group["params"]:
                # The fused implementation keeps `step` on the weights' device, and the others on the CPU.
                if state := optimizer.state.get(parameter):
                    state["step"] = state["step"].to(parameter.device)
