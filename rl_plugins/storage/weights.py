"""Preventing a file's settings from building a far larger network than the file has weights for."""

import contextlib
import threading
from collections.abc import Iterator

import torch

# An extractor may build layers and discard them, as when it takes part of a predefined network.
EXTRA_PARAMETER_ALLOWANCE = 2**26
# Creating a tensor takes about as long as initialising this many weights.
MIN_COUNTED_SIZE = 4096


@contextlib.contextmanager
def limit_parameter_count(saved_weights: dict[str, torch.Tensor]) -> Iterator[None]:
    """Raise ValueError once this thread has created far more weights in the block than `saved_weights` has.

    torch registers a parameter before it initialises it, so the memory of an oversized one is never touched.
    """
    remaining = EXTRA_PARAMETER_ALLOWANCE + 2 * sum(
        max(tensor.numel(), MIN_COUNTED_SIZE) for tensor in saved_weights.values()
    )
    thread_id = threading.get_ident()

    def count_parameter(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        nonlocal remaining
        if threading.get_ident() == thread_id and not torch.nn.parameter.is_lazy(parameter):
            remaining -= max(parameter.numel(), MIN_COUNTED_SIZE)
            if remaining < 0:
                raise ValueError("the settings describe a far larger network than the file has weights for")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count_parameter):
        yield
