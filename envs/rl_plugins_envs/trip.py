"""The dynamics of TravelTD, and the base class of its single and vector envs."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import ArrayLike

from rl_plugins_envs.compiled.dynamics import Dynamics, Params
from rl_plugins_envs.road_map import Positions, Road, RoadMap

if TYPE_CHECKING:
    from rl_plugins_envs.drawing import MapRenderer

RENDER_MODES = ["ansi", "human", "rgb_array"]
MAX_TRAFFIC = 100
CITY, ELAPSED = range(2)  # indices into the state


def reset(state: np.ndarray, params: Params, rng: np.random.Generator) -> None:
    state[CITY] = params.start


def step(state: np.ndarray, road: int, params: Params, rng: np.random.Generator) -> tuple[float, bool]:
    city = int(state[CITY])
    minutes, destination = params.minutes[city, road], params.destination[city, road]
    if params.traffic:  # A log-normal factor with mean 1 and that standard deviation.
        variance = math.log1p(params.traffic * params.traffic)
        minutes *= rng.lognormal(-variance / 2, math.sqrt(variance))
    state[CITY] = destination
    state[ELAPSED] += minutes
    return 0.0 - minutes, destination == params.goal


def distinct_roads(state: np.ndarray, params: Params, masks: np.ndarray) -> None:
    """Write the mask of the actions that are not duplicates. Pickled envs refer to this function by name."""
    for road in range(len(masks)):
        masks[road] = params.distinct[int(state[CITY]), road]


def _validate_traffic(traffic: float) -> float:
    if not isinstance(traffic, int | float | np.number) or not 0 <= traffic <= MAX_TRAFFIC:
        raise ValueError(f"traffic must be a number from 0 to {MAX_TRAFFIC}, not {traffic!r}")
    return float(traffic)


class Trip:
    """The base class of TravelEnv and TravelVectorEnv, with the map, the dynamics and the exact values."""

    params: Params
    # `action_masks()` is False only for duplicates of another action, so an unmasked agent acts legally.
    masks_mark_illegal_actions = False

    def __init__(
        self,
        roads: Iterable[Road] | None = None,
        start: Hashable | None = None,
        goal: Hashable | None = None,
        traffic: float = 0.0,
        positions: Positions | None = None,
        render_mode: str | None = None,
        road_features: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        if render_mode is not None and render_mode not in RENDER_MODES:
            raise ValueError(f"render_mode must be one of {RENDER_MODES}, not {render_mode!r}")
        self.map = RoadMap(roads, start, goal, positions, road_features)
        self.cities, self.feature_names = self.map.cities, self.map.feature_names
        self.render_mode = render_mode
        tables = {
            name: getattr(self.map, name) for name in ("destination", "minutes", "distinct", "start", "goal")
        }
        params = tables | {"traffic": _validate_traffic(traffic)}
        city_count, action_count = self.map.minutes.shape
        self.dynamics = Dynamics(
            reset,
            step,
            Discrete(city_count),
            Discrete(action_count),
            2,
            action_masks=distinct_roads,
            params=params,
        )

    @property
    def features(self) -> np.ndarray:
        """The [city, action, feature] table of road features. Only the minutes affect the reward."""
        return self.map.features

    def exact_values(
        self, policy: ArrayLike | None = None, gamma: float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return V[city] and Q[city, action] of `policy`, a [city, action] table of probabilities.

        `policy=None` selects the optimal policy. The values hold for any traffic, and ignore the time limit.
        """
        # Imported here because scipy takes longer to load than all the rest of the package.
        from rl_plugins_envs.exact import solve_values

        return solve_values(self.map, policy, gamma)

    @property
    def traffic(self) -> float:
        return self.params.traffic

    @traffic.setter
    def traffic(self, traffic: float) -> None:
        self.params = self.params.replace(traffic=_validate_traffic(traffic))

    def _render_state(self, city: int, elapsed: float) -> str | np.ndarray | None:
        """Return an image or text, or print the text, according to `render_mode`."""
        title = f"{self.cities[city]} after {elapsed:.0f} minutes"
        if self.render_mode == "rgb_array":
            return self._renderer.render_frame(city, title)
        lines = [f"{title}: arrived"]
        if city != self.map.goal:
            lines = [f"{title}, heading for {self.cities[self.map.goal]}"] + [
                f"  {action}: {self.cities[self.map.destination[city, action]]}"
                f" ({self.map.minutes[city, action]:g} minutes)"
                for action in self.map.distinct[city].nonzero()[0]
            ]
        if self.render_mode == "human":
            print(*lines, sep="\n")
        return "\n".join(lines) + "\n" if self.render_mode == "ansi" else None

    @cached_property
    def _renderer(self) -> MapRenderer:
        from rl_plugins_envs.drawing import MapRenderer

        return MapRenderer(self.map)
