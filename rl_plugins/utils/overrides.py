"""Finding the methods that a user has replaced. A fast path may skip only the originals."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_original_hooks: set[Callable[..., Any]] = set()


def original_hook[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a method of an agent whose work its fast paths repeat, or may skip."""
    _original_hooks.add(function)
    return function


def is_original_hook(method: object) -> bool:
    return getattr(method, "__func__", None) in _original_hooks


def is_original_function(value: object) -> bool:
    return inspect.isfunction(value) and value in _original_hooks


def find_overrides(instance: object, base: type) -> set[str]:
    """Return the methods of `base` that a subclass, a mixin or `instance` itself has replaced."""
    cls, names = type(instance), list_methods(base)
    added = names & {name for owner in cls.__mro__ if owner not in base.__mro__ for name in vars(owner)}
    replaced = {name for name in added if getattr(cls, name) != getattr(base, name)}  # A mixin may come last.
    return replaced | (names & vars(instance).keys())


def is_library_class(cls: type) -> bool:
    return cls.__module__.startswith(("rl_plugins.", "stable_baselines3.", "sb3_contrib."))


def find_library_base(cls: type) -> type:
    """Return the first class in the MRO of `cls` that is ours, SB3's or sb3-contrib's."""
    return next(filter(is_library_class, cls.__mro__))


@functools.cache
def list_methods(cls: type) -> frozenset[str]:
    names = {name for name in dir(cls) if inspect.isroutine(inspect.getattr_static(cls, name))}
    return frozenset(name for name in names if not name.startswith("__") or name == "__call__")


def is_unmodified(instance: object, cls: type) -> bool:
    """Return whether `instance` is of exactly the class `cls`, with none of its methods replaced."""
    return type(instance) is cls and vars(instance).keys().isdisjoint(list_methods(cls))  # type: ignore[arg-type]
