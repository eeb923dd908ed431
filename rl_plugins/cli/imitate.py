"""`rl-plugins imitate`: learn from demonstrations.

BC, GAIL and AIRL write the run directory of an A2C, which `eval` scores and `train` fine-tunes.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.logger import Logger, make_output_format

from rl_plugins.cli.env_validation import EnvProperties, validate_masks
from rl_plugins.cli.hints import format_run_arguments
from rl_plugins.cli.model_files import save_model, store_env_config
from rl_plugins.cli.name_resolution import list_class_names, resolve_classes, trust_modules_of
from rl_plugins.cli.paths import MODEL_FILE, REWARD_FILE, validate_new_path
from rl_plugins.cli.run_directories import claim_directory, get_default_directory
from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.cli.signals import handle_stop_signals, ignore_output_errors
from rl_plugins.imitation.airl import AIRL
from rl_plugins.imitation.bc import BC
from rl_plugins.imitation.demonstrations import Demonstrations
from rl_plugins.imitation.gail import GAIL
from rl_plugins.imitation.maxent import MaxEntIRL
from rl_plugins.storage.atomic import open_atomic
from rl_plugins.training.agent import Agent
from rl_plugins.utils import interrupts

# The parameter of each method's `learn` that --steps sets.
STEPS_PARAMETERS = {
    "bc": "n_updates",
    "gail": "total_timesteps",
    "airl": "total_timesteps",
    "maxent": "max_iterations",
}


@ignore_output_errors()
def run_command(
    method: str,
    demonstrations: Path,
    env: str,
    steps: int | None,
    seed: int | None,
    settings: list[tuple[str, Any]],
    env_arguments: list[tuple[str, Any]],
    wrappers: list[str],
    columns: list[tuple[str, Any]],
    out: Path | None,
    ignore_masks: bool | None,
    allow_stateful_wrappers: bool | None,
) -> int:
    """Train `method` on the file `demonstrations`, save the result in `out`, and return the exit status."""
    trust_modules_of([env, *wrappers, *list_class_names(dict(settings))])
    spec = RunSpec(
        "a2c", env, dict(env_arguments), seed=seed or 0, wrappers=wrappers, source=demonstrations.name
    )
    spec.ignore_masks, spec.allow_stateful_wrappers = bool(ignore_masks), bool(allow_stateful_wrappers)
    learn_kwargs = {STEPS_PARAMETERS[method]: steps} if steps else {}
    options = resolve_classes(dict(settings))
    spec.to_json()  # All validation precedes the creation of the run directory.
    with contextlib.closing(spec.make_env()) as env_instance:
        headers = {key: value.split(",") if isinstance(value, str) else value for key, value in columns}
        dataset = Demonstrations.load(demonstrations, env_instance, headers)
        print(f"Read {dataset}")
        learner = _build_learner(method, dataset, spec, env_instance, seed, options)
        properties = EnvProperties.from_env(env_instance)
    if isinstance(learner, MaxEntIRL):
        _fit_reward_weights(learner, learn_kwargs, out)
        return 0

    actor = learner.actor
    assert isinstance(actor, Agent)  # --set cannot pass one of SB3's models.
    spec.n_envs = actor.n_envs
    if not isinstance(learner, BC):  # BC does not step the env.
        validate_masks(spec, properties, actor.masked)
    store_env_config(actor, spec, spec.validate_wrappers() if properties.has_custom_wrappers else [])
    with (
        claim_directory(out, get_default_directory(method, env)) as directory,
        handle_stop_signals(interrupt_first=True) as signals,
    ):
        _train_and_save(learner, actor, learn_kwargs, spec, directory)
    RunSpec.read(directory)  # This raises if a second signal has interrupted the save.
    if signals:
        print(f"Stopped early, and saved. Score it with: rl-plugins eval {format_run_arguments(directory)}")
        return 128 + signals[0]
    if isinstance(learner, BC) and "bc/holdout_accuracy" in (metrics := learner.best):
        print(
            f"It agrees with {metrics['bc/holdout_accuracy']:.1%} of the held-out steps. "
            f"Always taking the most frequent action would agree with {metrics['bc/majority_share']:.1%}."
        )
    print(f"Finished. Score it with: rl-plugins eval {format_run_arguments(directory)}")
    return 0


def _build_learner(
    method: str,
    dataset: Demonstrations,
    spec: RunSpec,
    env: gym.Env,
    seed: int | None,
    options: dict[str, Any],
) -> BC | GAIL | AIRL | MaxEntIRL:
    try:
        if method == "maxent":
            if seed is not None:
                raise ValueError("maxent is exact, and takes no --seed")
            return MaxEntIRL(dataset, env, **options)
        if method == "bc":
            return BC(dataset, seed=spec.seed, **options)
        return (GAIL if method == "gail" else AIRL)(dataset, spec.make_env, seed=spec.seed, **options)
    except TypeError as error:
        raise ValueError(f"cannot build {method}: {error}") from error


def _train_and_save(
    learner: BC | GAIL | AIRL, actor: Agent, learn_kwargs: dict[str, Any], spec: RunSpec, directory: Path
) -> None:
    """Train `learner`, and write its run to `directory` even after an error or a KeyboardInterrupt."""
    actor.set_logger(Logger(str(directory), [make_output_format("csv", str(directory))]))
    with contextlib.closing(actor.logger), contextlib.suppress(KeyboardInterrupt):
        try:
            if isinstance(learner, BC):
                learner.learn(**learn_kwargs)
            else:
                learner.learn(**learn_kwargs, progress_bar=True, log_interval=20)
        finally:
            with interrupts.defer_signals():
                if not isinstance(learner, BC):
                    learner.reward.save(directory / REWARD_FILE)
                save_model(actor, directory / MODEL_FILE)
                spec.steps = max(actor.num_timesteps, 1)
                spec.write(directory)


def _fit_reward_weights(irl: MaxEntIRL, learn_kwargs: dict[str, Any], out: Path | None) -> None:
    """Train `irl`, print its weights, and write them to the new JSON file `out` if that is given."""
    if out is not None:
        validate_new_path(out, "--out")
    irl.learn(**learn_kwargs)
    print(f"{'feature':<12}{'weight':>12}{'teacher':>12}{'learner':>12}")
    for name, weight in irl.weights.items():
        print(f"{name!s:<12}{weight:12.4g}{irl.teacher_counts[name]:12.3f}{irl.feature_counts[name]:12.3f}")
    if out is not None:
        with open_atomic(out) as file:
            file.write(json.dumps(irl.weights, indent=2).encode())
