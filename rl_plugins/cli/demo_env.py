"""The env of `rl-plugins demo`."""

from typing import Any

import gymnasium as gym

from rl_plugins_envs.travel import TravelEnv


def make_travel_env(**arguments: Any) -> TravelEnv:
    """Make TravelTD-v0 without its wrappers."""
    return unwrap_travel_env(gym.make("TravelTD-v0", **arguments))


def unwrap_travel_env(env: gym.Env) -> TravelEnv:
    assert isinstance(env.unwrapped, TravelEnv)
    return env.unwrapped
