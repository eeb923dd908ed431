"""All use of torch's private API. tests/sb3_compat/test_internals.py fails if any of it changes."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules import module as all_modules
from torch.nn.modules.conv import _ConvNd as Convolution  # noqa: F401
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_MODULE_HOOKS: list[dict] = [getattr(all_modules, f"_global{name}") for name in _HOOKS]


def get_child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's dict of children. Unlike `named_children`, it has shared and None entries too."""
    return module._modules


def get_parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def get_buffer_table(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def get_non_persistent_buffer_names(module: nn.Module) -> set[str]:
    """Return the names of the buffers that are not in the state dict."""
    return module._non_persistent_buffers_set


def unwrap_compiled[Module](module: Module) -> Module:
    """Return the module that `torch.compile` wrapped in `module`, or `module` itself."""
    return getattr(module, "_modules", {}).get("_orig_mod", module)


def strip_compile_prefix(name: str) -> str:
    return name.replace("_orig_mod.", "")


def has_tensor_hook(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_hook(target: nn.Module | torch.optim.Optimizer | torch.Tensor) -> bool:
    """Return whether a hook runs on a module's call, an optimiser's step or a tensor's gradient."""
    if isinstance(target, torch.Tensor):
        return has_tensor_hook(target)
    if isinstance(target, torch.optim.Optimizer):
        own_hooks = target._optimizer_step_pre_hooks or target._optimizer_step_post_hooks
        return bool(own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)
    return any([*(getattr(target, name) for name in _HOOKS), *GLOBAL_MODULE_HOOKS])


@contextlib.contextmanager
def disable_distribution_validation() -> Iterator[None]:
    """Disable torch distributions' argument validation, for which ONNX has no operator."""
    previous_setting = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(previous_setting)
