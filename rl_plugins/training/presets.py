"""Tuned settings, read from presets.json. It names classes as model files do."""

import json
from importlib import resources
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from rl_plugins.storage.values import decode_value
from rl_plugins_envs import checks
from rl_plugins_envs.atari.games import is_game


def load_presets(algorithm: str) -> dict[str, dict[str, Any]]:
    """Return, by env id, the constructor's keywords, "timesteps", and for Atari "n_envs"."""
    data = json.loads(resources.files(__package__).joinpath("presets.json").read_bytes())
    # A3C and MaskablePPO make the updates of A2C and PPO, and share their settings.
    return decode_value(
        data[{"A3C": "A2C", "MaskablePPO": "PPO"}.get(algorithm, algorithm)], dict[str, Any]().__getitem__
    )


def get_preset(algorithm: str, env_id: str | None) -> dict[str, Any]:
    presets = load_presets(algorithm)
    settings = presets.get(get_preset_name(env_id or ""))
    if settings is None:
        raise ValueError(f"{algorithm} has no preset for {env_id or 'this env'}; it has {', '.join(presets)}")
    return settings


def get_preset_name(env_id: str) -> str:
    """Return the key of `env_id`. All games share one, and so do our compiled envs with Gymnasium's."""
    return "Atari" if env_id and is_game(env_id) else env_id.rpartition(":")[2].removeprefix("rl_plugins/")


def parse_schedules(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with a linear schedule for each rate or clip range written as [first, last]."""
    settings = dict(settings)
    for name in ("learning_rate", "clip_range", "clip_range_vf"):
        if isinstance(ends := settings.get(name), list | tuple) and len(ends) == 2:
            first, last = (checks.validate_number(name, end) for end in ends)
            settings[name] = LinearSchedule(first, last, 1.0)
    return settings
