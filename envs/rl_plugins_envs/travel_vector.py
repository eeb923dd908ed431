"""TravelTD-v0 as a Gymnasium vector env."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rl_plugins_envs.compiled.vector import CompiledVectorEnv
from rl_plugins_envs.trip import CITY, ELAPSED, RENDER_MODES, Trip


class TravelVectorEnv(Trip, CompiledVectorEnv):
    """The env of `gym.make_vec("TravelTD-v0", n)`. It takes TravelEnv's arguments and `autoreset_mode`."""

    metadata = {"render_modes": RENDER_MODES, "render_fps": 1}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **kwargs: Any,
    ) -> None:
        Trip.__init__(self, **kwargs)
        CompiledVectorEnv.__init__(self, self.dynamics, num_envs, max_episode_steps, autoreset_mode)
        self.states[:, CITY] = self.map.start

    @property
    def city(self) -> np.ndarray:
        return self.states[:, CITY].astype(int)

    @property
    def elapsed(self) -> np.ndarray:
        return self.states[:, ELAPSED]

    def render(self) -> Any:
        frames = tuple(map(self._render_state, self.city, self.elapsed, strict=True))
        return frames if self.render_mode in ("ansi", "rgb_array") else None
