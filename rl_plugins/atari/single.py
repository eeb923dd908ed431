"""A single Atari game as a Gymnasium env that SB3 treats as monitored."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor

from rl_plugins.atari.shard import AtariEnvFactory
from rl_plugins.utils.history import append_episode
from rl_plugins_envs.atari.preprocessing import Preprocessing


class AtariWrapper(Preprocessing, Monitor):  # type: ignore[misc]
    """The standard preprocessing, for an env of ale-py. docs/atari.md lists the options.

    It is a Monitor so that SB3 adds none, and evaluates whole games instead of lives.
    """

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        self.total_steps += 1
        return obs, reward, terminated, truncated, Ending(info) if terminated or truncated else info

    def _finish_game(self) -> dict[str, Any]:
        return append_episode(self, super()._finish_game())


class Ending(dict):
    """The info dict of an episode's last step, which ignores assignments to its "episode" key.

    Otherwise an outer Monitor, such as `make_vec_env` always adds, would report each life's clipped reward.
    Pickled infos refer to this class by name.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "episode":
            super().__setitem__(key, value)

    def copy(self) -> Ending:
        return Ending(self)

    def __reduce__(self) -> tuple:
        return Ending, (dict(self),)


def make_atari(game: str, **options: Any) -> gym.Env:
    """Return a preprocessed env of `game`. docs/atari.md lists the `options`."""
    return AtariEnvFactory(game, **options).make_env(AtariWrapper)
