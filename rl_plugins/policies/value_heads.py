"""A critic's last layer: zero, a running mean of the returns, or a V(s) that adapts to their scale.

SB3 never passes the returns G to a policy. But the gradient of its value loss is (V − G)/n, so a hook on the
values can recover them. That is exact at the default vf_coef of 0.5. Another value changes how fast the
statistics move, but not the values that they converge to.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from rl_plugins.utils.torch_internals import get_buffer_table

# The running statistics average about this many of the latest returns.
AVERAGING_WINDOW = 1000
# The minimum RMS of the critic's gradient. With normalised advantages, the actor's is 1.
CRITIC_WEIGHT = 10
MIN_SCALE = 1e-20


class NoBaseline(nn.Module):
    """The baseline b = 0."""

    mean: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, latent: torch.Tensor) -> torch.Tensor:
        # TRPO calls `backward` on the value loss alone, which needs something to differentiate.
        return self.mean.repeat(len(latent), 1).requires_grad_(_is_recording_gradients())


class RunningMean(NoBaseline):
    """The baseline b = the mean of recent returns."""

    spread: torch.Tensor  # the returns' standard deviation
    updates: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("spread", torch.zeros(()))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def forward(self, latent: torch.Tensor) -> torch.Tensor:
        values = super().forward(latent)
        if values.requires_grad and self.training:
            detached_values = values.detach()
            values.register_hook(lambda grad: self.update_statistics(detached_values, grad))
        return values

    def update_statistics(self, values: torch.Tensor, grad: torch.Tensor) -> None:
        """Update `mean` and `spread` from the returns that `values` and their gradient `grad` imply."""
        returns = _to_float64(values - len(values) * grad)
        mean = float(returns.sum()) / len(returns)
        variance = float((returns - mean) @ (returns - mean)) / len(returns)
        self.updates.add_(1)
        rate, shift = self._compute_rate(len(values)), mean - self.mean.item()
        _update_running_rms(self.spread, variance + (1 - rate) * shift**2, rate)
        self.mean.add_(rate * shift)

    def _compute_rate(self, sample_count: int) -> float:
        return max(1 / max(self.updates.item(), 1), sample_count / (sample_count + AVERAGING_WINDOW))


class ScaledValue(RunningMean):
    """The baseline b = V(s) = mean + scale·f(s), so that the network f fits targets of order 1.

    This is Pop-Art (van Hasselt et al., 2016): when the statistics change, f's last layer is rescaled so
    that V does not.
    """

    error: torch.Tensor  # the RMS of the critic's gradient
    actor_slope: torch.Tensor  # the RMS of the actor's gradient. Saved files use these buffers' names.

    def __init__(self, width: int) -> None:
        super().__init__()
        # Zeros, because random weights would assume a scale of the rewards.
        self.weight, self.bias = nn.Parameter(torch.zeros(1, width)), nn.Parameter(torch.zeros(1))
        self.register_buffer("error", torch.zeros(()))
        self.register_buffer("actor_slope", torch.zeros(()))

    @property
    def scale(self) -> float:
        # Attribute lookup on a module is slower, and this runs at every step.
        buffers = cast("dict[str, torch.Tensor]", get_buffer_table(self))
        return self._gain * max(buffers["spread"].item(), abs(buffers["mean"].item()) / 10, MIN_SCALE)

    @property
    def _gain(self) -> float:
        # An optimiser step moves each weight by about the learning rate, so f moves in proportion to its
        # width. With this gain a step moves V by a few hundredths of the returns' spread, at any width.
        return min(2, 128 / self.weight.shape[1])

    def forward(self, latent: torch.Tensor) -> torch.Tensor:
        if not (_is_recording_gradients() and self.training):
            # `scale` in tensors, which torch.export can trace.
            scale = self._gain * torch.maximum(self.spread, self.mean.abs() / 10).clamp(min=MIN_SCALE)
            return torch.addcmul(self.mean, scale, functional.linear(latent, self.weight, self.bias))
        # A copy, because the weights are rescaled before the backward pass has finished with them.
        f = functional.linear(latent, self.weight.clone(), self.bias)
        detached_values = torch.add(self.mean, f.detach(), alpha=self.scale)
        values = detached_values + (f - f.detach())
        values.register_hook(lambda grad: self._scale_gradient(detached_values, grad))
        return values

    def update_actor_gradient_rms(self, grad: torch.Tensor) -> None:
        """Update `actor_slope` from `grad`, the gradient of the loss with respect to log π."""
        _update_running_rms(self.actor_slope, _compute_mean_square(grad), self._compute_rate(len(grad)))

    @contextlib.contextmanager
    def update_scale(self, values: torch.Tensor, grad: torch.Tensor) -> Iterator[torch.Tensor]:
        """Update the statistics and yield the gradient for f. On exit, rescale the layer to preserve V."""
        mean, scale = self.mean.item(), self.scale
        has_statistics = mean or self.spread.item()  # V's initial zeros need not be preserved.
        self.update_statistics(values, grad)
        # A2C and PPO clip the joint norm of the actor's and the critic's gradients. So the critic's must be
        # at least as large as the actor's, or clipping stops it learning. It must also not vanish as the
        # critic improves, or the optimiser amplifies the advantages' noise and degrades a converged policy.
        _update_running_rms(self.error, _compute_mean_square(grad), self._compute_rate(len(grad)))
        yield grad * (max(CRITIC_WEIGHT, self.actor_slope.item()) / max(self.error.item(), MIN_SCALE))
        if has_statistics:
            new_scale = self.scale
            rescale_layer(self, scale / new_scale, (mean - self.mean.item()) / new_scale)

    def _scale_gradient(self, values: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        with self.update_scale(values, grad) as grad_f:
            return grad_f


class Lighten(nn.Module):
    """An identity layer that divides the gradient by CRITIC_WEIGHT, before the actor's shared features."""

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return (
            torch.lerp(features.detach(), features, 1 / CRITIC_WEIGHT) if features.requires_grad else features
        )


def rescale_layer(layer: nn.Linear | ScaledValue, factor: float, shift: float = 0.0) -> None:
    """Modify the linear `layer` in place, so that its output y becomes factor·y + shift."""
    layer.weight.data.mul_(factor)
    bias = layer.bias.data.mul_(factor)
    if shift:
        bias.add_(shift)


def _is_recording_gradients() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_exporting()


def _compute_mean_square(grad: torch.Tensor) -> float:
    """Return the mean square of the per-sample gradients, which the loss's mean divided by `len(grad)`."""
    flat_grad = _to_float64(grad)
    return len(grad) * float(flat_grad @ flat_grad)


def _to_float64(tensor: torch.Tensor) -> np.ndarray:
    """Return `tensor` as a flat float64 NumPy array. torch has no float64 on Apple's GPUs."""
    return tensor.float().numpy(force=True).astype(np.float64).ravel()


def _update_running_rms(rms: torch.Tensor, mean_square: float, rate: float) -> None:
    """Move the running root mean square `rms` towards `mean_square`, by the fraction `rate`."""
    rms.fill_(math.sqrt((1 - rate) * rms.item() ** 2 + rate * mean_square))
