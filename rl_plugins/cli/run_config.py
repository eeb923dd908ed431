"""Conversion of `train`'s options and `--config` file into a new run's specification and model."""

import json
import tomllib
from pathlib import Path
from typing import Any

from rl_plugins.cli.env_validation import EnvProperties, inspect_env
from rl_plugins.cli.name_resolution import resolve_classes
from rl_plugins.cli.run_spec import DERIVED_KEYS, MAX_FILE_BYTES, RunSpec
from rl_plugins.imitation.fine_tuning import FINE_TUNING_SETTINGS, make_fine_tuning_model
from rl_plugins.policies.extractors import add_default_extractor, get_policy_name
from rl_plugins.training.agent import Agent
from rl_plugins.training.presets import get_preset_name, load_presets, parse_schedules
from rl_plugins.training.user_attributes import list_setting_names

DEFAULT_STEPS = 100_000
# The options whose values are dicts, which are merged key by key.
DICT_OPTIONS = ("settings", "env_arguments", "eval_env_arguments")


def apply_config(path: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options in the TOML or JSON file `path`, overridden by the command line's `options`."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes; expected at most {MAX_FILE_BYTES:,}")
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path} as JSON or TOML, by its suffix: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} holds a value of type {type(document).__name__}; expected a JSON object")
    document = {key.strip().lower().replace("-", "_"): value for key, value in document.items()}
    if document.get("source"):
        raise ValueError(f"{path} describes a fine-tune of {document['source']}: repeat that with --resume")
    stored = {key: value for key, value in document.items() if key not in DERIVED_KEYS}
    try:
        # The file is validated apart from `options`, so that an error can name it. It may omit any key.
        effective = {key: value for key, value in stored.items() if key not in options}
        RunSpec.from_fields({"algorithm": "ppo", "env": ""} | effective)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    return merge_options(stored, options)


def merge_options(stored: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Return `stored` overridden by `options`, with the dicts of DICT_OPTIONS merged."""
    merged_dicts = {
        name: stored[name] | options[name]
        for name in DICT_OPTIONS
        if name in options and isinstance(stored.get(name), dict)
    }
    return stored | options | merged_dicts


def make_run_spec(options: dict[str, Any]) -> tuple[RunSpec, EnvProperties]:
    """Return the specification of a new run, and the properties of its env.

    A key that `options` lacks comes from the env's preset, or else gets a default for an env in raw units.
    """
    if not options.keys() >= {"algorithm", "env"}:
        raise ValueError(
            "give an algorithm and an env, as in `rl-plugins train ppo CartPole-v1`, or --config or --resume"
        )
    spec = RunSpec.from_fields(options)
    env_preset = find_preset(spec)
    spec.steps = spec.steps if "steps" in options else env_preset.get("timesteps", DEFAULT_STEPS)
    spec.n_envs = spec.n_envs if "n_envs" in options else env_preset.get("n_envs", 1)
    if "normalize" not in options:
        spec.normalize = not env_preset and spec.algorithm != "a3c"
    elif spec.normalize and spec.algorithm == "a3c":
        raise ValueError("A3C's workers cannot share the statistics of --normalize: train a2c or ppo")
    properties = inspect_env(spec)
    if properties.has_illegal_actions and not spec.ignore_masks:
        spec.algorithm = "maskableppo" if spec.algorithm == "ppo" else spec.algorithm
        spec.settings = ({"masked": True} if spec.algorithm == "dqn" else {}) | spec.settings
    return spec, properties


def find_preset(spec: RunSpec) -> dict[str, Any]:
    """Return the preset for the algorithm and env of `spec`, or an empty dict."""
    return load_presets(spec.agent_class.name).get(get_preset_name(spec.env), {})


def resolve_settings(spec: RunSpec, settings: dict[str, Any]) -> dict[str, Any]:
    """Convert the `settings` of --set into constructor arguments, with classes and schedules."""
    allowed = set(list_setting_names(spec.agent_class)) - {"verbose", "tensorboard_log", "seed", "normalize"}
    if unknown := settings.keys() - allowed:
        raise ValueError(
            f"--set does not take {', '.join(sorted(unknown))}; it takes {', '.join(sorted(allowed))}"
        )
    return parse_schedules(resolve_classes(settings))


def build_model(spec: RunSpec, properties: EnvProperties, device: str) -> Agent:
    """Construct the untrained model of `spec`, with its training env."""
    observation_space = properties.spaces.observation_space
    settings = {"policy": get_policy_name(observation_space)} | parse_schedules(find_preset(spec))
    settings |= resolve_settings(spec, spec.settings) | {"seed": spec.seed, "device": device}
    settings = {name: value for name, value in settings.items() if name not in ("n_envs", "timesteps")}
    settings = add_default_extractor(observation_space, settings) | {"normalize": spec.normalize}
    try:
        return spec.agent_class(env=spec.make_training_env(), **settings)
    except (TypeError, AssertionError) as error:
        raise ValueError(f"cannot build the model: {error}") from error


def build_model_from_clone(spec: RunSpec, clone: Agent, device: str) -> Agent:
    """Construct the model of `spec` with the policy of `clone`, an imitation learner's actor."""
    accepted_names = list_setting_names(spec.agent_class)
    settings: dict[str, Any] = {
        name: value for name, value in FINE_TUNING_SETTINGS.items() if name in accepted_names
    }
    settings |= resolve_settings(spec, spec.settings) | {"seed": spec.seed, "device": device}
    if spec.normalize:
        settings["normalize"] = "rewards"  # The clone scales its own observations.
    return make_fine_tuning_model(clone, spec.agent_class, spec.make_training_env(), settings)
