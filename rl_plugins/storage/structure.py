"""Storing the changes that a user has made to a policy's modules and optimiser since it was built.

Examples are a swapped or resized layer, frozen or tied weights, and another optimiser.
"""

import copy
import inspect
from typing import Any, cast

import torch
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from rl_plugins.storage.values import Unavailable, find_unavailable, is_storable
from rl_plugins.utils.copying import copy_data
from rl_plugins.utils.torch_internals import (
    get_buffer_table,
    get_child_table,
    get_non_persistent_buffer_names,
    get_parameter_table,
    strip_compile_prefix,
    unwrap_compiled,
)

TORCH_ATTRIBUTES = set(vars(nn.Module()))
# A shared module counts once for each reference, since torch traverses it that often.
MAX_MODULES = 100_000
WORKAROUND_HINT = (
    "Make the same change in a new model and call set_parameters(path), or in a subclass's constructor"
)


def load_weights(policy: nn.Module, weights: dict[str, Any], strict: bool = True) -> None:
    """Load `weights` into `policy`, whether or not either has gone through `torch.compile`."""
    names = {strip_compile_prefix(name): name for name in policy.state_dict()}
    policy.load_state_dict(
        {names.get(strip_compile_prefix(name), name): w for name, w in weights.items()}, strict=strict
    )


def describe_policy(policy: BasePolicy) -> dict[str, Any]:
    """Return the structure of the policy's modules, by their paths, and of its optimiser, without weights."""
    modules: dict[str, Any] = {}
    first_paths: dict[int, str] = {}

    def describe_module(path: str, module: nn.Module) -> None:
        if first_paths.setdefault(id(module), path) != path:
            modules[path] = {"same_as": first_paths[id(module)]}
            return
        attributes = {name: value for name, value in vars(module).items() if name not in TORCH_ATTRIBUTES}
        attributes |= {name: None for name, child in get_child_table(module).items() if child is None}
        storable = {
            name: copy_data(value)
            for name, value in attributes.items()
            if is_storable(value, allow_arrays=False)
        }
        non_persistent = get_non_persistent_buffer_names(module)
        children = {name: child for name, child in get_child_table(module).items() if child is not None}
        modules[path] = {
            "class": type(module),
            "attributes": storable,
            "unstored": sorted(attributes.keys() - storable.keys() | non_persistent),
            "parameters": {
                name: p
                if p is None
                else [_get_shape(p), p.requires_grad, first_paths.setdefault(id(p), path + name)]
                for name, p in get_parameter_table(module).items()
            },
            "buffers": {
                name: _get_shape(b)
                for name, b in get_buffer_table(module).items()
                if name not in non_persistent
            },
            "children": list(children),
        }
        for name, child in children.items():
            describe_module(f"{path}{name}.", unwrap_compiled(child))

    describe_module("", unwrap_compiled(policy))
    # A parameter from outside the policy is identified by its shape.
    groups = [
        [first_paths.get(id(p), _get_shape(p)) for p in group["params"]]
        for group in policy.optimizer.param_groups
    ]
    return {"modules": modules, "optimizer": {"class": type(policy.optimizer), "groups": groups}}


def find_changes(policy: BasePolicy, original: dict[str, Any]) -> dict[str, Any]:
    """Return the parts of `describe_policy(policy)` that differ from the earlier description `original`."""
    current = describe_policy(policy)
    return {
        "modules": {
            path: node for path, node in current["modules"].items() if node != original["modules"].get(path)
        },
        "optimizer": None if current["optimizer"] == original["optimizer"] else current["optimizer"],
    }


def apply_changes(policy: BasePolicy, changes: dict[str, Any], parameters: dict[str, Any]) -> BasePolicy:
    """Apply the result of `find_changes` to a new `policy`, and return one that can load `parameters`.

    The constructor of a changed module is not called, since its arguments are unknown.
    """
    if not any(changes.values()):
        return policy
    original, device = describe_policy(policy), policy.device
    rebuilder = _Rebuilder(original["modules"], changes["modules"], parameters["policy"])
    policy = cast(BasePolicy, rebuilder.rebuild_module("", policy).to(device))
    expected = changes["optimizer"] or original["optimizer"]
    if missing := find_unavailable(expected):
        raise ValueError(f"the optimiser was replaced, and {missing.reason}")
    if describe_policy(policy)["optimizer"] != expected:
        policy.optimizer = _build_optimizer(
            policy, expected, parameters["policy.optimizer"]["param_groups"][0]
        )
    return policy


