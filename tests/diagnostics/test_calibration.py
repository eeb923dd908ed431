import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

import rl_plugins
from probes import EndlessEnv
from rl_plugins import CalibrationCallback, TDErrorCallback
from rl_plugins.diagnostics.statistics import Segment, summarize_calibration
from sb3_models import CONTINUOUS, make_exact_travel_model, make_small_sb3_model

DQNS = [sb3.DQN, rl_plugins.DQN]


def run_calibration(model, steps, log_freq=None):
    """Train `model`, and return its last calibration record without the keys' prefix."""
    callback = CalibrationCallback(log_freq or steps)
    model.learn(steps, callback)
    return {key.removeprefix("calibration/"): value for key, value in callback.history[-1].items()}


def make_constant_critic_model(name, value, time_limit=None, n_envs=1, **settings):
    """Return a frozen model whose critics all output `value`, on a task worth 1 / (1 − 0.9) = 10."""

    def make_env():
        env = EndlessEnv()
        env.action_space = spaces.Box(-1, 1, (1,)) if name in CONTINUOUS else env.action_space
        return TimeLimit(env, time_limit) if time_limit else env

    model = make_small_sb3_model(
        name, make_vec_env(make_env, n_envs), **{"gamma": 0.9, "learning_rate": 0.0} | settings
    )
    for path, layer in model.policy.named_modules():
        if isinstance(layer, torch.nn.Linear) and not path.startswith(("actor", "action")):
            layer.weight.data[:], layer.bias.data[:] = 0, value
    return model


@pytest.mark.parametrize("algorithm", [sb3.A2C, *DQNS])
def test_calibration_matches_worked_example(algorithm):
    record = run_calibration(make_exact_travel_model(algorithm, minutes=(1000, 600)), 20)
    assert (record["start_predicted"], record["start_realised"]) == (-1000, -860)
    assert (record["predicted"], record["realised"], record["bias"]) == (-800, -710, -90)
    assert (record["error_std"], record["realised_std"], record["bootstrapped"]) == (50, 150, 0)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_calibration_is_equal_in_every_autoreset_mode(mode):
    envs = SyncVectorEnv([lambda: gym.make("TravelTD-v0")] * 2, autoreset_mode=mode)
    record = run_calibration(
        make_exact_travel_model(rl_plugins.DQN, minutes=(1000, 600), env=envs), 40, log_freq=20
    )
    assert (record["start_realised"], record["predicted"], record["bias"]) == (-860, -800, -90)


@pytest.mark.parametrize("algorithm", [sb3.A2C, rl_plugins.DQN])
def test_rewards_are_in_the_critics_units_under_vec_normalize(algorithm):
    envs = VecNormalize(make_vec_env("TravelTD-v0"), training=False, norm_obs=False, epsilon=0)
    envs.ret_rms.var = np.float64(100**2)
    assert run_calibration(make_exact_travel_model(algorithm, env=envs), 20)[
        "start_realised"
    ] == pytest.approx(-8.6)


@pytest.mark.parametrize("algorithm", DQNS)
def test_exploration_is_not_reported_as_overestimation(algorithm):
    record = run_calibration(make_exact_travel_model(algorithm, epsilon=0.5), 3000)
    assert record["allowance"] > 8
    assert abs(record["bias"]) < record["allowance"] / 5

    warmup_model = make_exact_travel_model(algorithm)
    warmup_model.learning_starts = 1000
    record = run_calibration(warmup_model, 200)
    assert record["allowance"] > 10
    assert (record["bias"], record["error_std"]) == (0, 0)


@pytest.mark.parametrize("algorithm", DQNS)
def test_calibration_detects_overestimated_action(algorithm):
    model = make_exact_travel_model(algorithm, epsilon=0.05)
    for network in (model.q_net, model.q_net_target):
        network.q_net[0].weight.data[1, [0, 2]] += 300  # Via Raleigh takes 940 minutes, not 640 or 560.
    record = run_calibration(model, 600)
    assert record["start_predicted"] - record["start_realised"] > 300


@pytest.mark.parametrize("time_limit", [None, 1, 7])
@pytest.mark.parametrize("name", ["DQN", "QRDQN", "our DQN", "TD3", "PPO", "RecurrentPPO"])
def test_bias_is_exact_with_time_limits_and_endless_episodes(name, time_limit):
    for value in (10, 25):
        record = run_calibration(
            make_constant_critic_model(name, value, time_limit, n_envs=2), 80, log_freq=40
        )
        assert (record["predicted"], record["realised"]) == pytest.approx((value, 10), abs=1e-4)
        assert 0.1 < record["bootstrapped"] < 0.91


