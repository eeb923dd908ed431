"""Converting schedules to and from data, since a file cannot hold a function."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from rl_plugins.storage.purity import find_constants
from rl_plugins_envs import checks

# The values of `progress_remaining` at which a schedule is tabulated.
KNOTS = np.linspace(0, 1, 1001)


class MissingSchedule(NamedTuple):
    """A placeholder for a schedule that a file could not hold. `name` is the keyword of `load` for it."""

    name: str

    def __call__(self, progress_remaining: float) -> float:
        raise ValueError(
            f"the file could not hold the schedule for {self.name}, which may depend on more than the "
            f"progress: to continue training, pass {self.name}= to load"
        )


def is_constant(schedule: Schedule) -> bool:
    return type(unwrap_schedule(schedule)) is ConstantSchedule


def is_linear(schedule: Schedule) -> bool:
    return type(unwrap_schedule(schedule)) is LinearSchedule


def is_missing(schedule: Schedule) -> bool:
    return type(unwrap_schedule(schedule)) is MissingSchedule


def require_schedule(schedule: Schedule) -> None:
    """Raise ValueError if `schedule` is a MissingSchedule."""
    if is_missing(schedule):
        schedule(1.0)


def encode_schedule(model: BaseAlgorithm, name: str) -> Any:
    """Return the model's schedule `name` as None, a number, {"linear": ...}, a table or {"missing": True}.

    A function is called only if it is pure, and nothing that it reads has changed since it was assigned.
    """
    schedule = unwrap_schedule(getattr(model, name))
    if schedule is None or type(schedule) is LinearSchedule:
        return encode_builtin_schedule(schedule)
    if _is_table(schedule):
        return schedule.keywords["fp"]
    if type(schedule) is ConstantSchedule:
        values = np.array([schedule.val], dtype=float)
    elif (constants := find_constants(schedule)) and constants == vars(model)["_schedule_constants"][name]:
        values = _tabulate_schedule(schedule)
    else:
        values = np.array([math.nan])
    if not ((values >= 0) & (values <= 1e30)).all():
        return {"missing": True}
    return values.item(0) if (values == values[0]).all() else values


def encode_builtin_schedule(schedule: Any) -> Any:
    """Encode None, a number, a ConstantSchedule or a LinearSchedule, as `encode_schedule` does."""
    if type(schedule) is LinearSchedule:
        return {"linear": [float(x) for x in (schedule.start, schedule.end, schedule.end_fraction)]}
    return schedule.val if type(schedule) is ConstantSchedule else schedule


def decode_schedule(data: Any, name: str) -> Any:
    """Invert `encode_schedule`. Any result but a MissingSchedule can be unpickled without rl_plugins."""
    match data:
        case None:
            return None
        case np.ndarray():
            if data.shape != KNOTS.shape:
                raise ValueError(f"the table for {name} has shape {data.shape}; expected {KNOTS.shape}")
            return functools.partial(np.interp, xp=KNOTS, fp=data.astype(float))
        case {"linear": numbers}:
            return LinearSchedule(*(checks.validate_number(name, x, -math.inf) for x in numbers))
        case {"missing": True}:
            return MissingSchedule(name)
    return checks.validate_number(name, data)


def _tabulate_schedule(schedule: Schedule) -> np.ndarray:
    """Return the values of `schedule` at KNOTS, or NaN if it raises an error."""
    try:
        with np.errstate(all="ignore"):
            return np.array([float(schedule(knot)) for knot in KNOTS.tolist()])
    except Exception:  # A schedule may be undefined at a progress that the run never reaches.
        return np.array([math.nan])


def _is_table(schedule: Any) -> bool:
    """Return whether `schedule` is an interpolated table from `decode_schedule`."""
    is_interpolation = type(schedule) is functools.partial and schedule.func is np.interp
    return is_interpolation and np.array_equal(schedule.keywords.get("xp", ()), KNOTS)


def unwrap_schedule(schedule: Any) -> Any:
    """Return the schedule inside any FloatSchedule wrappers."""
    return unwrap_schedule(schedule.value_schedule) if type(schedule) is FloatSchedule else schedule
