"""Factories of small models, for tests that apply to every agent."""

import io

import pytest

from rl_plugins import A2C, A3C, DQN, PPO, REINFORCE

CARTPOLE = "CartPole-v1"
SMALL_MODEL_SETTINGS = {
    DQN: {"buffer_size": 64, "learning_starts": 8, "batch_size": 4, "target_update_interval": 12},
    A2C: {},
    PPO: {"n_steps": 10, "batch_size": 4, "n_epochs": 2},
    REINFORCE: {"n_episodes": 1},
    A3C: {"n_workers": 1},
}
parametrize_all_agents = pytest.mark.parametrize("agent", SMALL_MODEL_SETTINGS, ids=lambda agent: agent.name)
parametrize_single_process_agents = pytest.mark.parametrize(
    "agent", [DQN, A2C, PPO, REINFORCE], ids=lambda agent: agent.name
)


def make_small_model(agent, env=CARTPOLE, seed=0, policy="MlpPolicy", **options):
    defaults = next(SMALL_MODEL_SETTINGS[cls] for cls in agent.__mro__ if cls in SMALL_MODEL_SETTINGS)
    return agent(policy, env, seed=seed, **{"policy_kwargs": {"net_arch": [8]}} | defaults | options)


def save_to_buffer(model, **options):
    model.save(file := io.BytesIO(), **options)
    return file


def save_and_load(model, env=CARTPOLE, **options):
    return type(model).load(save_to_buffer(model), env, **options)
