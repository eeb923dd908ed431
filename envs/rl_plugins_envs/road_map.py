"""A validated road map, as tables indexed by city and action."""

import difflib
import heapq
import math
import reprlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from rl_plugins_envs.maps import NEW_YORK_TO_ATLANTA

type Road = tuple[Hashable, Hashable, float]
Positions = Mapping[Any, Sequence[float]]

MAX_TABLE_CELLS = 20_000_000


class RoadMap:
    """A directed graph of cities, with the tables `destination[city, action]` and `minutes[city, action]`.

    In a city with fewer roads than there are actions, action `a` takes road `a % road_count`, and `distinct`
    is False for the duplicates. The goal has a self-loop of 0 minutes. `quickest[city]` is the shortest time
    to the goal, and `quickest_action[city]` is the first action of that path.
    """

    def __init__(
        self,
        roads: Iterable[Road] | None = None,
        start: Hashable | None = None,
        goal: Hashable | None = None,
        positions: Positions | None = None,
        road_features: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        if roads is None:
            default = NEW_YORK_TO_ATLANTA
            roads = default["roads"]
            start = default["start"] if start is None else start
            goal = default["goal"] if goal is None else goal
            positions = default["positions"] if positions is None else positions
            road_features = default["road_features"] if road_features is None else road_features
        elif start is None or goal is None:
            raise ValueError(f"roads= needs start= and goal= to be city names, not {start!r} and {goal!r}")
        valid_roads = [_validate_road(road) for road in roads]
        if not valid_roads:
            raise ValueError("roads= is empty; expected at least one (from, to, minutes)")

        self.cities: list[Any] = list(dict.fromkeys(city for road in valid_roads for city in road[:2]))
        self._index = {city: i for i, city in enumerate(self.cities)}
        self.start = self._get_city_index(start, "start")
        self.goal = self._get_city_index(goal, "goal")
        if self.start == self.goal:
            raise ValueError(f"start and goal are both {start!r}; expected two different cities")

        outgoing_roads: list[list[tuple[int, float]]] = [[] for _ in self.cities]
        for origin, end, minutes in valid_roads:
            outgoing_roads[self._index[origin]].append((self._index[end], minutes))
        outgoing_roads[self.goal] = [(self.goal, 0.0)]
        self.quickest, self.quickest_action = _find_shortest_paths(outgoing_roads, self.goal)
        self._validate_reachability(outgoing_roads)
        self._build_tables(outgoing_roads)
        self._origins = np.array([self._index[road[0]] for road in valid_roads])
        self._extras = {
            name: _validate_feature(name, values, len(valid_roads))
            for name, values in dict(road_features or {}).items()
        }
        self.feature_names = ["minutes", *self._extras]
        self.positions = None if positions is None else self._validate_positions(positions)

    @cached_property
    def features(self) -> np.ndarray:
        """The [city, action, feature] table, in the order of `feature_names`."""
        counts = np.bincount(self._origins, minlength=len(self.cities))
        sorted_indices = (counts.cumsum() - counts)[:, None] + np.arange(self.minutes.shape[1]) % counts.clip(
            1
        )[:, None]
        road = np.argsort(self._origins, kind="stable").take(sorted_indices, mode="clip")
        table = np.stack([self.minutes, *(values[road] for values in self._extras.values())], axis=-1)
        table[self.goal] = 0
        return table

    def _get_city_index(self, city: Hashable, parameter_name: str) -> int:
        if not isinstance(city, Hashable) or city not in self._index:
            matches = difflib.get_close_matches(str(city), map(str, self.cities[:10_000]), n=1)
            hint = f"; did you mean {matches[0]!r}?" if matches else ""
            raise ValueError(f"{parameter_name} {city!r} is on no road of the map{hint}")
        return self._index[city]

    def _validate_reachability(self, outgoing_roads: list[list[tuple[int, float]]]) -> None:
        """Raise ValueError if a city has no outgoing road, or no path to the goal."""
        goal = self.cities[self.goal]
        dead_end = next((self.cities[city] for city, roads in enumerate(outgoing_roads) if not roads), None)
        problems = []
        if dead_end is not None:
            problems.append(f"{dead_end!r} is a dead end: no road leaves it")
        is_unreachable = np.isinf(self.quickest)
        if is_unreachable[self.start] or (is_unreachable.any() and not problems):
            city = self.cities[self.start if is_unreachable[self.start] else is_unreachable.argmax()]
            problems.append(f"the goal {goal!r} is unreachable from {city!r}")
        if problems:
            raise ValueError("; ".join(problems) + " (roads are one-way)")

    def _build_tables(self, outgoing_roads: list[list[tuple[int, float]]]) -> None:
        counts = np.array([len(roads) for roads in outgoing_roads])
        if len(counts) * counts.max() > MAX_TABLE_CELLS:
            raise ValueError(
                f"{counts.max():,} roads leave {self.cities[counts.argmax()]!r} and there are "
                f"{len(counts):,} cities: their product may be at most {MAX_TABLE_CELLS:,}"
            )
        road_rows = np.array([road for roads in outgoing_roads for road in roads])
        actions = np.arange(counts.max())
        road = (counts.cumsum() - counts)[:, None] + actions % counts[:, None]
        self.destination: np.ndarray = road_rows[road, 0].astype(np.int64)
        self.minutes: np.ndarray = road_rows[road, 1]
        self.distinct: np.ndarray = actions < counts[:, None]
        self.distinct[self.goal] = True

    def _validate_positions(self, positions: Positions) -> np.ndarray:
        """Return `positions` as a [city, 2] array."""
        for city in self.cities:
            point = positions.get(city, ())
            if len(point) != 2 or not all(isinstance(x, Real) and math.isfinite(x) for x in point):
                raise ValueError(
                    f"positions= needs a finite (x, y) for {city!r}, not {positions.get(city)!r}"
                )
        return np.array([positions[city] for city in self.cities], dtype=float)


def _validate_road(road: Any) -> Road:
    try:
        origin, end, minutes = road
        hash((origin, end))
    except TypeError, ValueError:
        raise ValueError(f"road {road!r} is not (from, to, minutes)") from None
    if isinstance(minutes, bool) or not isinstance(minutes, Real) or not 0 <= float(minutes) < math.inf:
        raise ValueError(
            f"the road from {origin!r} to {end!r} takes {minutes!r} minutes: "
            "expected a finite, non-negative number"
        )
    return origin, end, float(minutes)


def _validate_feature(name: str, values: Sequence[float], road_count: int) -> np.ndarray:
    array = np.asarray(values)
    if name == "minutes":
        raise ValueError("road_features= has the key 'minutes', which is reserved for the times in roads=")
    if array.shape != (road_count,) or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise ValueError(
            f"the feature {name!r} needs one finite number for each of the {road_count:,} roads,"
            f" not {reprlib.repr(values)}"
        )
    return array.astype(float)


def _find_shortest_paths(
    outgoing_roads: list[list[tuple[int, float]]], goal: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each city's minimum minutes to `goal` and its optimal action, by Dijkstra's algorithm."""
    incoming_roads: list[list[tuple[int, int, float]]] = [[] for _ in outgoing_roads]
    for city, roads in enumerate(outgoing_roads):
        for action, (end, minutes) in enumerate(roads):
            incoming_roads[end].append((city, action, minutes))
    distances, best_actions = [math.inf] * len(outgoing_roads), [0] * len(outgoing_roads)
    distances[goal] = 0.0
    frontier = [(0.0, goal)]
    while frontier:
        remaining, end = heapq.heappop(frontier)
        if remaining > distances[end]:
            continue
        for city, action, minutes in incoming_roads[end]:
            if minutes + remaining < distances[city]:
                distances[city], best_actions[city] = minutes + remaining, action
                heapq.heappush(frontier, (distances[city], city))
    return np.array(distances), np.array(best_actions)
