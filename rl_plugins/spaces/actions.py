"""The array layout of actions as the policy outputs them, with discrete choices counted from 0."""

import math

import numpy as np
from gymnasium import spaces


def find_awkward_bounds(space: spaces.Box) -> np.ndarray:
    """Return, for each entry, whether actions of 0 ± 1 would miss most of its range or mostly be clipped."""
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    with np.errstate(invalid="ignore"):
        return (np.abs(high + low) / 2 > 1) | (high - low > 10) | (high - low < 0.2)


class ActionLayout:
    """The policy's view of an env's action space.

    `space` is the policy's action space. The env receives an array of `shape` and `dtype`, plus `start`.
    """

    def __init__(self, env_space: spaces.Space) -> None:
        self.space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box
        if isinstance(env_space, spaces.Discrete):
            self.space = spaces.Discrete(int(env_space.n))
        elif isinstance(env_space, spaces.MultiDiscrete) and len(env_space.shape) == 1:
            self.space = spaces.MultiDiscrete(env_space.nvec)
        elif isinstance(env_space, spaces.MultiBinary) and len(env_space.shape) == 1:
            self.space = spaces.MultiBinary(env_space.shape[0])
        elif isinstance(env_space, spaces.Box) and env_space.dtype in (np.float32, np.float64):
            self.space = env_space
        else:
            raise ValueError(
                f"actions of {env_space} are not supported: use Discrete, a flat MultiDiscrete or "
                "MultiBinary, or a Box of float32 or float64. rl_plugins.FlattenAction converts most others"
            )
        self.is_discrete = isinstance(env_space, spaces.Discrete)
        self.shape = self.space.shape or ()
        self.width = math.prod(self.shape)
        self.dtype = np.dtype(np.int64 if self.is_discrete else env_space.dtype)
        self.start = np.asarray(getattr(env_space, "start", 0), self.dtype)[()]
        # The env's action is clipped to these bounds. The policy trains on the unclipped action.
        self.bounds = np.array([[-np.inf], [np.inf]]).repeat(self.width, axis=1)
        if isinstance(env_space, spaces.Box):
            self.bounds[:] = env_space.low.ravel(), env_space.high.ravel()

    @property
    def choice_counts(self) -> np.ndarray:
        """The number of choices in each action dimension. An action mask has an entry for each choice."""
        if isinstance(self.space, spaces.Box):
            raise ValueError(f"action masks need discrete actions, not {self.space}")
        if isinstance(self.space, spaces.MultiBinary):
            return np.full(self.width, 2)
        return np.array(
            [self.space.n] if isinstance(self.space, spaces.Discrete) else self.space.nvec, np.int64
        )

    def allocate_actions(self, row_count: int) -> np.ndarray:
        return np.zeros((row_count, *self.shape), self.dtype)

    def matches(self, other: ActionLayout) -> bool:
        """Return whether `other` has the same `space` and `start`."""
        return self.space == other.space and np.array_equal(self.start, other.start)
