"""The rows of `benchmarks.speed.interfaces` that time one call or one script.

Each factory takes the library and a path that it may create, and returns the function to time.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.logger import Logger

import rl_plugins

ENV_ID = "CartPole-v1"
# The returns, and every key that the diagnostics log for a critic.
LOG_KEYS = (
    *("rollout/ep_rew_mean", "eval/mean_reward"),
    *(f"td/{name}" for name in ("error_mean", "error_abs", "error_std", "value", "target")),
    *(f"advantage/{name}" for name in ("mean", "std", "baseline", "positive_share", "return_std")),
    "advantage/variance_reduction",
    *(f"calibration/{name}" for name in ("predicted", "realised", "bias", "error_std", "realised_std")),
    *(f"calibration/{name}" for name in ("bootstrapped", "allowance", "noise_cost")),
)


class Call(NamedTuple):
    """One row. `make_function(library, path)` returns the function that a trial calls `trial_size` times."""

    make_function: Callable
    trial_size: int = 1
    round_count: int = 7
    has_sb3_equivalent: bool = True


def make_model(library, agent_name, **settings):
    return getattr(library, agent_name)("MlpPolicy", ENV_ID, device="cpu", **settings)


def make_predict_call(agent_name, shape, library, path):
    return partial(make_model(library, agent_name).predict, np.zeros(shape, np.float32), deterministic=True)


def make_model_file_call(agent_name, operation, library, path):
    """Return a call of `save` or `load`. Our file excludes the replay buffer, as SB3's does."""
    model, path = make_model(library, agent_name), path.with_suffix(".zip")
    if library is not rl_plugins:
        model.set_logger(Logger(None, []))
    options = {"exclude": ["replay_buffer"]} if library is rl_plugins else {}
    save_model = partial(model.learn(1000).save, path, **options)
    if operation == "save":
        return save_model
    save_model()
    return partial(type(model).load, path, device="cpu")


def make_replay_file_call(operation, step_count, library, path):
    """Return a call that saves or loads a replay buffer. SB3 stores all rows, used or not."""
    model, path = make_model(library, "DQN", learning_starts=10**9), path.with_suffix(".pkl")
    if library is rl_plugins:
        model.set_env(gym.make_vec(ENV_ID, 1000))
        model.learn(step_count, log_interval=None)
    else:
        model.replay_buffer.observations[:] = model.replay_buffer.next_observations[:] = 1
        model.replay_buffer.full = True
    model.save_replay_buffer(path)
    return partial(getattr(model, f"{operation}_replay_buffer"), path)


def run_python(code, **environment):
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | environment)


def run_python_with_empty_cache(code):
    with tempfile.TemporaryDirectory() as cache_directory:
        run_python(code, NUMBA_CACHE_DIR=cache_directory)


def make_import_call(library, path):
    return partial(run_python, f"import {library.__name__}")


def make_script_call(agent_name, step_count, library, path, empty_cache=False):
    """Return a call that runs a whole training script in a new process. For A3C, SB3 runs A2C."""
    if library is not rl_plugins and agent_name == "A3C":
        agent_name = "A2C"
    code = (
        f"from {library.__name__} import {agent_name}; "
        f"{agent_name}('MlpPolicy', '{ENV_ID}', seed=0, device='cpu').learn({step_count})"
    )
    return partial(run_python_with_empty_cache if empty_cache else run_python, code)


def make_exact_values_call(city_count, gamma, library, path, random_policy=False):
    env = gym.make("TravelTD-v0", **rl_plugins.random_map(city_count, seed=0)).unwrapped
    shape = env.observation_space.n, env.action_space.n
    return partial(env.exact_values, np.full(shape, 1 / env.action_space.n) if random_policy else None, gamma)


def make_report_call(row_count, library, path):
    """Write a log of `row_count` rows of LOG_KEYS, and return a call of `rl-plugins report` on it."""
    values = np.random.default_rng(0).normal(size=(1000, len(LOG_KEYS)))
    lines = [",".join(map(repr, row)) for row in values.tolist()]
    path.mkdir()
    with (path / "progress.csv").open("w") as log_file:
        print("time/total_timesteps", *LOG_KEYS, sep=",", file=log_file)
        log_file.writelines(f"{index},{lines[index % 1000]}\n" for index in range(row_count))
    command = [sys.executable, "-m", "rl_plugins", "report", path, "--out", path / "report.html"]
    return partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)


CALLS = {
    **{
        f"{name}'s `predict`, {label}": Call(partial(make_predict_call, name, shape), trial_size=300)
        for name in ("DQN", "A2C")
        for label, shape in (("one observation", 4), ("1,000 observations", (1000, 4)))
    },
    **{
        f"{name}'s `{operation}`": Call(partial(make_model_file_call, name, operation), trial_size=5)
        for name in ("DQN", "A2C")
        for operation in ("save", "load")
    },
    **{
        f"`{operation}_replay_buffer`, {count:,} steps": Call(
            partial(make_replay_file_call, operation, count)
        )
        for operation in ("save", "load")
        for count in (10**5, 10**6)
    },
    "Start-up: importing the package": Call(make_import_call, round_count=3),
    **{
        f"Start-up: a script of {count:,} {name} steps": Call(
            partial(make_script_call, name, count), round_count=3
        )
        for name, count in (("DQN", 200), ("A2C", 200), ("A3C", 200), ("A3C", 10_000))
    },
    **{
        f"Start-up: {label}, compiling": Call(
            partial(make_script_call, "DQN", count, empty_cache=True), round_count=1
        )
        for label, count in (("the DQN script", 200), ("50,000 DQN steps", 50_000))
    },
    **{
        f"`exact_values`, {label}": Call(make_function, round_count=3, has_sb3_equivalent=False)
        for label, make_function in {
            "10,000 cities, γ = 0.99": partial(make_exact_values_call, 10_000, 0.99),
            "100,000 cities, γ = 0.99": partial(make_exact_values_call, 100_000, 0.99),
            "100,000 cities, a random policy": partial(
                make_exact_values_call, 100_000, 1, random_policy=True
            ),
        }.items()
    },
    **{
        f"`rl-plugins report`, {label} rows": Call(
            partial(make_report_call, count), round_count=1, has_sb3_equivalent=False
        )
        for label, count in (("10,000", 10_000), ("a million", 10**6))
    },
}
