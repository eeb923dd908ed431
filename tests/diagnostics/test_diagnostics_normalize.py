"""With `normalize=True`, the callbacks log what they log for a model whose env does the same scaling."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from probes import get_weights
from rl_plugins import A2C, DQN, PPO, REINFORCE, ReplayCritic, critic_for, plot_runs
from sb3_models import make_diagnostic_callbacks

SCALE_KEY = "normalization/reward_scale"
OBS_MEAN, OBS_STD, REWARD_STD = 500.0, 200.0, 400.0
DQN_SETTINGS = {"learning_starts": 10, "buffer_size": 200}


class HeaterEnv(gym.Env):
    """An env whose observations, rewards and Box actions are all in the hundreds."""

    observation_space = spaces.Box(0, 1000, (2,))

    def __init__(self, is_discrete=True):
        self.action_space = spaces.Discrete(2) if is_discrete else spaces.Box(100, 300, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.np_random.uniform(0, 1000, 2).astype(np.float32), {}

    def step(self, action):
        self.step_count += 1
        obs = self.np_random.uniform(0, 1000, 2).astype(np.float32)
        return obs, float(obs[0] - np.sum(action)), bool(obs[1] > 900), self.step_count == 7, {}


class AdaptedDQN(DQN):
    """A DQN with a user's adapter, written as docs/diagnostics.md describes."""


@critic_for.register(AdaptedDQN)
class MeanTargetCritic(ReplayCritic):
    def state_values(self, obs):
        return self.model.q_net(obs).amax(1)

    def action_values(self, obs, actions):
        return self.model.q_net(obs).gather(1, actions.long())[:, 0]

    def next_values(self, batch):
        return self.model.q_net_target(batch.next_observations).mean(1, keepdim=True)


def make_scaled_env(is_discrete):
    env = gym.wrappers.TransformObservation(
        HeaterEnv(is_discrete), lambda obs: (obs - OBS_MEAN) / OBS_STD, spaces.Box(-10, 10, (2,))
    )
    env = gym.wrappers.TransformReward(env, lambda reward: reward / REWARD_STD)
    return env if is_discrete else gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))


def freeze_statistics(normalizer):
    state = normalizer.state_dict() | {"training": False}
    state["observations"]["mean"][:], state["observations"]["var"][:] = OBS_MEAN, OBS_STD**2
    state["returns"]["var"][:] = REWARD_STD**2
    state["observations"]["sample_count"][:] = state["returns"]["sample_count"][:] = 1
    normalizer.load_state_dict(state)


def collect_records(model):
    model.learn(64, callbacks := make_diagnostic_callbacks(32))
    return [
        {key: value for record in records for key, value in record.items()}
        for records in zip(*(callback.history for callback in callbacks), strict=True)
    ]


@pytest.mark.parametrize(
    ("algorithm", "is_discrete", "settings"),
    [
        (DQN, True, DQN_SETTINGS),
        (DQN, True, DQN_SETTINGS | {"route": "torch", "n_steps": 3}),
        (DQN, True, DQN_SETTINGS | {"replay_buffer_class": ReplayBuffer}),
        (AdaptedDQN, True, DQN_SETTINGS),
        (A2C, True, {"n_steps": 16}),
        (REINFORCE, True, {}),
        (PPO, False, {"n_steps": 32, "batch_size": 32}),
    ],
)
def test_records_match_those_on_a_scaled_env(algorithm, is_discrete, settings):
    model = algorithm("MlpPolicy", HeaterEnv(is_discrete), seed=0, normalize=True, **settings)
    freeze_statistics(model.normalizer)
    actual = collect_records(model)
    expected = collect_records(algorithm("MlpPolicy", make_scaled_env(is_discrete), seed=0, **settings))
    assert len(actual) >= 1
    for record, expected_record in zip(actual, expected, strict=True):
        assert record.pop(SCALE_KEY) == pytest.approx(REWARD_STD)
        record["rollout/ep_rew_mean"] /= REWARD_STD
        assert record == pytest.approx(expected_record, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(("algorithm", "settings"), [(DQN, DQN_SETTINGS), (A2C, {})])
def test_callbacks_change_neither_weights_nor_statistics(algorithm, settings):
    plain, observed = (
        algorithm("MlpPolicy", HeaterEnv(), seed=0, normalize=True, **settings) for _ in range(2)
    )
    plain.learn(64)
    observed.learn(64, callbacks := make_diagnostic_callbacks(16))
    np.testing.assert_array_equal(get_weights(plain), get_weights(observed))
    np.testing.assert_equal(plain.normalizer.state_dict(), observed.normalizer.state_dict())
    assert "Predicted against realised\n(normalised)" in [
        axes.get_title("left") for axes in plot_runs(callbacks).axes
    ]


@pytest.mark.parametrize("algorithm", [sb3.A2C, A2C])
@pytest.mark.parametrize("norm_reward", [True, False])
def test_reward_scale_is_logged_under_vec_normalize(algorithm, norm_reward):
    env = VecNormalize(make_vec_env(HeaterEnv), norm_reward=norm_reward)
    record = collect_records(algorithm("MlpPolicy", env, n_steps=16, seed=0))[-1]
    expected = pytest.approx(100 / env.normalize_reward(np.array(100.0))) if norm_reward else None
    assert record.get(SCALE_KEY) == expected
