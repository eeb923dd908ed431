"""The torch route: any module, any optimiser, any device."""

import copy
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor

from rl_plugins.kernels.masks import apply_masks
from rl_plugins.networks.protocols import ALL_OUTPUTS, ActivationCache
from rl_plugins.networks.torch_optimizer import TorchOptimizer
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.utils.overrides import find_overrides
from rl_plugins.utils.staleness import Cache
from rl_plugins.utils.torch_internals import has_hook

LIBRARY_PREFIXES = ("torch.", "stable_baselines3.", "rl_plugins.")


class TorchBackend:
    """A Backend whose networks are shallow copies of itself.

    `function` maps a batch of observations to `n_outputs` outputs each. `module` is first set to training or
    evaluation mode.
    """

    optimizer: TorchOptimizer

    def __init__(
        self,
        module: BaseModel,
        function: Callable[[PyTorchObs], torch.Tensor],
        layout: ObservationLayout,
        n_outputs: int,
    ) -> None:
        self._module, self._function, self._layout, self._n_outputs = module, function, layout, n_outputs
        self._device, self._output_slice = next(module.parameters()).device, ALL_OUTPUTS
        self._is_cpu, modules = self._device.type == "cpu", list(module.modules())
        # Convolutions are faster in the channels-last format, but `view` in a user's module would fail on it.
        self._uses_channels_last = any(type(part) is torch.nn.Conv2d for part in modules) and all(
            type(part).__module__.startswith(LIBRARY_PREFIXES)
            and not has_hook(part)
            and "forward" not in vars(part)
            for part in modules
        )
        # `Module.train` is slow. Unless a module overrides it, it only sets each module's `training` flag.
        mode_is_only_flags = "set_training_mode" not in find_overrides(module, BaseModel) and all(
            "train" not in find_overrides(part, torch.nn.Module) and "training" in vars(part)
            for part in modules
        )
        self._module_dicts = [vars(part) for part in modules] if mode_is_only_flags else []
        self._cached = Cache()

    def make_network(self, batch_size: int, outputs: slice = ALL_OUTPUTS) -> Self:
        network = copy.copy(self)
        network._output_slice, network._cached = outputs, Cache()
        return network

    def make_trainable_network(self, batch_size: int) -> Self:
        return self.make_network(batch_size)

    def make_activation_cache(self, batch_size: int, n_steps: int) -> ActivationCache | None:
        return None

    def infer(self, obs: np.ndarray, out: np.ndarray) -> None:
        with torch.no_grad():
            self._compute_outputs(self.make_tensors(obs), out, training=False)
        self._apply_masks(obs, out)

    def forward(self, obs: np.ndarray, out: np.ndarray) -> None:
        with torch.enable_grad():
            self._outputs = self._compute_outputs(self.make_tensors(obs), out, training=True)
        self._apply_masks(obs, out)

    def backward(self, grad_output: np.ndarray) -> None:
        self.optimizer.zero_grad()
        self._backpropagate(torch.as_tensor(grad_output).to(self._outputs))
        self.optimizer.gather_gradients()

    def step(self) -> float:
        return self.optimizer.step()

    def make_tensors(self, obs: np.ndarray) -> PyTorchObs:
        """Copy `obs` to the device, because the rows are reused and a module may work in place."""
        batch = self._cached(_make_tensor_views, self._layout, obs)
        if isinstance(batch, dict):
            return {key: self._copy_to_device(part) for key, part in batch.items()}
        return self._copy_to_device(batch)

    def set_training_mode(self, training: bool) -> None:
        if not self._module_dicts:
            self._module.set_training_mode(training)
        elif self._module.training != training:
            for attributes in self._module_dicts:
                attributes["training"] = training

    def _copy_to_device(self, x: torch.Tensor) -> torch.Tensor:
        if self._uses_channels_last and x.dim() == 4:
            return x.to(self._device, copy=True, memory_format=torch.channels_last)
        return x.clone() if self._is_cpu else x.to(self._device)

    def _compute_outputs(self, inputs: PyTorchObs, out: np.ndarray, training: bool) -> torch.Tensor:
        self.set_training_mode(training)
        outputs = self._function(inputs)
        if outputs.shape != (len(out), self._n_outputs):
            raise ValueError(
                f"the network's outputs have shape {tuple(outputs.shape)}; the action space needs "
                f"{len(out), self._n_outputs}"
            )
        selected = outputs if self._output_slice is ALL_OUTPUTS else outputs[:, self._output_slice]
        self._cached(torch.from_numpy, out).copy_(selected.detach() if training else selected)
        return outputs

    def _apply_masks(self, obs: np.ndarray, out: np.ndarray) -> None:
        if (layout := self._layout).n_masks and not self._output_slice.start:
            apply_masks(obs, layout.mask_offset, layout.n_masks, out)

    def _backpropagate(self, grad_output: torch.Tensor) -> None:
        self._outputs.backward(grad_output)
        del self._outputs


def _make_tensor_views(layout: ObservationLayout, obs: np.ndarray) -> PyTorchObs:
    return obs_as_tensor(layout.unpack_rows(obs), torch.device("cpu"))
