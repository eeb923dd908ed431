"""The global random generators, which a model's `seed` sets and which some envs draw from."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np

from rl_plugins.utils.generator_lock import lock_global_generators


def seed_global_generators(seed: int) -> None:
    """Seed the generators of `random`, NumPy and torch. torch is skipped unless it is imported."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def were_global_generators_used(seed: int) -> bool:
    """Return whether a generator has advanced since `seed_global_generators(seed)`. This draws numbers."""

    def draw_numbers() -> list[float]:
        torch = sys.modules.get("torch")
        return [random.random(), np.random.random(), torch.rand((), device="cpu").item() if torch else 0]

    actual = draw_numbers()
    seed_global_generators(seed)
    return actual != draw_numbers()


@contextlib.contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restore the caller's generator states on exit."""
    with lock_global_generators(), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
