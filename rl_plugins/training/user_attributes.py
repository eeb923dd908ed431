"""Saving and restoring what users add to a model: attributes, and a subclass's constructor arguments."""

import functools
import inspect
import warnings
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from rl_plugins.storage.classes import is_package_class
from rl_plugins.storage.values import Unavailable, find_unavailable, is_storable
from rl_plugins.training.settings import is_assignable
from rl_plugins.utils.copying import copy_data

OPTIONAL_STATE = {"replay_buffer", "ep_info_buffer", "ep_success_buffer"}
# SB3's attributes that a model file never holds. `lr_schedule` is saved as `learning_rate`.
NEVER_SAVED = {
    *("_last_obs", "_last_original_obs", "_last_episode_starts", "action_noise", "lr_schedule"),
    *("start_time", "_num_timesteps_at_start", "_current_progress_remaining"),
}


def get_setting_defaults(cls: type) -> dict[str, Any]:
    """Return the default of each setting of our constructor, and of those that it forwards keywords to."""
    defaults: dict[str, Any] = {}
    for base in filter(is_package_class, cls.__mro__):
        if "__init__" in vars(base):
            parameters = _list_init_parameters(base)
            defaults |= {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}
            if all(p.kind is not p.VAR_KEYWORD for p in parameters):
                break
    return {
        name: value for name, value in defaults.items() if name not in ("env", "device", "_init_setup_model")
    }


def list_setting_names(cls: type) -> list[str]:
    return list(get_setting_defaults(cls))


def list_subclass_arguments(cls: type) -> set[str]:
    """Return the names of the constructor arguments that the user's subclasses have added."""
    parameters = [p for subclass in _list_user_subclasses(cls) for p in _list_init_parameters(subclass)]
    names = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return names - {*list_setting_names(cls), "env", "device"}


def describe_constructor_call(cls: type, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Return the argument names and added values of a call of a user's subclass, or None for our classes.

    `load` repeats that call, since the subclass may not accept, or may itself set, some of our arguments.
    """
    if not (subclasses := _list_user_subclasses(cls)):
        return None
    positional = [
        p.name
        for subclass in subclasses
        for p in _list_init_parameters(subclass)
        if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    policy, *other_settings = list_setting_names(cls)
    arguments = (
        dict(zip(dict.fromkeys([*positional, policy, "env", *other_settings]), args, strict=False)) | kwargs
    )
    added_names = arguments.keys() - {*list_setting_names(cls), "env", "device"}
    return {
        "class": cls.__name__,
        "names": list(arguments),
        "own": copy_data(_encode_entries({name: arguments[name] for name in added_names})),
    }


def _encode_entries(values: dict[str, Any]) -> dict[str, Any]:
    """Tag each value as a "value", as the "state" of a module or optimiser, or as an "unsaved" type."""
    entries = {}
    for name, value in values.items():
        has_state = isinstance(value, torch.nn.Module | torch.optim.Optimizer)
        tag, value = ("state", dict(value.state_dict())) if has_state else ("value", value)
        entries[name] = {tag: value} if is_storable(value) else {"unsaved": type(values[name]).__name__}
    return entries


def get_user_attributes(model: BaseAlgorithm) -> dict[str, Any]:
    """Return the attributes of `model` that neither our classes nor SB3's define."""
    library_names = _list_library_attributes(type(model))
    return {
        name: value for name, value in vars(model).items() if name not in library_names and name[:2] != "__"
    }


def resolve_excluded_names(
    model: BaseAlgorithm, exclude: set[str], include: set[str], default_exclude: set[str]
) -> set[str]:
    """Validate the `exclude` and `include` of `save`, and return the names that it omits."""
    cls = type(model)
    settings = set(list_setting_names(cls))
    optional = {*OPTIONAL_STATE, *(name for name in settings if is_assignable(cls, name))}
    if required := (exclude - default_exclude - optional - NEVER_SAVED) & _list_library_attributes(cls):
        raise ValueError(f"exclude has {sorted(required)}, without which the model could not be loaded")
    if unsaved := (include - optional - settings) & _list_library_attributes(cls):
        raise ValueError(f"include has {sorted(unsaved)}; expected replay_buffer or attributes of your own")
    return (exclude | default_exclude) - include


def make_file_fields(model: BaseAlgorithm, call: dict[str, Any] | None, excluded: set[str]) -> dict[str, Any]:
    """Return the fields "constructor" and "attributes". `call` is from `describe_constructor_call`."""
    return {
        "constructor": call and call | {"own": {n: v for n, v in call["own"].items() if n not in excluded}},
        "attributes": _encode_entries(
            {n: v for n, v in get_user_attributes(model).items() if n not in excluded}
        ),
    }


def restore_arguments(saved: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the `saved` constructor arguments that are not in `overrides`. Warn of unavailable ones."""
    arguments = {}
    for name, entry in saved.items():
        if name not in overrides:
            if unavailable := find_unavailable(value := entry.get("value", Unavailable(""))):
                _warn_caller(
                    f"the file could not hold the argument {name}: pass {name}= to load. {unavailable.reason}"
                )
            else:
                arguments[name] = value
    return arguments


def restore_attributes(model: object, saved: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Assign the `saved` attributes that are not in `overrides` to `model`. Warn of unavailable ones."""
    library_names = _list_library_attributes(type(model))
    for name, entry in saved.items():
        if name in library_names or name in overrides:
            continue
        existing = vars(model).get(name)
        if "state" in entry and isinstance(existing, torch.nn.Module | torch.optim.Optimizer):
            existing.load_state_dict(entry["state"])
        elif "value" in entry and not find_unavailable(value := entry["value"]):
            if isinstance(existing, torch.Tensor) and getattr(value, "shape", None) == existing.shape:
                existing.data.copy_(torch.as_tensor(value))  # An optimiser may hold it.
            else:
                vars(model)[name] = value
        elif not hasattr(model, name):
            _warn_caller(
                f"the file could not hold the attribute {name}: set it again, or give it to save's exclude"
            )


def _warn_caller(message: str) -> None:
    """Issue a warning that is attributed to the first frame outside this directory."""
    warnings.warn(
        message.strip(), skip_file_prefixes=(__file__.removesuffix("user_attributes.py"),), stacklevel=2
    )


@functools.cache
def _list_init_parameters(cls: type) -> list[inspect.Parameter]:
    return list(inspect.signature(vars(cls)["__init__"]).parameters.values())[1:]


def _list_user_subclasses(cls: type) -> list[type]:
    """Return the classes with a constructor that precede the first of ours in the MRO of `cls`."""
    classes = [base for base in cls.__mro__ if "__init__" in vars(base)]
    return classes[: list(map(is_package_class, classes)).index(True)]


def _list_library_attributes(cls: type) -> set[str]:
    """Return the names of the attributes that our base classes of `cls`, or SB3's, define or assign."""
    names = set(dir(object))
    for base in (BaseAlgorithm, *filter(is_package_class, cls.__mro__)):
        names.update(vars(base), vars(base).get("__static_attributes__", ()))
    return names
