"""Inferring from an off-policy SB3 model's own state that VecNormalize scaled its observations.

SB3 does not record it. The model's latest observation is the network's input, and its latest original
observation is always raw. They differ without VecNormalize too, as the original one is then a step older. So
only a network input that the raw observations could not have been counts as evidence.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

DEFAULT_CLIP = 10.0  # VecNormalize's clip_obs
# Normalised inputs have a root mean square near 1. Estimates of it stay below this.
MAX_NORMALIZED_RMS = 3.0
# The factor by which an estimate must exceed a bound of the space.
RMS_MARGIN = 1.25


def detect_normalization(
    space: object, last_obs: Any, original_obs: Any, input_rms: np.ndarray | None
) -> bool:
    """Return whether the network's inputs cannot have been raw observations of `space`.

    `last_obs` is the latest input, and may be missing. `original_obs` is the latest raw observation, and
    `input_rms` is from `estimate_input_rms`.
    """
    if input_rms is not None and input_rms.max(initial=0) > MAX_NORMALIZED_RMS:
        return False
    if isinstance(space, spaces.Dict) and isinstance(last_obs, dict) and isinstance(original_obs, dict):
        return any(detect_normalization(space[k], last_obs.get(k), original_obs.get(k), None) for k in space)
    if not (isinstance(space, spaces.Box) and _is_batch(original_obs, space)):
        return False
    obeys_bounds = _is_in_bounds(original_obs, space)
    if _is_batch(last_obs, space):
        if last_obs.dtype == np.float32 and np.float32 not in (space.dtype, original_obs.dtype):
            return True  # VecNormalize returns float32.
        if obeys_bounds and not _is_in_bounds(last_obs, space):
            return True
    if input_rms is None or input_rms.size != space.low.size:
        return False
    largest_values = np.maximum(np.abs(space.low, dtype=float), np.abs(space.high, dtype=float)).ravel()
    if obeys_bounds and (input_rms > RMS_MARGIN * largest_values).any():
        return True
    magnitudes = np.abs(original_obs, dtype=float).reshape(-1, input_rms.size)
    return bool((magnitudes > DEFAULT_CLIP * np.maximum(input_rms, 1)).any())


def estimate_input_rms(optimizer_state: dict[str, Any]) -> np.ndarray | None:
    """Return the root mean square of each input of a linear first layer, from the state of its Adam.

    A weight's gradient is its bias's gradient times the input, so their second moments give that ratio.
    """
    weight, bias = (np.asarray(_get_second_moment(optimizer_state, index), dtype=float) for index in (0, 1))
    if weight.ndim != 2 or bias.shape != weight.shape[:1] or not bias.sum() > 0:
        return None
    return np.sqrt(weight.sum(axis=0) / bias.sum())


def _get_second_moment(optimizer_state: dict[str, Any], index: int) -> Any:
    moment = optimizer_state["state"].get(index, {}).get("exp_avg_sq")
    return 0.0 if moment is None else moment.numpy(force=True)


def has_float_values(obs: object) -> bool:
    """Return whether `obs` could be VecNormalize's output: it has floats, or a value of unknown type."""
    if isinstance(obs, dict):
        return any(map(has_float_values, obs.values()))
    return not isinstance(obs, np.ndarray) or obs.dtype.kind == "f"


def _is_batch(obs: object, space: spaces.Box) -> bool:
    return isinstance(obs, np.ndarray) and obs.shape[1:] == space.shape


def _is_in_bounds(obs: np.ndarray, space: spaces.Box) -> bool:
    tolerance = 1e-5 * np.maximum(np.abs(obs, dtype=float), 1)
    return bool(((obs + tolerance >= space.low) & (obs - tolerance <= space.high)).all())
