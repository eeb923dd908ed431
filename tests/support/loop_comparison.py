"""Helpers for comparing the compiled training loop with the Python loop."""

import csv
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

from rl_plugins import A2C, DQN, PPO, REINFORCE, MaskablePPO
from rl_plugins.experience.collectors.compiled_steps import CompiledSteps
from rl_plugins.training import chunks

COMPILED_CARTPOLE = "rl_plugins/CartPole-v1"
AGENT_SETTINGS = {
    A2C: {},
    PPO: {"n_steps": 64, "n_epochs": 1},
    MaskablePPO: {"n_steps": 64, "n_epochs": 1},
    REINFORCE: {},
    DQN: {
        "learning_starts": 50,
        "target_update_interval": 200,
        "buffer_size": 700,
        "exploration_fraction": 0.5,
    },
}
ENV_FACTORIES = {
    "id": lambda: COMPILED_CARTPOLE,
    "monitored": lambda: make_vec_env(COMPILED_CARTPOLE, 3, env_kwargs={"max_episode_steps": 15}),
    "next step": lambda: gym.make_vec(COMPILED_CARTPOLE, 3, max_episode_steps=15),
    "same step": lambda: gym.make_vec(COMPILED_CARTPOLE, 3, max_episode_steps=15, autoreset_mode="SameStep"),
    "disabled": lambda: gym.make_vec(COMPILED_CARTPOLE, 3, max_episode_steps=15, autoreset_mode="Disabled"),
    "travel": lambda: "TravelTD-v0",
}


def train_and_capture_state(agent_class, make_env, log_directory=None, learn=dict, **settings):
    """Train a model, and return its final state and the number of compiled chunks that ran.

    `learn()` returns the keyword arguments of the first `learn` call.
    """
    base_settings = next(AGENT_SETTINGS[cls] for cls in agent_class.__mro__ if cls in AGENT_SETTINGS)
    model = agent_class("MlpPolicy", make_env(), seed=0, **base_settings | settings)
    if log_directory:
        model.set_logger(configure(str(log_directory), ["csv"]))
    with mock.patch.object(
        CompiledSteps, "open_chunk", autospec=True, side_effect=CompiledSteps.open_chunk
    ) as spy:
        model.learn(900, **learn()).learn(300, reset_num_timesteps=False)
    rows = log_directory and csv.DictReader((log_directory / "progress.csv").read_text().splitlines())
    state = {
        "weights": torch.nn.utils.parameters_to_vector(model.policy.parameters()).tolist(),
        "counts": (
            model.num_timesteps,
            model._n_updates,
            model._episode_num,
            getattr(model, "exploration_rate", 0),
        ),
        "learning_rate": model.policy.optimizer.param_groups[0]["lr"],
        "episodes": [(round(episode["r"], 4), episode["l"]) for episode in model.ep_info_buffer],
        "next_obs": model.get_env()
        .step(np.zeros((model.n_envs, *model.action_space.shape), model.action_space.dtype))[0]
        .tolist(),
        "log": [
            {key: value for key, value in row.items() if key not in ("time/fps", "time/time_elapsed")}
            for row in rows or ()
        ],
    }
    return state, spy.call_count


def assert_compiled_loop_matches_python_loop(agent_class, make_env, log_directory=None, **options):
    actual, chunk_count = train_and_capture_state(
        agent_class, make_env, log_directory and log_directory / "compiled", **options
    )
    with mock.patch.object(chunks, "get_compiled_steps", return_value=None):
        expected, _ = train_and_capture_state(
            agent_class, make_env, log_directory and log_directory / "python", **options
        )
    assert chunk_count
    for name in expected:
        assert actual[name] == expected[name], name
