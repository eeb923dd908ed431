"""Accumulation of episode returns and lengths."""

from typing import Any, NamedTuple

import numpy as np

from rl_plugins.kernels.jit import struct_with_methods


@struct_with_methods
class EpisodeStats(NamedTuple):
    """The return and length of each env's running episode, and of its last completed episode."""

    returns: np.ndarray
    lengths: np.ndarray
    last_returns: np.ndarray
    last_lengths: np.ndarray

    @classmethod
    def zeros(cls, n_envs: int) -> EpisodeStats:
        return cls(*(np.zeros(n_envs, dtype) for dtype in (float, int, float, int)))

    def count_step(self, env: int, reward: float, done: bool) -> None:
        self.returns[env] += reward
        self.lengths[env] += 1
        if done:
            self.last_returns[env], self.last_lengths[env] = self.returns[env], self.lengths[env]
            self.returns[env], self.lengths[env] = 0.0, 0

    def get_last_episode(self, env: int, seconds: float) -> dict[str, Any]:
        """Return the last completed episode of `env` in the format of SB3's `info["episode"]`."""
        return {"r": self.last_returns.item(env), "l": self.last_lengths.item(env), "t": seconds}

    def restart_episodes(self) -> None:
        self.returns[:] = self.lengths[:] = 0