@pytest.mark.parametrize("name", ["DQN", "our DQN"])
def test_time_limit_is_terminal_if_buffer_ignores_timeouts(name):
    model = make_constant_critic_model(
        name, 10, time_limit=1, replay_buffer_kwargs={"handle_timeout_termination": False}
    )
    assert run_calibration(model, 40)["realised"] == 1


def test_bias_is_omitted_for_undiscounted_endless_episodes():
    assert run_calibration(make_constant_critic_model("DQN", 5, gamma=1.0), 40) == {
        "timesteps": 40,
        "predicted": 5,
        "bootstrapped": 1,
    }


@pytest.mark.parametrize("name", ["SAC", "TQC"])
def test_entropy_bonus_is_included_in_realised_return(name):
    # The actor is tanh of a normal with a standard deviation of e⁻⁴, whose entropy is that of the normal.
    bonus = 0.5 * (0.5 * np.log(2 * np.pi * np.e) - 4)
    value = (1 + 0.9 * bonus) / (1 - 0.9)
    model = make_constant_critic_model(
        name, value, time_limit=5, n_envs=8, ent_coef=0.5, learning_starts=0, gradient_steps=0
    )
    for layer, output in ((model.actor.mu, 0), (model.actor.log_std, -4)):
        layer.weight.data[:], layer.bias.data[:] = 0, output
    calibration, td = CalibrationCallback(2000), TDErrorCallback(2000, batch_size=5000)
    model.learn(2000, [calibration, td])
    assert td.history[0]["td/error_mean"] == pytest.approx(0, abs=0.02)
    assert calibration.history[0]["calibration/bias"] == pytest.approx(0, abs=0.25)
    assert abs(value - 10) > 10  # what would have been reported without it


class ActionPenaltyEnv(EndlessEnv):
    """An env with reward −|a|, so that with γ = 0.5 the best action is 0 and Q(a) = −|a|."""

    action_space = spaces.Box(-1, 1, (1,))

    def step(self, action):
        return np.ones(1, np.float32), -abs(action.item()), False, False, {}


@pytest.mark.parametrize(
    ("name", "noise"),
    [
        ("DDPG", NormalActionNoise([0], [0.3])),
        ("DDPG", OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.2), 0.5, 1)),
        ("TD3", None),
    ],
)
def test_action_noise_is_logged_as_noise_cost_without_allowance(name, noise):
    settings = {"gamma": 0.5, "learning_starts": 0, "gradient_steps": 0, "action_noise": noise}
    model = make_small_sb3_model(name, make_vec_env(ActionPenaltyEnv, 8), **settings)
    for parameter in model.policy.parameters():
        parameter.data[:] = 0
    first, _, last = model.critic.q_networks[0]
    first.weight.data[:2, 1], last.weight.data[0, :2] = torch.tensor([1, -1]), -1
    # TD3's critic expects each later action to be off by the mean size of its smoothing noise.
    last.bias.data[:] = -0.2 * np.sqrt(2 / np.pi) if name == "TD3" else 0
    record = run_calibration(model, 2000)
    assert record["allowance"] == 0 and abs(record["bias"]) > 0.14
    assert record["noise_cost"] == pytest.approx(record["bias"], abs=0.03)


@given(st.integers(1, 30), st.integers(1, 3), st.floats(0, 0.99), st.integers(0, 2**32 - 1))
def test_realised_returns_match_recursive_definition(length, n_envs, gamma, seed):
    rng = np.random.default_rng(seed)
    predicted, rewards, allowances, bootstrap_values = rng.normal(size=(4, length, n_envs))
    terminated, truncated = rng.integers(6, size=(length, n_envs)) == np.arange(2)[:, None, None]
    ones = np.ones_like(rewards)
    steps = Segment(
        predicted, rewards, allowances, ones, 1.0 * terminated, 1.0 * truncated, bootstrap_values, ones, ones
    )
    metrics, errors = summarize_calibration(steps, gamma)
    bias = metrics["calibration/bias"]

    def compute_realised_return(t, env):
        if terminated[t, env]:
            return rewards[t, env]
        if truncated[t, env] or t == length - 1:
            return rewards[t, env] + bootstrap_values[t, env] - gamma * bias
        return rewards[t, env] + gamma * (allowances[t + 1, env] + compute_realised_return(t + 1, env))

    expected = [
        predicted[t, env] - compute_realised_return(t, env) for t in range(length) for env in range(n_envs)
    ]
    assert errors == pytest.approx(expected, abs=1e-8)
    assert bias == pytest.approx(np.mean(expected), abs=1e-8)
