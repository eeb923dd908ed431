"""Copying data that its owner may modify in place, such as an env's observation or info."""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch

_IMMUTABLE_TYPES = {type(None), bool, int, float, str}


def copy_data(value: Any) -> Any:
    """Copy the containers, arrays and tensors in `value`. Unlike deepcopy, share other objects, for speed."""
    value_type = type(value)
    if isinstance(value, np.ndarray):
        return copy.deepcopy(value) if value.dtype.hasobject else value.copy()
    if isinstance(value, dict):
        copied = copy.copy(value) if value_type is not dict else value.copy()
        for key, item in value.items():
            if type(item) not in _IMMUTABLE_TYPES:
                copied[key] = copy_data(item)
        return copied
    if value_type is list or value_type is tuple:
        return value_type([item if type(item) in _IMMUTABLE_TYPES else copy_data(item) for item in value])
    if value_type is set or value_type is deque:
        return value.copy()
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
