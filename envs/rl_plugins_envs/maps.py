"""Predefined and random maps, as keyword arguments for `gym.make("TravelTD-v0", ...)`."""

import math
from typing import Any

import numpy as np

MAX_CITIES = 1_000_000

# Two roads leave every city, and the optimal route is action 1 and then action 0.
# The cities are real; the features and the minutes are invented, to match the example in the docs.
NEW_YORK_TO_ATLANTA: dict[str, Any] = {
    "roads": [
        ("New York", "Harrisburg", 170),
        ("New York", "Washington DC", 300),
        ("Harrisburg", "Charleston WV", 330),
        ("Harrisburg", "Washington DC", 170),
        ("Washington DC", "Atlanta", 560),
        ("Washington DC", "Raleigh", 270),
        ("Charleston WV", "Knoxville", 280),
        ("Charleston WV", "Atlanta", 480),
        ("Raleigh", "Atlanta", 430),
        ("Raleigh", "Atlanta", 370),
        ("Knoxville", "Atlanta", 210),
        ("Knoxville", "Atlanta", 280),
    ],
    "road_features": {
        "toll": [4, 12, 6, 0, 9, 0, 0, 5, 0, 7, 3, 0],
        "scenery": [0.3, 0.1, 0.9, 0.4, 0.2, 0.3, 1.0, 0.6, 0.7, 0.2, 0.4, 0.9],
    },
    "start": "New York",
    "goal": "Atlanta",
    "positions": {
        "New York": (-74.0, 40.7),
        "Harrisburg": (-76.9, 40.3),
        "Washington DC": (-77.0, 38.9),
        "Charleston WV": (-81.6, 38.3),
        "Raleigh": (-78.6, 35.8),
        "Knoxville": (-83.9, 36.0),
        "Atlanta": (-84.4, 33.7),
    },
}


def random_map(n_cities: int, seed: int | None = None, features: bool = False) -> dict[str, Any]:
    """Return a map of `n_cities` on a jittered grid, with two-way roads between neighbours.

    The start and the goal are at opposite ends. With `features`, the same roads also have a toll and scenery.
    """
    if not isinstance(n_cities, int | np.integer) or not 2 <= n_cities <= MAX_CITIES:
        raise ValueError(f"n_cities must be an integer from 2 to {MAX_CITIES:,}, not {n_cities!r}")
    rng = np.random.default_rng(seed)
    width = math.ceil(math.sqrt(n_cities))
    city = np.arange(n_cities)
    positions = np.stack([city % width, city // width], axis=1) + rng.uniform(-0.25, 0.25, (n_cities, 2))

    west = city[:-1][city[1:] % width != 0]
    south = city[:-width]
    pairs = np.concatenate([np.stack([west, west + 1], axis=1), np.stack([south, south + width], axis=1)])
    distance = np.linalg.norm(positions[pairs[:, 0]] - positions[pairs[:, 1]], axis=1)
    minutes = np.rint(distance * rng.uniform(40, 100, len(pairs))).astype(int)

    roads = np.concatenate([np.column_stack([pairs, minutes]), np.column_stack([pairs[:, ::-1], minutes])])
    # Shuffled within each city, so that an action does not correspond to a compass direction.
    order = np.lexsort((rng.random(len(roads)), roads[:, 0]))
    roads, pair_indices = roads[order], order % len(pairs)
    toll, scenery = (
        rng.integers(1, 9, len(pairs)) * (rng.random(len(pairs)) < 0.3),
        rng.random(len(pairs)) ** 2,
    )
    road_features = {"toll": toll[pair_indices].tolist(), "scenery": scenery[pair_indices].round(2).tolist()}
    names = [f"City {i}" for i in range(n_cities)]
    return {
        "roads": [(names[origin], names[end], time) for origin, end, time in roads.tolist()],
        "start": names[0],
        "goal": names[-1],
        "positions": dict(zip(names, map(tuple, positions.tolist()), strict=True)),
    } | ({"road_features": road_features} if features else {})
