"""Evaluating a model and sampling its replay buffer without affecting training."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rl_plugins.utils.torch_internals import get_buffer_table

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


@contextlib.contextmanager
def isolate_module(root: torch.nn.Module) -> Iterator[None]:
    """Run `root` in evaluation mode without gradients.

    On exit, restore each submodule's mode, running statistics and gSDE noise.
    """
    originals: list[tuple[dict[str, Any], str, Any]] = []

    def replace_entry(mapping: dict[str, Any], name: str, replacement: object) -> None:
        originals.append((mapping, name, mapping[name]))
        mapping[name] = replacement

    try:
        with torch.no_grad():
            for module in root.modules():
                replace_entry(vars(module), "training", False)
                if "action_dist" in vars(module):
                    replace_entry(vars(module), "action_dist", copy.copy(module.action_dist))
                for name, buffer in get_buffer_table(module).items():
                    replace_entry(get_buffer_table(module), name, None if buffer is None else buffer.clone())
            yield
    finally:
        for mapping, name, original in originals:
            mapping[name] = original


def make_buffer_proxy[Buffer](buffer: Buffer) -> Buffer:
    """Return a shallow copy of `buffer` that shares its data, but not its counters or generators.

    The `sample` method of a user's buffer may advance those.
    """
    if not hasattr(buffer, "__dict__"):  # Our buffers have no such attributes.
        return buffer
    # copy.copy would go through HER's pickling, which drops its env.
    proxy = object.__new__(type(buffer))
    for name, value in vars(buffer).items():
        vars(proxy)[name] = copy.deepcopy(value) if isinstance(value, GENERATOR_TYPES) else value
    return proxy
