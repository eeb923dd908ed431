"""The keywords and `custom_objects` of `load`. As in SB3, they may name any attribute that a file holds."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from rl_plugins_envs import checks

# SB3's attributes, and the constructor's arguments that they come from.
ALIASES = {
    "lr_schedule": "learning_rate",
    "policy_class": "policy",
    "_stats_window_size": "stats_window_size",
}
# The next `learn` resets the env and computes these again, so a supplied value replaces nothing.
TRANSIENT_ATTRIBUTES = {
    "_last_obs",
    "_last_original_obs",
    "_last_episode_starts",
    "_current_progress_remaining",
    "_num_timesteps_at_start",
    "start_time",
    "batch_norm_stats",
    "batch_norm_stats_target",
}
# SB3's attributes for features that not every algorithm has, and the value that disables each.
DISABLED_FEATURES = {
    "action_noise": None,
    "use_sde": False,
    "use_sde_at_warmup": False,
    "sde_sample_freq": -1,
}

type FieldEntries = dict[str, dict[str, Any]]


def merge_overrides(
    keywords: dict[str, Any], custom_objects: dict[str, Any], schedule_names: Iterable[str]
) -> dict[str, Any]:
    """Return `custom_objects` and `keywords`, which take precedence, under the constructor's names.

    `schedule_names` are the schedules that the algorithm accepts.
    """
    # Scripts for any algorithm, such as RL Zoo's, also pass the schedules of other algorithms.
    absent = {"clip_range", "exploration_schedule"} - {*schedule_names}
    custom_objects = {name: value for name, value in custom_objects.items() if name not in absent}
    return _resolve_aliases(custom_objects) | _resolve_aliases(keywords)


def _resolve_aliases(values: dict[str, Any]) -> dict[str, Any]:
    resolved = {argument: values[alias] for alias, argument in ALIASES.items() if alias in values}
    return {name: value for name, value in values.items() if name not in ALIASES} | resolved


def convert_to_sb3_names(overrides: dict[str, Any]) -> dict[str, Any]:
    """Return a copy that also has each value under the name of its attribute in SB3's files."""
    return overrides | {alias: overrides[name] for alias, name in ALIASES.items() if name in overrides}


def drop_unused_overrides(overrides: dict[str, Any], setting_names: Iterable[str]) -> None:
    """Remove the `overrides` that have no effect, and reject any that enables an unsupported feature."""
    for name in TRANSIENT_ATTRIBUTES:
        overrides.pop(name, None)
    for name in DISABLED_FEATURES.keys() & overrides.keys() - {*setting_names}:
        if (value := overrides.pop(name)) != DISABLED_FEATURES[name]:
            raise ValueError(f"{name} must be {DISABLED_FEATURES[name]!r} for this algorithm, not {value!r}")


def pop_state_overrides(overrides: dict[str, Any], has_epsilon: bool) -> FieldEntries:
    """Remove the counters and recent episodes, and return them as entries of a model file's fields."""
    fields: FieldEntries = {}
    for name, (validate, *destinations) in (
        STATE_OVERRIDES | (EPSILON_OVERRIDES if has_epsilon else {})
    ).items():
        if name in overrides:
            value = validate(name, overrides.pop(name))
            for field, key in destinations:
                fields.setdefault(field, {})[key] = value
    return fields


def _validate_episode_infos(name: str, infos: Any) -> list[Any]:
    try:
        infos = [] if infos is None else list(infos)
        for info in infos:
            math.isfinite(info["r"] + info["l"])
    except TypeError, LookupError:
        raise ValueError(f'{name} must hold dicts with the numbers "r" and "l", not {infos!r}') from None
    return infos


def _validate_successes(name: str, successes: Any) -> list[float]:
    try:
        return [] if successes is None else list(map(float, successes))
    except TypeError, ValueError:
        raise ValueError(f"{name} must hold numbers or bools, not {successes!r}") from None


type StateTable = dict[str, tuple[Callable[[str, Any], Any], *tuple[tuple[str, str], ...]]]

# For each attribute: its validator, and each (field, key) of a model file that it replaces.
STATE_OVERRIDES: StateTable = {
    "num_timesteps": (checks.validate_int, ("counters", "num_timesteps"), ("progress", "rollout_start")),
    "_total_timesteps": (checks.validate_int, ("counters", "total_timesteps"), ("counters", "first_total")),
    "_n_updates": (checks.validate_int, ("counters", "n_updates")),
    "_episode_num": (checks.validate_int, ("episodes", "count")),
    "ep_info_buffer": (_validate_episode_infos, ("episodes", "infos")),
    "ep_success_buffer": (_validate_successes, ("episodes", "successes")),
}
EPSILON_OVERRIDES: StateTable = {
    "_n_calls": (checks.validate_int, ("progress", "n_calls")),
    "exploration_rate": (checks.validate_number, ("progress", "exploration_rate")),
}