class _Rebuilder:
    """A builder of the module tree that has `changes` applied to the `original` description."""

    def __init__(self, original: dict[str, Any], changes: dict[str, Any], weights: dict[str, Any]) -> None:
        self._original, self._changes, self._weights = original, changes, weights
        self._rebuilt: dict[str, Any] = {}  # modules and parameters, by path
        self._module_counts: dict[int, int] = {}

    def rebuild_module(self, path: str, existing: nn.Module | None) -> nn.Module:
        """Return the module at `path` with its descendants, reusing `existing` where possible."""
        node = self._changes.get(path) or self._original[path]
        if "same_as" in node:
            return self._rebuilt[node["same_as"]]
        module = unwrap_compiled(existing)
        children = {} if module is None else dict(get_child_table(module))
        if module is not None and id(module) in self._module_counts:  # It was shared, and is no longer.
            module = copy.deepcopy(module)
            children = dict(get_child_table(module))
        if path in self._changes:
            module = self._apply_module_changes(path, node, module)
        if module is None:
            raise ValueError(f"the policy has no module at {path!r}, and the file does not describe one")
        get_child_table(module).clear()
        for name in node["children"]:
            get_child_table(module)[name] = self.rebuild_module(f"{path}{name}.", children.get(name))
        self._module_counts[id(module)] = 1 + sum(
            self._module_counts[id(child)] for child in get_child_table(module).values()
        )
        if self._module_counts[id(module)] > MAX_MODULES:
            raise ValueError(f"the policy has more than the limit of {MAX_MODULES:,} modules")
        self._rebuilt |= {path: module} | {path + name: p for name, p in get_parameter_table(module).items()}
        return module

    def _apply_module_changes(self, path: str, node: dict[str, Any], module: nn.Module | None) -> nn.Module:
        """Return a module with the class, attributes and tensors of `node`, but without its children."""
        cls, prefix = node["class"], f"the policy's {path.rstrip('.') or 'class'} was changed"
        if isinstance(cls, Unavailable):
            raise ValueError(f"{prefix}, and {cls.reason}. {WORKAROUND_HINT}")
        attributes = {name: v for name, v in node["attributes"].items() if not find_unavailable(v)}
        unrestorable = {*node["unstored"], *node["attributes"].keys() - attributes.keys()}
        if module is not None and type(module) is cls:
            unrestorable &= get_parameter_table(
                module
            ).keys()  # as after pruning, which computes a weight in a hook
        else:
            # A policy of another class can take over the optimiser and the action distribution.
            inherited = {} if path else {name: v for name, v in vars(module).items() if name in unrestorable}
            module = object.__new__(cls)
            nn.Module.__init__(module)
            attributes, unrestorable = attributes | inherited, unrestorable - inherited.keys()
        if unrestorable := unrestorable | {
            name for name in attributes if name in TORCH_ATTRIBUTES or _is_method(cls, name)
        }:
            raise ValueError(f"{prefix}, and a file cannot hold its {min(unrestorable)}. {WORKAROUND_HINT}")
        vars(module).update(attributes)

        parameters = {
            name: self._rebuild_parameter(path + name, entry, get_parameter_table(module).get(name))
            for name, entry in node["parameters"].items()
        }
        get_parameter_table(module).clear()
        get_parameter_table(module).update(parameters)
        for name in (
            get_buffer_table(module).keys() - node["buffers"].keys() - get_non_persistent_buffer_names(module)
        ):
            del get_buffer_table(module)[name]
        for name, shape in node["buffers"].items():
            if name not in get_buffer_table(module) or _get_shape(get_buffer_table(module)[name]) != shape:
                get_buffer_table(module)[name] = (
                    None if shape is None else torch.empty_like(self._weights[path + name])
                )
        return module

    def _rebuild_parameter(
        self, name: str, entry: list | None, existing: nn.Parameter | None
    ) -> nn.Parameter | None:
        """Return the parameter for `entry`: a tied one, `existing`, or a new one of the saved shape."""
        if entry is None:
            return None
        shape, requires_grad, first_name = entry
        if first_name != name:
            return self._rebuilt[first_name]
        if existing is None or _get_shape(existing) != shape:
            existing = nn.Parameter(torch.empty_like(self._weights[name].real), requires_grad=False)
        self._rebuilt[name] = existing
        existing.requires_grad_(requires_grad)
        return existing


def _build_optimizer(
    policy: nn.Module, description: dict[str, Any], options: dict[str, Any]
) -> torch.optim.Optimizer:
    parameters, cls = dict(policy.named_parameters()), description["class"]
    if not issubclass(cls, torch.optim.Optimizer):
        raise ValueError(
            f"the optimiser's class is {cls.__name__}; expected a subclass of torch.optim.Optimizer"
        )
    groups = [
        {"params": [parameters[p] if isinstance(p, str) else nn.Parameter(torch.empty(p)) for p in group]}
        for group in description["groups"]
    ]
    accepted_names = inspect.signature(cls).parameters.keys() - {"params"}
    return cls(groups, **{name: value for name, value in options.items() if name in accepted_names})


def _get_shape(tensor: torch.Tensor | None) -> list[int] | None:
    return None if tensor is None or nn.parameter.is_lazy(tensor) else list(tensor.shape)


def _is_method(cls: type, name: str) -> bool:
    return inspect.isroutine(getattr(cls, name, None))
