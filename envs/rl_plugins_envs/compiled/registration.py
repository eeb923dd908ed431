"""Register a Dynamics with Gymnasium, under entry points that are strings, as `EnvSpec.to_json` requires."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, Self

import gymnasium as gym

from rl_plugins_envs.compiled.dynamics import Dynamics
from rl_plugins_envs.compiled.single import CompiledEnv
from rl_plugins_envs.compiled.vector import CompiledVectorEnv

# By "class@module@id", where `module` is the caller of `register_compiled`.
_creators: dict[str, Callable[..., Any]] = {}


def register_compiled(
    env_id: str, dynamics: Dynamics, max_episode_steps: int | None = None, **options: Any
) -> None:
    """Register `dynamics` as `env_id` for `gym.make` and `gym.make_vec`. `options` go to `gym.register`."""
    module_name = sys._getframemodulename(1) or "__main__"
    single, vector = (
        _EntryPoint(f"{cls.__name__}@{module_name}@{env_id}", functools.partial(cls, dynamics))
        for cls in (CompiledEnv, CompiledVectorEnv)
    )
    gym.register(env_id, single, vector_entry_point=vector, max_episode_steps=max_episode_steps, **options)


class _EntryPoint(str):
    """An entry point that names an attribute of this module. Its pickle includes the creator, for workers."""

    _name: str
    _creator: Callable[..., Any]

    def __new__(cls, name: str, creator: Callable[..., Any]) -> Self:
        entry_point = super().__new__(cls, f"{__name__}:{name}")
        entry_point._name = name
        entry_point._creator = _creators[name] = creator
        return entry_point

    def __reduce__(self) -> tuple:
        return _EntryPoint, (self._name, self._creator)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def __getattr__(name: str) -> Callable[..., Any]:
    """Resolve an entry point. For a spec that was read from JSON, import the module that registers it."""
    if name not in _creators and "@" in name:
        importlib.import_module(name.split("@")[1])
    if name not in _creators:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _creators[name]
