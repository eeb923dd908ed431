"""A wrapper for action spaces that SB3's policies cannot output."""

import math
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rl_plugins.env_check.random_rollout import get_bounds, is_numeric, list_leaves

# An integer entry with more values than this is treated as a quantity, and not as a category.
MAX_CATEGORIES = 256


class FlattenAction(gym.ActionWrapper, gym.utils.RecordConstructorArgs):
    """Expose a Dict, a Tuple, an integer Box or a space with several axes as one flat action space.

    It is a MultiDiscrete if every entry is an integer with at most 256 values. Otherwise it is a float32 Box,
    whose integer entries are rounded.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.ActionWrapper.__init__(self, env)
        if not is_numeric(env.action_space):
            raise ValueError(
                f"FlattenAction got the action space {env.action_space}; expected Box, Discrete, "
                "MultiDiscrete or MultiBinary spaces, or a Dict or Tuple of them"
            )
        leaves = list_leaves(env.action_space)
        self._low, self._high = np.hstack([get_bounds(leaf.space) for leaf in leaves])
        self._is_integer = np.hstack(
            [np.full(leaf.shape, leaf.space.dtype.kind != "f").ravel() for leaf in leaves]
        )
        value_counts = self._high - self._low + 1
        if self._is_integer.all() and (value_counts <= MAX_CATEGORIES).all():
            self._offset = self._low
            self.action_space = spaces.MultiDiscrete(value_counts.astype(np.int64))
        else:
            # With this margin, the same length of the range is rounded to each integer.
            margin, self._offset = self._is_integer / 2, np.zeros_like(self._low)
            with np.errstate(over="ignore"):
                low, high = np.array([self._low - margin, self._high + margin], dtype=np.float32)
            self.action_space = spaces.Box(low, high)

    def action(self, action: Any) -> Any:
        values = np.ravel(action) + self._offset
        values = np.where(self._is_integer, values.round(), values).clip(self._low, self._high)
        return _unflatten_action(self.env.action_space, iter(values))


def _unflatten_action(space: gym.Space, values: Iterator[float]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _unflatten_action(entry, values) for key, entry in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_unflatten_action(entry, values) for entry in space)
    shape = space.shape or ()
    array = np.fromiter(values, np.float64, math.prod(shape)).reshape(shape)
    return array.astype(space.dtype)[()] if isinstance(space, spaces.Discrete) else array.astype(space.dtype)
