"""Detecting whether an SB3 model was trained under VecNormalize."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from probes import IMAGE, RandomEnv, get_policy_name
from rl_plugins import A2C, DQN
from rl_plugins.storage.model_file import open_model_file
from rl_plugins.utils import sb3_internals
from rl_plugins.utils.normalization_evidence import estimate_input_rms
from small_models import CARTPOLE, make_small_model


def make_unbounded_env():
    unbounded = spaces.Box(-np.inf, np.inf, (4,))
    return gym.wrappers.TransformObservation(gym.make(CARTPOLE), lambda obs: 1000 * obs + 500, unbounded)


def read_lacks_statistics(path):
    with open_model_file(path) as file, file.read_field("lacks_statistics") as flag:
        return flag


CASES = {
    "CartPole": (sb3.DQN, CARTPOLE),
    "MountainCar": (sb3.DQN, "MountainCar-v0"),
    "unbounded": (sb3.DQN, make_unbounded_env),
    "float64": (sb3.DQN, lambda: RandomEnv(spaces.Box(-np.inf, np.inf, (2,), np.float64))),
    "Dict": (
        sb3.DQN,
        lambda: RandomEnv(spaces.Dict(level=spaces.Box(20, 30, (2,)), mode=spaces.Discrete(2))),
    ),
    "SAC": (sb3.SAC, "MountainCarContinuous-v0"),
    "TD3": (sb3.TD3, "MountainCarContinuous-v0"),
}


@pytest.mark.parametrize("normalized", ["observations", "rewards", "nothing"])
@pytest.mark.parametrize(("algorithm", "env"), CASES.values(), ids=CASES)
def test_normalized_observations_are_detected_in_off_policy_files_and_models(algorithm, env, normalized):
    venv = make_vec_env(env, seed=0)
    if normalized != "nothing":
        keys = ["level"] if isinstance(venv.observation_space, spaces.Dict) else None
        venv = VecNormalize(venv, norm_obs=normalized == "observations", norm_obs_keys=keys)
    settings = {"buffer_size": 300, "train_freq": 10, "batch_size": 32, "policy_kwargs": {"net_arch": [16]}}
    model = algorithm(get_policy_name(venv.observation_space), venv, seed=0, device="cpu", **settings).learn(
        300
    )
    model.save("sb3_model")
    assert (
        read_lacks_statistics("sb3_model")
        is sb3_internals.lacks_statistics(vars(model))
        is (normalized == "observations")
    )


def test_dqn_file_without_statistics_rejects_raw_observations():
    sb3.DQN("MlpPolicy", env := VecNormalize(make_vec_env(CARTPOLE)), seed=0).learn(300).save("sb3_model")
    env.save("statistics.pkl")
    obs = np.ones(4, np.float32)
    for custom_objects in ({}, {"_last_obs": None, "observation_space": env.observation_space}):
        with pytest.raises(ValueError, match="VecNormalize"):
            DQN.load("sb3_model", custom_objects=custom_objects).normalize_obs(obs)
    model = DQN.load("sb3_model", vec_normalize="statistics.pkl")
    np.testing.assert_array_equal(model.normalize_obs(obs), env.normalize_obs(obs))
    assert DQN.load("sb3_model", custom_objects={"_last_original_obs": None}).normalize_obs(obs) is obs


def test_on_policy_file_with_raw_images_needs_no_statistics():
    env = VecNormalize(make_vec_env(lambda: RandomEnv(IMAGE)), norm_obs=False)
    sb3.A2C("MlpPolicy", env, policy_kwargs={"net_arch": []}).learn(5).save("sb3_model")
    assert read_lacks_statistics("sb3_model") is False


@pytest.mark.parametrize("norm_obs", [True, False])
@pytest.mark.parametrize("agent", [DQN, A2C])
def test_exported_model_file_records_whether_it_needs_statistics(agent, norm_obs):
    make_small_model(agent, VecNormalize(make_vec_env(CARTPOLE), norm_obs=norm_obs)).learn(20).to_sb3().save(
        "sb3_model"
    )
    assert read_lacks_statistics("sb3_model") is norm_obs


def test_input_rms_is_estimated_from_adam_second_moments():
    generator, expected = torch.Generator().manual_seed(0), torch.tensor([0.01, 1.0, 300.0])
    layer = torch.nn.Linear(3, 8)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0)
    assert estimate_input_rms(optimizer.state_dict()) is None
    for _ in range(200):
        optimizer.zero_grad()
        outputs = layer(expected * torch.randn(16, 3, generator=generator))
        outputs.backward(torch.randn(16, 8, generator=generator))
        optimizer.step()
    np.testing.assert_allclose(estimate_input_rms(optimizer.state_dict()), expected, rtol=0.1)
