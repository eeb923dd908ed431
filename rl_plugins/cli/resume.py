"""`train --resume`: reopening an existing run, to continue it or to fine-tune a copy."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from rl_plugins.cli.env_validation import EnvProperties, inspect_env, validate_masks
from rl_plugins.cli.model_files import load_model, upgrade_run
from rl_plugins.cli.multi_seed import WORKER_EXIT_TIMEOUT
from rl_plugins.cli.name_resolution import require_trust
from rl_plugins.cli.paths import ERROR_FILE, MODEL_FILE, REWARD_FILE
from rl_plugins.cli.run_config import (
    DEFAULT_STEPS,
    build_model_from_clone,
    find_preset,
    merge_options,
    resolve_settings,
)
from rl_plugins.cli.run_directories import lock_directory
from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.cli.scoring import BEST_SCORE
from rl_plugins.storage.model_file import read_model_summary
from rl_plugins.training.agent import Agent


def is_imitation_run(directory: Path) -> bool:
    """Return whether `imitate` wrote `directory`. Training on the env's reward must not replace its model."""
    is_clone = RunSpec.read(directory).steps == 1 and not read_model_summary(directory / MODEL_FILE).steps
    return is_clone or (directory / REWARD_FILE).exists()


def prepare_fine_tune(
    source: Path, options: dict[str, Any], device: str
) -> tuple[RunSpec, EnvProperties, Agent]:
    """Return the specification, env properties and model for fine-tuning the run `source` with `options`.

    An imitation run's policy goes into a new model, by default a PPO. Any other run keeps its model.
    """
    if "wrappers" in options or "normalize" in options:
        raise ValueError("a fine-tune keeps the model's preprocessing: leave out --wrapper and --normalize")
    is_imitation = is_imitation_run(source)
    source_spec = _read_matching_spec(source, options | ({"algorithm": None} if is_imitation else {}))
    fields = merge_options(dataclasses.asdict(source_spec), options)
    spec = RunSpec.from_fields(fields | {"source": source.resolve().name, "action_bounds": None})
    spec.to_json()  # This refuses values that run.json cannot hold.
    properties = inspect_env(spec)
    if is_imitation:
        spec.ignore_masks = options.get("ignore_masks", False)
        spec.algorithm = options.get("algorithm", "ppo")
        if spec.algorithm == "ppo" and properties.has_masks and not spec.ignore_masks:
            spec.algorithm = "maskableppo"
        spec.steps, spec.normalize = options.get("steps", DEFAULT_STEPS), spec.algorithm != "a3c"
        # This precedes the construction, since the critic's warm-up steps the env.
        validate_masks(spec, properties, spec.algorithm == "maskableppo")
        clone = load_model(source_spec, source / MODEL_FILE, device="cpu")
        return spec, properties, build_model_from_clone(spec, clone, device)
    spec.algorithm = source_spec.algorithm
    settings = resolve_settings(spec, options.get("settings", {}))
    if "seed" in options:
        settings |= {"seed": options["seed"]}
    model = load_model(
        source_spec, source / MODEL_FILE, env=spec.make_training_env(), device=device, **settings
    )
    vars(model).pop(BEST_SCORE, None)
    step_count = model.num_timesteps
    if "steps" not in options and step_count >= spec.steps:
        spec.steps = step_count + find_preset(spec).get("timesteps", DEFAULT_STEPS)
    if step_count >= spec.steps:
        raise ValueError(f"{source} has already taken {step_count:,} steps: give a larger --steps")
    return spec, properties, model


def reopen_runs(root: Path, directories: list[Path], options: dict[str, Any]) -> dict[Path, RunSpec]:
    """Return the runs in `directories`, upgraded and with `options` applied. `root` must be locked."""

    def lock_seed(directory: Path) -> contextlib.AbstractContextManager:
        return (
            contextlib.nullcontext() if directory == root else lock_directory(directory, WORKER_EXIT_TIMEOUT)
        )

    specs, step_counts = {}, {}
    for directory in directories:
        spec = specs[directory] = _read_matching_spec(directory, options)
        spec.allow_stateful_wrappers |= options.get("allow_stateful_wrappers", False)
        with lock_seed(directory):
            step_counts[directory] = read_model_summary(directory / MODEL_FILE).steps
    unfinished = [
        path for path, spec in specs.items() if step_counts[path] < options.get("steps", spec.steps)
    ]
    if not unfinished:
        raise ValueError(
            f"{directory} has already taken {step_counts[directory]:,} steps: give a larger --steps"
        )
    if not spec.allow_stateful_wrappers:
        spec.validate_wrappers()
    for directory, spec in specs.items():
        with lock_seed(directory):
            upgrade_run(spec, directory)
            if directory in unfinished:
                spec.steps = options.get("steps", spec.steps)
                (directory / ERROR_FILE).unlink(missing_ok=True)
            spec.write(directory)
    return specs


def _read_matching_spec(directory: Path, options: dict[str, Any]) -> RunSpec:
    """Read the run in `directory`. Refuse another algorithm or env in `options`, and untrusted modules."""
    spec = RunSpec.read(directory)
    algorithm, env = options.get("algorithm") or spec.algorithm, options.get("env", spec.env)
    if algorithm not in (spec.algorithm, spec.algorithm.removeprefix("maskable")) or env != spec.env:
        raise ValueError(
            f"{directory} is a run of {spec.algorithm} on {spec.env}, not of {algorithm} on {env}"
        )
    for name in (spec.env, *spec.wrappers):
        require_trust(name)
    return spec
