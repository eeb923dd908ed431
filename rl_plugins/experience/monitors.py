"""The Monitors that wrap an env that has none."""

import time
from array import array
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor

from rl_plugins.experience.episode_stats import EpisodeStats
from rl_plugins.utils.history import append_episode


class InMemoryMonitor(Monitor):
    """A Monitor without a file or options, so a collector can bypass `step` and record whole episodes."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        # As lists, they would take four times the memory.
        vars(self).update(episode_returns=array("d"), episode_lengths=array("q"), episode_times=array("d"))

    def get_episode_rewards(self) -> list[float]:
        return list(self.episode_returns)

    def get_episode_lengths(self) -> list[int]:
        return list(self.episode_lengths)

    def get_episode_times(self) -> list[float]:
        return list(self.episode_times)

    def record_episode(self, episode_stats: EpisodeStats, env: int) -> dict[str, Any]:
        """Append the last completed episode at index `env` of `episode_stats`, and return its summary."""
        episode = episode_stats.get_last_episode(env, time.time() - self.t_start)
        self.total_steps += episode["l"]
        return append_episode(self, episode)


class LazyRenderMonitor(InMemoryMonitor):
    """A Monitor that sets the env's `render_mode` only during `render`.

    With a render mode set, LunarLander simulates its exhaust particles, and steps ten times more slowly.
    """

    render_mode = "rgb_array"

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.unwrapped.render_mode = None

    def render(self) -> Any:
        self.unwrapped.render_mode = self.render_mode
        try:
            return super().render()
        finally:
            self.unwrapped.render_mode = None
