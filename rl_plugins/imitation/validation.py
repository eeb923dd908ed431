"""Validating a user's arrays of steps against the env's spaces."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_plugins.experience.envs import convert_to_vec_env
from rl_plugins.spaces.actions import ActionLayout
from rl_plugins.spaces.observations import ObservationLayout

# Describes the step at an index for error messages, as in "episode 2, step 7".
type StepLocator = Callable[[int], str]


def get_spaces(env: Any) -> tuple[Any, Any]:
    """Return the observation and action space of an env, an env id, a vector env or a pair of spaces."""
    if isinstance(env, str):
        with contextlib.closing(convert_to_vec_env(env)) as venv:
            return get_spaces(venv)
    names = ("observation_space", "action_space")
    pair: Sequence[Any] = (
        env
        if isinstance(env, tuple)
        else [getattr(env, f"single_{name}", getattr(env, name, None)) for name in names]
    )
    if len(pair) != 2 or not all(isinstance(space, spaces.Space) for space in pair):
        raise ValueError(
            f"env must be an id, an env, or (observation_space, action_space), not {type(env).__name__}"
        )
    ObservationLayout(pair[0]), ActionLayout(pair[1])  # These reject unsupported spaces.
    return pair[0], pair[1]


def is_same_space(first: Any, second: Any) -> bool:
    """Return whether two spaces are equal, ignoring the order of Dict keys and the dtype of categories."""
    if isinstance(first, spaces.Dict) and isinstance(second, spaces.Dict):
        return first.keys() == second.keys() and all(is_same_space(first[key], second[key]) for key in first)
    if type(first) is type(second) and isinstance(first, spaces.Discrete | spaces.MultiDiscrete):
        return np.array_equal(_get_bounds(first), _get_bounds(second))
    return first == second


def validate_values(
    name: str, raw_values: Any, space: Any, step_count: int, locate_step: StepLocator, bounded: bool = False
) -> Any:
    """Return a copy of `raw_values` with the shape and dtype of `space` for each of `step_count` steps.

    Floats may be outside their Box, unless `bounded` is set.
    """
    if isinstance(space, spaces.Dict):
        if not isinstance(raw_values, dict):
            raw_values = concatenate_steps(
                [{key: np.asarray(part)[None] for key, part in dict(step).items()} for step in raw_values]
            )
        if raw_values.keys() != space.spaces.keys():
            raise ValueError(
                f"{name} have the keys {sorted(raw_values)}, and the space has {sorted(space.spaces)}"
            )
        return {
            key: validate_values(f"{name}[{key!r}]", raw_values[key], part, step_count, locate_step)
            for key, part in space.items()
        }

    values = _convert_to_array(name, raw_values, space.shape, step_count, locate_step)
    if space.dtype.kind == "f":
        with np.errstate(over="ignore"):
            values = values.astype(space.dtype)
    if values.dtype.kind == "f":
        _raise_if_invalid(name, values, ~np.isfinite(values), "is not a finite number", locate_step)
        if space.dtype.kind != "f":
            _raise_if_invalid(name, values, values != values.round(), "is not a whole number", locate_step)
    if bounded or space.dtype.kind != "f":
        low, high = _get_bounds(space)
        _raise_if_invalid(name, values, (values < low) | (values > high), f"is outside {space}", locate_step)
    return values.astype(space.dtype, copy=space.dtype.kind != "f")


def validate_flags(
    name: str, raw_values: Any, step_count: int, locate_step: StepLocator | None
) -> np.ndarray:
    """Return `raw_values`, which must be 0 or 1 for each step, as a bool array."""
    return validate_values(
        name, raw_values, spaces.Discrete(2), step_count, locate_step or "step {}".format
    ).astype(bool)


def find_episode_ends(
    step_count: int, labels: Any, flags: Iterable[np.ndarray], locate_step: StepLocator | None
) -> np.ndarray:
    """Return the index of each episode's last step. With no `labels` or `flags`, there is one episode."""
    locate_step = locate_step or "step {}".format
    flagged = np.logical_or.reduce([np.zeros(step_count, dtype=bool), *flags])
    ends = flagged.copy()
    if labels is not None:
        if (labels := np.asarray(labels)).shape != (step_count,):
            raise ValueError(
                f"episodes needs a label for each of the {step_count:,} steps, and has shape {labels.shape}"
            )
        ends[:-1] = labels[1:] != labels[:-1]
        if len(early_ends := np.flatnonzero(flagged[:-1] & ~ends[:-1])):
            raise ValueError(
                f"episode {labels[early_ends[0]]} is marked as ended at {locate_step(early_ends[0])}, but "
                "has later steps"
            )
        starts = np.flatnonzero(np.r_[True, ends[:-1]])
        if len(repeated_starts := np.delete(starts, np.unique(labels[starts], return_index=True)[1])):
            raise ValueError(
                f"episode {labels[repeated_starts[0]]} reappears at {locate_step(repeated_starts[0])}; its "
                "steps must be consecutive"
            )
    ends[-1] = True
    return np.flatnonzero(ends)


def get_length(values: Any) -> int:
    """Return `len(values)`, or 0 if `values` has no length."""
    try:
        return len(values)
    except TypeError:
        return 0


def select_steps(values: Any, index: Any) -> Any:
    """Return `values[index]`, for an array or for each array of a dict."""
    return {key: part[index] for key, part in values.items()} if isinstance(values, dict) else values[index]


def concatenate_steps(batches: list[Any]) -> Any:
    """Concatenate arrays, or dicts of arrays, along the axis of steps."""
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def _convert_to_array(
    name: str, raw_values: Any, shape: tuple[int, ...], step_count: int, locate_step: StepLocator
) -> np.ndarray:
    """Return a numeric array of shape `(step_count, *shape)`, or raise for the first invalid step."""
    if (count := get_length(raw_values)) != step_count:
        raise ValueError(
            f"there are {count:,} {name} and {step_count:,} actions: each step needs one of each"
        )
    try:
        values = np.asarray(raw_values)
        values = values if values.dtype.kind in "biuf" else np.array(values.tolist(), dtype=float)
    except ValueError, TypeError:
        values = None
    # A scalar may be given with or without an axis of length 1.
    if values is not None and np.squeeze(values[0]).shape == np.squeeze(np.empty(shape, bool)).shape:
        return values.reshape(step_count, *shape)
    for step, value in enumerate(raw_values):
        try:
            actual_shape = np.asarray(value, dtype=float).shape
        except ValueError, TypeError:
            raise ValueError(f"{name} at {locate_step(step)}: {value!r} is not numeric") from None
        if actual_shape != shape:
            raise ValueError(
                f"{name} at {locate_step(step)}: the shape is {actual_shape}, and the space's is {shape}"
            )
    raise ValueError(f"{name} are not an array of numbers")


def _get_bounds(space: Any) -> tuple[Any, Any]:
    """Return the inclusive lower and upper bounds of `space`."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    return space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1


def _raise_if_invalid(
    name: str, values: np.ndarray, is_invalid: np.ndarray, problem: str, locate_step: StepLocator
) -> None:
    if is_invalid.any():
        index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        raise ValueError(f"{name} at {locate_step(int(index[0]))}: {values[index]:g} {problem}")
