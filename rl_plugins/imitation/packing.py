"""Packing demonstrations into the rows that our networks take."""

from typing import Any

import numpy as np

from rl_plugins.imitation.demonstrations import Demonstrations
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout


def require_demonstrations(value: object) -> Demonstrations:
    if not isinstance(value, Demonstrations):
        raise ValueError(f"demonstrations must be Demonstrations, not a {type(value).__name__}")
    return value


def pack_observations(layout: ObservationLayout, observations: Any) -> np.ndarray:
    rows = layout.allocate_rows(len(layout.parts[0].select_value(observations)))
    layout.make_writer(rows)[:] = observations
    return rows


def pack_actions(layout: ActionLayout, actions: Any) -> np.ndarray:
    return (np.asarray(actions) - layout.start).reshape(-1, layout.width).astype(np.float32)
