"""Draw a road map. pyplot is not used, so no display is needed and its global state does not change."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.path import Path

from rl_plugins_envs.road_map import RoadMap

MAX_LABELLED_CITIES = 20
ROAD_COLOR, ROUTE_COLOR, CITY_COLOR, GOAL_COLOR, CAR_COLOR = (
    "#9aa3ad",
    "#1f6fb5",
    "#30363d",
    "#2a9d58",
    "#d1352b",
)
# City names come from users, and matplotlib would parse $...$ in a name as mathtext.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}

_CAR_BODY = [(-10, -2), (-10, 2), (-6, 3), (-4, 7), (3, 7), (6, 3), (10, 2), (10, -2), (-10, -2)]
_CAR_SHAPE = Path.make_compound_path(
    Path(_CAR_BODY, closed=True), Path.circle((-5.5, -3.5), 2.3), Path.circle((5.5, -3.5), 2.3)
)


def draw_map(axes: Axes, road_map: RoadMap, route: Collection[tuple[int, int]] = ()) -> np.ndarray:
    """Draw `road_map` with the (city, action) pairs of `route` highlighted. Return the cities' positions."""
    positions = _compute_column_layout(road_map) if road_map.positions is None else road_map.positions
    leaves_city = road_map.destination != np.arange(len(positions))[:, None]
    roads = [(city, action) for city, action in np.argwhere(road_map.distinct & leaves_city)]
    curves = _compute_road_curves(road_map, positions, roads)
    has_labels = len(positions) <= MAX_LABELLED_CITIES
    is_on_route = np.array([road in route for road in roads])
    colors = np.where(is_on_route, ROUTE_COLOR, ROAD_COLOR)
    widths = np.where(is_on_route, 3.0, 1.3 if has_labels else 0.4)
    axes.add_collection(LineCollection(list(curves), colors=list(colors), linewidths=widths, zorder=1))
    x, y = positions.T
    axes.scatter(
        x, y, s=45 if has_labels else min(20, 3000 / len(positions)), color=CITY_COLOR, lw=0, zorder=3
    )
    axes.scatter(x[road_map.goal], y[road_map.goal], s=260, marker="*", color=GOAL_COLOR, zorder=4)

    if has_labels:
        box = {"boxstyle": "round,pad=0.12", "color": "white", "alpha": 0.9}
        for road, curve, color in zip(roads, curves, colors, strict=True):
            arrow = {"arrowstyle": "-|>", "color": color, "shrinkA": 0, "shrinkB": 0, "mutation_scale": 13}
            axes.annotate("", curve[17], curve[16], arrowprops=arrow, zorder=2)
            style: dict[str, Any] = (
                {"color": ROUTE_COLOR, "weight": "bold"} if road in route else {"color": CITY_COLOR}
            )
            x, y = curve[7 + 4 * (road[1] % 2)]  # Staggered, so parallel roads' labels do not overlap.
            axes.text(
                x, y, f"{road_map.minutes[road]:g}", ha="center", va="center", size=8, bbox=box, **style
            )
    for city in range(len(positions)) if has_labels else (road_map.start, road_map.goal):
        x, y = _find_label_direction(positions[city], curves)
        axes.annotate(
            str(road_map.cities[city])[:30],
            positions[city],
            (11 * x, 11 * y),
            textcoords="offset points",
            ha="center" if abs(x) < 0.4 else "left" if x > 0 else "right",
            va="center" if abs(y) < 0.4 else "bottom" if y > 0 else "top",
            size=9,
            weight="bold",
            zorder=5,
            **PLAIN_TEXT,
        )
    axes.margins(0.16, 0.09)
    axes.set_axis_off()
    return positions


class MapRenderer:
    """A renderer that caches the image of the map, and draws only the car and the title for each frame."""

    def __init__(self, road_map: RoadMap) -> None:
        figure = Figure(figsize=(6.4, 4.8), dpi=100, facecolor="white")
        self._canvas = FigureCanvasAgg(figure)
        self._axes = figure.add_axes((0.02, 0.02, 0.96, 0.9))
        self._positions = draw_map(self._axes, road_map)
        self._canvas.draw()
        self._background = self._canvas.copy_from_bbox(figure.bbox)
        (self._car,) = self._axes.plot(
            [], [], marker=_CAR_SHAPE, markersize=26, color=CAR_COLOR, clip_on=False
        )
        self._title = figure.text(0.03, 0.94, "", size=12, color=CITY_COLOR, **PLAIN_TEXT)

    def render_frame(self, city: int, title: str) -> np.ndarray:
        """Return an RGB image with the car in `city`."""
        self._canvas.restore_region(self._background)
        self._car.set_data(*self._positions[city, :, None])
        self._title.set_text(title)
        self._axes.draw_artist(self._car)
        self._axes.draw_artist(self._title)
        return np.asarray(self._canvas.buffer_rgba())[..., :3].copy()


def _compute_road_curves(
    road_map: RoadMap, positions: np.ndarray, roads: list[tuple[int, int]]
) -> np.ndarray:
    """Return points on a Bézier curve for each of `roads`. Roads between the same cities bend apart."""
    ends = [(city, road_map.destination[city, action]) for city, action in roads]
    road_counts, drawn_counts, bends = Counter(ends), Counter[tuple[int, int]](), []
    for origin, end in ends:
        is_two_way = (end, origin) in road_counts
        bend = 0.25 * (
            drawn_counts[origin, end] + (0.6 if is_two_way else (1 - road_counts[origin, end]) / 2)
        )
        # Without positions a long road could run straight through the cities between its ends.
        bends.append(bend + 0.12 * (road_map.positions is None and not is_two_way))
        drawn_counts[origin, end] += 1
    first, last = positions[np.array(ends).T]
    middle = (first + last) / 2 + np.array(bends)[:, None] * (last - first)[:, ::-1] * [1, -1]
    t = np.linspace(0, 1, 21)[:, None]
    return (1 - t) ** 2 * first[:, None] + 2 * t * (1 - t) * middle[:, None] + t**2 * last[:, None]


def _find_label_direction(position: np.ndarray, curves: np.ndarray) -> tuple[float, float]:
    """Return the unit vector that bisects the widest angle between the roads that meet at `position`."""
    nearby_points = [
        curves[(curves[:, end] == position).all(axis=1), inner] for end, inner in ((0, 2), (-1, -3))
    ]
    x, y = (np.concatenate(nearby_points) - position).T
    angles = np.sort(np.arctan2(y, x))
    gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
    middle = (angles + gaps / 2)[gaps.argmax()]
    return np.cos(middle), np.sin(middle)


def _compute_column_layout(road_map: RoadMap) -> np.ndarray:
    """Return positions for a map that has none, with one column for each number of legs to the goal."""
    successors = road_map.destination[np.arange(len(road_map.cities)), road_map.quickest_action]
    leg_counts = (np.arange(len(successors)) != road_map.goal).astype(int)
    while (successors != road_map.goal).any():
        leg_counts, successors = leg_counts + leg_counts[successors], successors[successors]
    order = np.argsort(leg_counts, kind="stable")
    rank = np.empty(len(leg_counts))
    rank[order] = np.arange(len(leg_counts)) - np.searchsorted(leg_counts[order], leg_counts[order])
    height = (rank + 0.5) / np.bincount(leg_counts)[leg_counts] + 0.08 * (leg_counts % 2)
    return np.stack([-leg_counts / leg_counts.max(), 1 - height], axis=1)
