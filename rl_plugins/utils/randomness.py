"""A model's own random state."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rl_plugins.utils.generator_lock import lock_global_generators

STREAM_NAMES = ("explore", "predict", "replay")


def draw_seed() -> int:
    """Draw a seed from torch's global generator, so that seeding only torch is reproducible, as in SB3."""
    with lock_global_generators():
        return int(torch.randint(2**62, (), device="cpu"))


class RandomStreams:
    """A model's random state, with one stream for each use, so that evaluation cannot affect training.

    Weight initialisation, dropout, SB3's buffers and some envs draw from the global generators. Inside
    `use_as_global` those hold the model's states, and afterwards the caller's again.
    """

    def __init__(self, seed: int | None) -> None:
        self._is_seeded = seed is not None
        entropy = draw_seed() if seed is None else seed
        derived_seed, *streams = np.random.SeedSequence(entropy).generate_state(4, np.uint64)[:, None]
        self.explore, self.predict, self.replay = streams
        # The unmodified seed, as in SB3, so that both start from the same weights.
        self._seed = derived_seed.item() % 2**32 if seed is None else seed
        self._global_states: dict[str, Any] = {
            "python": random.Random(self._seed).getstate(),
            "numpy": np.random.RandomState(self._seed).get_state(),
            "torch": torch.Generator().manual_seed(self._seed).get_state(),
        }
        self._active_device: torch.device | None = None

    @contextlib.contextmanager
    def use_as_global(self, device: torch.device) -> Iterator[None]:
        """Put this model's states into the global generators for the block, one thread at a time."""
        with (
            lock_global_generators(),
            contextlib.nullcontext() if self._active_device else self._swap_global_states(device),
        ):
            yield

    @contextlib.contextmanager
    def _swap_global_states(self, device: torch.device) -> Iterator[None]:
        if device.type == "cuda" and "cuda" not in self._global_states:
            self._global_states["cuda"] = torch.Generator(device).manual_seed(self._seed).get_state()
        cudnn = torch.backends.cudnn
        previous_states, previous_flags = _get_global_states(device), (cudnn.deterministic, cudnn.benchmark)
        _set_global_states(self._global_states, device)
        if self._is_seeded and device.type == "cuda":
            cudnn.deterministic, cudnn.benchmark = True, False
        self._active_device = device
        try:
            yield
        finally:
            self._active_device = None
            self._global_states |= _get_global_states(device)
            _set_global_states(previous_states, device)
            cudnn.deterministic, cudnn.benchmark = previous_flags

    def get_state(self) -> dict[str, Any]:
        """Return the state of all streams and global generators, for `set_state`."""
        active_states = {} if self._active_device is None else _get_global_states(self._active_device)
        return {name: getattr(self, name).item() for name in STREAM_NAMES} | {
            "globals": self._global_states | active_states
        }

    def set_state(self, state: dict[str, Any]) -> None:
        for name in STREAM_NAMES:
            getattr(self, name)[0] = state[name]
        # Validate on temporary generators, so that a corrupt state fails here and not during `learn`.
        random.Random().setstate(state["globals"]["python"])
        np.random.RandomState().set_state(state["globals"]["numpy"])
        torch.Generator().set_state(state["globals"]["torch"])
        self._global_states = state["globals"]


def _get_global_states(device: torch.device) -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    return states | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def _set_global_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device.type == "cuda":
        torch.cuda.set_rng_state(states["cuda"], device)
