"""Resolve the name or the id of a game to ale-py's env."""

import difflib
import re
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rl_plugins_envs import optional

ENTRY_POINT = "ale_py.env:AtariEnv"


def register_games() -> None:
    """Register ale-py's games with Gymnasium, or raise ImportError if ale-py is not installed."""
    optional.require_feature("Atari")
    import ale_py

    # Its envs set this too, but only after the first emulator of a process has printed a banner.
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def is_game(name: str) -> bool:
    """Return whether `name` refers to an Atari game, even if misspelled. "module:id" never does."""
    if ":" in name:  # It requests the env exactly as Gymnasium makes it.
        return False
    if name in gym.registry:
        return gym.registry[name].entry_point == ENTRY_POINT
    if re.match(r"ALE/|.*NoFrameskip", name, re.IGNORECASE):
        return True
    other_names = [
        _normalize_unversioned_id(spec.id)
        for spec in gym.registry.values()
        if spec.entry_point != ENTRY_POINT
    ]
    stem = _normalize_unversioned_id(name)
    if not optional.is_installed("Atari"):
        return stem == _normalize_name(name) and not difflib.get_close_matches(stem, other_names, cutoff=0.8)
    game_names = [_normalize_name(spec.name) for spec in _get_specs_by_name().values()]
    closest = difflib.get_close_matches(stem, other_names + game_names, 1, cutoff=0.8)
    return bool(closest) and closest[0] not in other_names


def get_game_spec(game: str) -> EnvSpec:
    """Return the spec of `game`. A bare name gets the spec of its v5 id, without sticky actions."""
    if not isinstance(game, str):
        raise ValueError(f'game must be a name or an id, such as "Pong", not {game!r}')
    specs, requested = _get_specs_by_name(), _normalize_name(game.strip().removeprefix("ale_py:"))
    if requested not in specs:
        matches = difflib.get_close_matches(requested, specs, 1)
        if not matches:
            raise ValueError(f'ale-py has no single-player game like {game!r}; try "Pong" or "ALE/Pong-v5"')
        spec = specs[matches[0]]
        suggestion = spec.name if matches[0] == _normalize_name(spec.name) else spec.id
        raise ValueError(f"ale-py has no single-player game {game!r}. Did you mean {suggestion!r}?")
    return specs[requested]


def make_ale_env(game: str, **settings: Any) -> gym.Env:
    """Return ale-py's env without wrappers. `settings` are its arguments; None keeps a default."""
    spec = replace(get_game_spec(game), disable_env_checker=True, order_enforce=False)
    return gym.make(spec, **{name: value for name, value in settings.items() if value is not None})


def _get_specs_by_name() -> dict[str, EnvSpec]:
    """Return the spec of every game, under both its normalised id and its normalised bare name."""
    register_games()
    specs = [spec for spec in gym.registry.values() if spec.entry_point == ENTRY_POINT]
    bare_specs = {
        _normalize_name(spec.name): replace(spec, kwargs=spec.kwargs | {"repeat_action_probability": 0.0})
        for spec in specs
        if spec.namespace == "ALE"
    }
    return bare_specs | {_normalize_name(spec.id): spec for spec in specs}


def _normalize_unversioned_id(env_id: str) -> str:
    return _normalize_name(re.sub(r"-v\d+$", "", env_id))


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
