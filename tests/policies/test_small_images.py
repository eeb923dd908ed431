"""Tests of the default policy and extractor for images that are too small for NatureCNN."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from probes import IMAGE, RandomEnv
from rl_plugins import PPO, BaselinePolicy, DuelingPolicy
from rl_plugins.cli.main import main
from rl_plugins.policies.extractors import add_default_extractor, get_policy_name

GRID = spaces.Box(0, 255, (7, 7, 3), np.uint8)
GRID_DICT = spaces.Dict(image=GRID, direction=spaces.Discrete(4))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((7, 7, 3), "MlpPolicy"),
        ((3, 7, 7), "MlpPolicy"),
        ((35, 90, 3), "MlpPolicy"),
        ((4, 90, 35), "MlpPolicy"),
        ((36, 36, 3), "CnnPolicy"),
        ((1, 36, 36), "CnnPolicy"),
    ],
)
def test_policy_name_is_cnn_exactly_where_sb3_can_build_one(shape, expected):
    env = RandomEnv(spaces.Box(0, 255, shape, np.uint8))
    assert get_policy_name(env.observation_space) == expected
    if expected == "CnnPolicy":
        sb3.A2C("CnnPolicy", env)
    else:
        with pytest.raises(RuntimeError, match="Kernel size"):
            sb3.A2C("CnnPolicy", env)


@pytest.mark.parametrize("space", [GRID, GRID_DICT])
def test_train_command_accepts_a_small_image(space, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Grid-v0", lambda: RandomEnv(space), max_episode_steps=10)
    monkeypatch.setitem(gym.registry, "Grid-v0", spec)
    assert main("train ppo Grid-v0 --steps 64 --set n_steps=64 --no-check --out run".split()) == 0  # noqa: SIM905
    assert PPO.load("run/model.zip").num_timesteps == 64


@pytest.mark.parametrize("space", [GRID, GRID_DICT])
def test_baseline_and_dueling_policies_accept_a_small_image(space):
    assert sb3.A2C(BaselinePolicy, RandomEnv(space)).learn(5).num_timesteps == 5
    assert (
        sb3.DQN(DuelingPolicy, RandomEnv(space), buffer_size=9, learning_starts=1).learn(8).num_timesteps == 8
    )


def test_dict_extractor_flattens_only_the_small_image():
    space = spaces.Dict(camera=IMAGE, grid=GRID)
    settings = add_default_extractor(
        space, {"policy": get_policy_name(space), "policy_kwargs": {"net_arch": []}}
    )
    model = sb3.A2C(env=RandomEnv(space), **settings).learn(5)
    extractor = model.policy.features_extractor
    assert [type(module) for module in extractor.extractors.values()] == [NatureCNN, nn.Flatten]
    assert (extractor.features_dim, model.policy.net_arch) == (256 + 7 * 7 * 3, [])


def test_default_extractor_leaves_other_settings_unchanged():
    custom = {"policy": "MultiInputPolicy", "policy_kwargs": {"features_extractor_class": NatureCNN}}
    assert add_default_extractor(GRID_DICT, custom) == custom
    assert add_default_extractor(spaces.Dict(camera=IMAGE), {"policy": "MultiInputPolicy"}).keys() == {
        "policy"
    }
