import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces

import rl_plugins
from probes import IMAGE, CounterEnv, RandomEnv
from rl_plugins import action_values, state_values
from sb3_models import (
    ALGORITHMS,
    CONTINUOUS,
    DISCRETE,
    GOAL_SPACE,
    ON_POLICY,
    make_exact_travel_model,
    make_noise_vec_env,
    make_small_sb3_model,
)

OBS = np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype(np.float32)


@pytest.mark.parametrize("algorithm", [sb3.DQN, rl_plugins.DQN, sb3.A2C])
def test_values_match_exact_travel_values(algorithm):
    values, q = gym.make("TravelTD-v0").unwrapped.exact_values()
    model = make_exact_travel_model(algorithm)
    assert state_values(model, 0) == -860
    assert state_values(model, range(7)).tolist() == values.tolist()
    if algorithm is not sb3.A2C:
        assert action_values(model, 0).tolist() == q[0].tolist()
        assert action_values(model, [0, 2], [0, 1]).tolist() == [q[0, 0], q[2, 1]]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_single_observation_matches_batch_and_draws_no_random_numbers(name):
    model = make_small_sb3_model(name).learn(40)
    rng_state = torch.get_rng_state()
    values = state_values(model, OBS)
    assert values.shape == (5,) and np.ptp(values) > 0
    assert [state_values(model, obs) for obs in OBS] == pytest.approx(values, abs=1e-5)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("name", DISCRETE)
def test_largest_q_matches_predicted_action(name):
    model = make_small_sb3_model(name).learn(40)
    q = action_values(model, OBS)
    assert q.argmax(1).tolist() == model.predict(OBS, deterministic=True)[0].tolist()
    assert q.max(1).tolist() == state_values(model, OBS).tolist()


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_actions_are_in_env_units(name):
    model = make_small_sb3_model(name).learn(40)
    policy_actions = model.predict(OBS, deterministic=True)[0]
    assert action_values(model, OBS, policy_actions) == pytest.approx(state_values(model, OBS), abs=1e-5)
    assert action_values(model, OBS) == pytest.approx(state_values(model, OBS))
    with torch.no_grad():
        q = model.critic(torch.tensor(OBS[:1]), torch.tensor([[-1.0, 0.5]]))
    expected = q.mean() if name == "TQC" else q[0] if name in ("TD3", "DDPG") else min(q)
    assert action_values(model, OBS[0], [0, 3]) == pytest.approx(expected.item(), abs=1e-6)


def test_recurrent_model_carries_state_through_episode():
    model = make_small_sb3_model(
        "RecurrentPPO", make_noise_vec_env("RecurrentPPO", end_probability=0), learning_rate=0
    ).learn(20)
    obs, values = model.rollout_buffer.observations, model.rollout_buffer.values.ravel()
    assert state_values(model, obs, episode=True) == pytest.approx(values, abs=1e-6)
    assert state_values(model, obs) != pytest.approx(values, abs=1e-3)


@pytest.mark.parametrize("name", ["DQN", "our DQN", "RecurrentPPO"])
@pytest.mark.parametrize("space", [IMAGE, GOAL_SPACE], ids=["image", "dict"])
def test_state_values_accepts_image_and_dict_observations(name, space):
    assert np.isfinite(
        state_values(make_small_sb3_model(name, make_noise_vec_env(name, space=space)), space.sample())
    )


def test_action_values_supports_spaces_with_nonzero_start():
    model = rl_plugins.DQN("MlpPolicy", RandomEnv(spaces.Discrete(3, start=5)))
    assert action_values(model, 5).tolist() == model.q_net(torch.tensor([0]))[0].tolist()
    model = rl_plugins.DQN("MlpPolicy", CounterEnv(actions=spaces.Discrete(3, start=-1)))
    assert action_values(model, [1.0], -1) == action_values(model, [1.0])[0]


def test_unsupported_model_or_invalid_action_is_rejected():
    for name in ON_POLICY:
        with pytest.raises(ValueError, match=r"has no Q\(s, a\): use state_values"):
            action_values(make_small_sb3_model(name), OBS)
    with pytest.raises(ValueError, match="ARS has no critic"):
        state_values(contrib.ARS("LinearPolicy", "Pendulum-v1"), OBS)
    for name, action in (("DQN", 3), ("DQN", 0.5), ("SAC", [0, 5]), ("SAC", [0, np.nan])):
        with pytest.raises(ValueError, match="outside"):
            action_values(make_small_sb3_model(name), OBS[0], action)
    with pytest.raises(ValueError, match=r"shape \(5, 2\)"):
        action_values(make_small_sb3_model("SAC"), OBS, [0, 1])


def test_action_masks_are_rejected_for_model_without_discrete_q():
    with pytest.raises(ValueError, match="action_masks was given for a PPO"):
        state_values(make_small_sb3_model("PPO"), OBS[0], action_masks=[True, True, False])
