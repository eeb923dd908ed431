"""TravelTD-v0 as a single Gymnasium env."""

from typing import Any

from rl_plugins_envs.compiled.single import CompiledEnv
from rl_plugins_envs.trip import CITY, ELAPSED, RENDER_MODES, Trip


class TravelEnv(Trip, CompiledEnv):
    """
    ## Description
    Drive from New York to Atlanta in as few minutes as you can. The best route, by Washington DC,
    takes 300 + 560 = 860. The quickest first leg, to Harrisburg, is not optimal.

    ## Action Space
    `Discrete(most roads out of one city)`: the road to take, in the order given. Where a city has
    fewer roads, the extra actions wrap around to its first roads, and `action_masks()` is False for them.

    ## Observation Space
    `Discrete(number of cities)`: where the car is. `cities` holds the names.

    ## Rewards
    Minus the minutes that the leg took.

    ## Starting State
    The start city.

    ## Episode End
    Terminated at the goal. Truncated after `max_episode_steps` legs, 1,000 by default.

    ## Arguments
    - `traffic`: a leg's standard deviation as a fraction of its mean. Times stay positive.
    - `roads`, `start`, `goal`: your own map, as one-way `(from, to, minutes)` roads.
    - `road_features`: `{name: one number for each road}`, such as tolls, for inverse RL.
    - `positions`: `{city: (x, y)}`, for rendering only.
    - `render_mode`: `"ansi"` returns text, `"human"` prints it, `"rgb_array"` returns an image.
    """

    metadata = {"render_modes": RENDER_MODES, "render_fps": 1}  # noqa: RUF012

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        Trip.__init__(self, *args, **kwargs)
        CompiledEnv.__init__(self, self.dynamics)
        self.city = self.map.start

    @property
    def city(self) -> int:
        return int(self.state[CITY])

    @city.setter
    def city(self, city: int) -> None:
        self.state[CITY] = city

    @property
    def elapsed(self) -> float:
        return self.state.item(ELAPSED)

    @elapsed.setter
    def elapsed(self, minutes: float) -> None:
        self.state[ELAPSED] = minutes

    def render(self) -> Any:
        return self._render_state(self.city, self.elapsed)
