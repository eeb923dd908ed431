"""Looking up classes by name.

A file can refer only to a module, optimiser or buffer class that the program has already defined. A name in a
file never causes an import, and cannot select any other callable.
"""

import stable_baselines3.common.sb2_compat.rmsprop_tf_like  # noqa: F401
import torch
from stable_baselines3.common.buffers import BaseBuffer

import rl_plugins.experience.frame_replay_buffer
import rl_plugins.policies.baseline
import rl_plugins.policies.dueling
import rl_plugins.policies.extractors
import rl_plugins.policies.impala  # noqa: F401


def get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def find_class(name: str) -> type | None:
    """Return the imported module, optimiser or buffer class with the qualified `name`, or None."""
    # Outside its layers and optimisers, torch has modules that generate code from their arguments.
    if name.startswith("torch.") and not name.startswith(("torch.nn.modules.", "torch.optim.")):
        return None
    roots = (torch.nn.Module, torch.optim.Optimizer, BaseBuffer)
    short_name = name.rpartition(".")[2]  # Comparing this first is several times faster.
    classes = [
        cls
        for cls in _list_subclasses(roots)
        if cls.__name__ == short_name and get_qualified_name(cls) == name
    ]
    # torch.export creates proxy subclasses that have the name of their original class.
    classes = [cls for cls in classes if not cls.__bases__[0].__module__.startswith("torch.fx.")]
    # Rerunning a notebook cell redefines its classes, and the latest definition is the one in use.
    return classes[-1] if classes else None


def _list_subclasses(roots: tuple[type, ...]) -> list[type]:
    """Return the direct and indirect subclasses of `roots`."""
    classes = list(roots)
    for cls in classes:
        classes += type.__subclasses__(cls)
    return classes[len(roots) :]


def is_package_class(cls: type) -> bool:
    """Return whether `cls` is defined in rl_plugins."""
    return cls.__module__.startswith("rl_plugins.")
