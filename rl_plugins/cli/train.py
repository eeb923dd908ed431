"""`rl-plugins train`: start, resume or fine-tune a run, for one seed or several."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rl_plugins.cli.env_validation import EnvProperties, validate_eval_env, validate_masks
from rl_plugins.cli.hints import format_run_arguments, join_arguments
from rl_plugins.cli.model_files import ENV_CONFIG, load_model, store_env_config
from rl_plugins.cli.multi_seed import train_seeds
from rl_plugins.cli.name_resolution import list_class_names, trust_modules_of
from rl_plugins.cli.paths import MODEL_FILE, SPEC_FILE
from rl_plugins.cli.resume import is_imitation_run, prepare_fine_tune, reopen_runs
from rl_plugins.cli.run_config import DICT_OPTIONS, apply_config, build_model, find_preset, make_run_spec
from rl_plugins.cli.run_directories import (
    claim_directory,
    find_seed_directories,
    get_default_directory,
    lock_directory,
)
from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.cli.scoring import compute_final_score, format_score
from rl_plugins.cli.signals import handle_stop_signals, ignore_output_errors
from rl_plugins.cli.trainer import (
    find_next_log_path,
    get_training_env,
    has_compiled_env,
    train_model,
)
from rl_plugins.env_check.diagnosis import diagnose_env
from rl_plugins.parallel.backends import validate_backend
from rl_plugins.storage.model_file import read_model_summary
from rl_plugins.training.agent import Agent

RESUME_OPTIONS = {"algorithm", "env", "steps", "allow_stateful_wrappers"}


@ignore_output_errors()
def run_command(
    config: Path | None,
    check: bool,
    seeds: int | None,
    jobs: int | None,
    ray: bool,
    device: str,
    tensorboard: bool,
    out: Path | None,
    resume: Path | None,
    **spec_arguments: Any,
) -> int:
    """Set up the run directory, train, and return the exit status. `spec_arguments` are RunSpec's fields."""
    options: dict[str, Any] = {
        name: dict(value) if name in DICT_OPTIONS else value
        for name, value in spec_arguments.items()
        if value not in (None, [])
    }
    trust_modules_of(
        [options.get("env", ""), *options.get("wrappers", ()), *list_class_names(options.get("settings"))]
    )
    seed_directories = find_seed_directories(resume) if resume else []
    if (jobs or ray) and not (seeds or seed_directories):
        raise ValueError("--jobs and --ray are for several --seeds; A3C's own workers take --set backend=ray")
    if config and resume:
        raise ValueError("--config starts a new run, and --resume continues one: leave one of them out")
    backend = validate_backend("ray" if ray else "local")
    model: Agent | None  # It is None for several seeds, whose workers load their own.
    with contextlib.ExitStack() as locks:
        if resume is not None and (out is not None or (not seed_directories and is_imitation_run(resume))):
            if seeds or seed_directories:
                raise ValueError("a fine-tune starts from one seed's directory, and takes no --seeds")
            spec, properties, model = prepare_fine_tune(resume, options, device)
            _validate_new_run(spec, properties, model)
            default_directory = Path(os.path.relpath(f"{resume.resolve()}-tuned"))
            directory = locks.enter_context(claim_directory(out, default_directory))
            specs = {directory: spec}
            _save_new_run(directory, spec, model)
        elif resume is not None:
            if seeds or options.keys() - RESUME_OPTIONS:
                raise ValueError(
                    "a resumed run keeps its settings: give no other than --steps, or add --out to "
                    "fine-tune a copy"
                )
            directory, run_directories = resume, seed_directories or [resume]
            RunSpec.read(run_directories[0])  # This raises before a lock file appears outside a run.
            locks.enter_context(lock_directory(directory))
            specs = reopen_runs(directory, run_directories, options)
            spec, model = specs[run_directories[0]], None
            if not seed_directories:
                model = load_model(spec, directory / MODEL_FILE, env=spec.make_training_env(), device=device)
        else:
            spec, properties = make_run_spec(apply_config(config, options) if config else options)
            if ray and spec.settings.get("backend") == "ray":
                raise ValueError("Ray can run the seeds or A3C's workers, not both")
            # A cluster may have devices that this machine lacks.
            model = build_model(spec, properties, "cpu" if ray else device)
            _validate_new_run(spec, properties, model)  # All validation precedes the directory's creation.
            if check and not find_preset(spec):
                print(diagnose_env(spec.make_env, spec.seed, seconds=2).format_text(normalize=spec.normalize))
            directory = locks.enter_context(
                claim_directory(out, get_default_directory(spec.algorithm, spec.env))
            )
            if seeds:
                get_training_env(model).close()
                specs = _create_seed_runs(directory, spec, properties, seeds, getattr(model, ENV_CONFIG))
                model = None
            else:
                specs = {directory: spec}
                _save_new_run(directory, spec, model)

        with handle_stop_signals() as signals:
            if model is None:
                scores = _train_unfinished_seeds(specs, backend, jobs, device, tensorboard, signals)
            else:
                scores = {directory: _train_single_run(model, spec, directory, tensorboard, signals)}
        for path, run_spec in specs.items():
            if (score := scores.get(path)) is not None:
                name = path.name if model is None else "the final model"
                print(f"Score of {name}: {format_score(score, run_spec, path)}")
        is_finished = not _find_unfinished_runs(specs)

    run_arguments = format_run_arguments(directory)
    if not is_finished:
        saved = "Saved" if model is None else f"Saved at step {model.num_timesteps:,}"
        print(f"{saved}. Continue with: rl-plugins train --resume {run_arguments}{' --ray' if ray else ''}")
        return 128 + signals[0] if signals else 1
    amount = f"{len(specs)} seeds" if model is None else f"{model.num_timesteps:,} steps"
    print(f"Finished {amount}. Evaluate with: rl-plugins eval {run_arguments}")
    print(f"See how it went with: rl-plugins report {join_arguments([str(directory)])}")
    # Without a signal, a missing score means that a seed's evaluation has failed.
    return 0 if signals or None not in map(scores.get, specs) else 1


