"""The samples of one update of an off-policy algorithm."""

from typing import NamedTuple

import numpy as np

from rl_plugins.spaces.observations import ObservationLayout


class Batch(NamedTuple):
    """A batch of n-step windows. A window that ends early is padded with reward 0 and discount 1."""

    obs: np.ndarray  # [sample, row]: before the window's first step
    action: np.ndarray  # the action of the first step, counted from 0
    rewards: np.ndarray  # [sample, step]
    discounts: np.ndarray  # [sample, step]: γ, or 0 where the episode terminated
    next_obs: np.ndarray  # after the window's last step
    weight: np.ndarray  # the importance weight, which is 1 unless the replay is prioritised
    slot: np.ndarray  # the replay index of the window's first step
    last_slot: np.ndarray  # the replay index of its last step
    td_error: np.ndarray  # filled in by the algorithm, for the priorities

    @classmethod
    def zeros(cls, layout: ObservationLayout, size: int, n_steps: int) -> Batch:
        action, slot, last_slot = np.zeros((3, size), dtype=np.int64)
        rewards, discounts = np.zeros((2, size, n_steps), dtype=np.float32)
        weight, td_error = np.ones((2, size), dtype=np.float32)
        obs, next_obs = layout.allocate_rows(size), layout.allocate_rows(size)
        return cls(obs, action, rewards, discounts, next_obs, weight, slot, last_slot, td_error)
