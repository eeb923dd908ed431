"""An env whose spaces, in raw units, are drawn from `space_seed`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

BOX_DTYPES = (np.float32, np.float64, np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64)


def draw_box(rng, dtypes):
    dtype, shape = dtypes[rng.integers(len(dtypes))], [(1,), (3,), (2, 2)][rng.integers(3)]
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        return spaces.Box(max(limits.min, -(10**6)), min(limits.max, 10**6) - 1, shape, dtype)
    width = 10 ** rng.uniform(-3, 5, shape)
    low = width * rng.uniform(-1, 1, shape) * 10 ** rng.uniform(0, 3)
    return spaces.Box(low.astype(dtype), (low + width).astype(dtype), dtype=dtype)


def draw_observation_space(rng, is_dict):
    if not is_dict:
        return draw_box(rng, BOX_DTYPES)
    categorical_spaces = [
        spaces.Discrete(4),
        spaces.MultiBinary(3),
        spaces.MultiDiscrete([2, 3]),
        spaces.Discrete(3, start=5),
    ]
    entries = [draw_box(rng, BOX_DTYPES), categorical_spaces[rng.integers(4)], draw_box(rng, BOX_DTYPES)]
    return spaces.Dict(list(zip(rng.permutation(["linear", "price", "z"]).tolist(), entries, strict=True)))


class RandomSpacesEnv(gym.Env):
    """Consecutive seeds alternate between Box, Discrete and masked actions, and Box and Dict observations."""

    def __init__(self, space_seed):
        rng = np.random.default_rng(space_seed)
        self.observation_space = draw_observation_space(rng, is_dict=space_seed % 2)
        self.action_space = spaces.Discrete(4, start=-int(rng.random() < 0.2))
        if space_seed % 3 == 0:
            self.action_space = draw_box(rng, (np.float32, np.float64))
        elif space_seed % 3 == 1:
            self.action_masks = lambda: np.arange(4) != self.illegal_index

    def sample_obs(self):
        self.illegal_index = self.np_random.integers(4)
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.sample_obs(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert not hasattr(self, "action_masks") or action - self.action_space.start != self.illegal_index
        reward = 1000 * (np.sin(float(np.sum(action))) + self.np_random.random())
        return self.sample_obs(), reward, False, False, {}


gym.register("RandomSpaces-v0", RandomSpacesEnv, max_episode_steps=10)