def _validate_new_run(spec: RunSpec, properties: EnvProperties, model: Agent) -> None:
    """Refuse a new run that cannot be stored or would train wrongly, and store its env in `model`."""
    spec.to_json()
    validate_masks(spec, properties, model.masked)
    validate_eval_env(spec, properties)
    store_env_config(model, spec, spec.validate_wrappers() if properties.has_custom_wrappers else [])


def _save_new_run(directory: Path, spec: RunSpec, model: Agent) -> None:
    """Write the initial `model`, and then run.json, which commits the set-up."""
    model.save(directory / MODEL_FILE)
    spec.write(directory)


def _create_seed_runs(
    root: Path, spec: RunSpec, properties: EnvProperties, seed_count: int, env_config: dict[str, Any]
) -> dict[Path, RunSpec]:
    """Write a complete run directory under `root` for each seed, so that an unstarted one can be resumed."""
    seeds = range(spec.seed, spec.seed + seed_count)
    specs = {root / f"seed-{seed}": dataclasses.replace(spec, seed=seed) for seed in seeds}
    for directory, seed_spec in specs.items():
        model = build_model(seed_spec, properties, "cpu")
        setattr(model, ENV_CONFIG, env_config)
        with contextlib.closing(get_training_env(model)):
            _save_new_run(directory, seed_spec, model)
    (root / SPEC_FILE).unlink()  # This commits the set-up of all seeds at once.
    return specs


def _find_unfinished_runs(specs: dict[Path, RunSpec]) -> dict[Path, RunSpec]:
    return {
        path: spec for path, spec in specs.items() if read_model_summary(path / MODEL_FILE).steps < spec.steps
    }


def _train_unfinished_seeds(
    specs: dict[Path, RunSpec],
    backend: str,
    jobs: int | None,
    device: str,
    tensorboard: bool,
    stop_signals: list[int],
) -> dict[Path, float | None]:
    """Train the seeds that have steps left. Return the scores of all that have finished."""
    unfinished = _find_unfinished_runs(specs)
    scores = train_seeds(unfinished, backend, jobs, device, tensorboard, stop_signals) if unfinished else {}
    for directory, spec in specs.items():
        if directory not in unfinished and not stop_signals:
            model = load_model(spec, directory / MODEL_FILE, device="cpu")
            scores[directory] = compute_final_score(model, spec, stop_signals)
    return scores


def _train_single_run(
    model: Agent, spec: RunSpec, directory: Path, tensorboard: bool, stop_signals: list[int]
) -> float | None:
    """Train `model` in this process, with a progress bar. Return the result of `train_model`."""

    def update_progress_bar() -> None:
        if episodes := model.ep_info_buffer:
            mean_return = sum(episode["r"] for episode in episodes) / len(episodes)
            bar.set_postfix_str(f"return {mean_return:.1f}", refresh=False)
        bar.update(min(model.num_timesteps, spec.steps) - bar.n)

    print(
        f"Training {model.name} on {spec.env}{', normalised' if spec.normalize else ''}, into {directory}. "
        f"The network runs on {model.device} by the {model.route} route"
    )
    with (
        contextlib.closing(get_training_env(model)),
        tqdm(total=spec.steps, initial=model.num_timesteps, unit="step") as bar,
    ):
        log_path = find_next_log_path(directory)
        score = train_model(model, spec, log_path, tensorboard, update_progress_bar, stop_signals)
    if has_compiled_env(model):
        stepper = "by the compiled loop" if model.used_compiled_loop else "from Python"
        print(f"The compiled env was stepped {stepper}")
    return score
