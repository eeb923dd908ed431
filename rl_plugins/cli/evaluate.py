"""`rl-plugins eval`: print a saved model's mean return, and optionally record a video."""

import contextlib
import functools
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np

from rl_plugins.cli.episodes import (
    MAX_EPISODE_STEPS,
    iter_episode_steps,
    make_time_limited_env,
    run_episodes,
    validate_game_arguments,
)
from rl_plugins.cli.main import ALGORITHMS
from rl_plugins.cli.model_files import load_model, read_model_spec
from rl_plugins.cli.name_resolution import require_trust, trust_modules_of
from rl_plugins.cli.paths import BEST_MODEL_FILE, MODEL_FILE
from rl_plugins.cli.run_directories import find_seed_directories
from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.cli.video import make_rendering_env, record_video, validate_video_path
from rl_plugins.experience.envs import AnyEnv
from rl_plugins.report.groups import estimate_mean
from rl_plugins.storage.archive import find_file
from rl_plugins.training.agent import Agent


def run_command(
    source: Path, best: bool, episodes: int, stochastic: bool, video: Path | None, **options: Any
) -> None:
    """Evaluate the model, run or directory of seeds at `source`. `options` go to `load_eval_model`."""
    seed_directories, mean_returns = find_seed_directories(source), []
    if video is not None:
        validate_video_path(video)
        find_model_file(source, best)  # This refuses a directory of several seeds.
    for path in seed_directories or [source]:
        model, spec = load_eval_model(find_model_file(path, best), **options)
        make_env = functools.partial(make_eval_env, model, spec)
        with contextlib.closing(make_rendering_env(make_env) if video else make_env()) as env:
            seed = options["seed"]
            episode_rewards: list[list[float]] = []
            if video is not None:
                episode_rewards.append([])
                record_video(video, env, iter_episode_steps(model, env, seed, stochastic, episode_rewards[0]))
                seed = None
            episode_rewards += run_episodes(model, env, episodes - len(episode_rewards), seed, stochastic)
        returns, lengths = [*map(sum, episode_rewards)], [*map(len, episode_rewards)]
        mean_returns.append(float(np.mean(returns)))
        print(
            f"{path.name if seed_directories else spec.env}: mean return {mean_returns[-1]:.2f} ± "
            f"{np.std(returns):.2f} over {episodes} episodes (lowest {min(returns):.2f}, highest "
            f"{max(returns):.2f}, mean length {np.mean(lengths):.1f})"
        )
        if MAX_EPISODE_STEPS in lengths:
            print(
                f"{lengths.count(MAX_EPISODE_STEPS)} of them were stopped after {MAX_EPISODE_STEPS:,} steps"
            )
    if seed_directories:
        mean, low, high = estimate_mean(mean_returns)
        interval = f", with a 95% interval from {low:.2f} to {high:.2f}" if np.isfinite(low) else ""
        print(f"{spec.env}: mean return {mean:.2f} over {len(mean_returns)} seeds{interval}")
    if video is not None:
        print(f"Recorded {video}")


def find_model_file(source: Path, best: bool) -> Path:
    """Return the model file that `source` names, or the last or `best` one of that run directory."""
    if seed_directories := find_seed_directories(source):
        raise ValueError(f"{source} holds several seeds: name one, such as {seed_directories[0]}")
    if not source.is_dir():
        if best:
            raise ValueError(f"--best needs a run directory, and {source} is not a directory")
        return find_file(source)
    RunSpec.read(source)
    if best and not (source / BEST_MODEL_FILE).exists():
        raise FileNotFoundError(f"{source} has no {BEST_MODEL_FILE}: train with --eval-every")
    return source / (BEST_MODEL_FILE if best else MODEL_FILE)


def load_eval_model(
    path: Path,
    env: str | None,
    env_arguments: list[tuple[str, Any]],
    seed: int,
    device: str,
    vec_normalize: Path | None,
    allow_stateful_wrappers: bool | None,
) -> tuple[Agent, RunSpec]:
    """Return the model in `path`, and its run's specification with `env` and `env_arguments` applied."""
    trust_modules_of([env or ""])
    if (spec := read_model_spec(path)).algorithm not in ALGORITHMS:
        raise ValueError(f"{path} holds a model of {spec.algorithm.upper()}, which this release cannot run")
    model = load_model(spec, path, device=device, seed=seed, vec_normalize=vec_normalize)
    if env is None:
        if not spec.env:
            raise ValueError(f"{path} was trained on an env object, not an id: say which env with --env")
        require_trust(spec.env)
    else:
        if env.rpartition(":")[2] != spec.env.rpartition(":")[2]:  # A module prefix is not part of the id.
            spec.env_arguments = {}
        spec.env = env
    validate_game_arguments(spec.env, dict(env_arguments))
    spec.env_arguments |= dict(env_arguments)
    spec.allow_stateful_wrappers |= bool(allow_stateful_wrappers)
    if not spec.allow_stateful_wrappers:
        spec.validate_wrappers()
    return model, spec


def make_eval_env(model: Agent, spec: RunSpec, **overrides: Any) -> gym.Env:
    """Make a time-limited env of `spec`, and attach it to `model`, which validates its spaces."""
    env = make_time_limited_env(spec, **overrides)
    model.set_env(cast(AnyEnv, model.make_env_argument(lambda: env)))  # A3C's `set_env` takes a function.
    return env
