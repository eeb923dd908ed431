"""Validators of single arguments. Each returns a built-in value, or raises a ValueError that names `name`."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def validate_number(
    name: str, value: Any, low: float = 0, high: float = math.inf, exclusive_low: bool = False
) -> float:
    """Return `value` as a float in [`low`, `high`], or in (`low`, `high`] with `exclusive_low`."""
    if not _is_number(value) or not low <= value <= high or (exclusive_low and value == low):
        lower_bound = f"above {low}" if exclusive_low else f"of at least {low}"
        upper_bound = f" and at most {high:g}" if high < math.inf else ""
        raise ValueError(f"{name} must be a number {lower_bound}{upper_bound}, not {value!r}")
    return float(value)


def validate_int(name: str, value: Any, low: int = 0, high: int = 2**63 - 1) -> int:
    """Return `value` as an int in [`low`, `high`]. An integral float, such as 1e5, is accepted."""
    if not _is_number(value) or not low <= value < math.inf or value != int(value):
        raise ValueError(f"{name} must be an integer of at least {low}, not {value!r}")
    if value > high:
        raise ValueError(f"{name} may be at most {high:,}, not {value!r}")
    return int(value)


def validate_bool(name: str, value: Any) -> bool:
    """Return `value` as a bool. The integers 0 and 1 are accepted."""
    if not (isinstance(value, Integral | np.bool_) and value in (0, 1)):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def validate_choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")
    return str(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
