import gymnasium as gym
import numpy as np
import pytest

from probes import EndlessEnv
from rl_plugins import monte_carlo, q_learning, td_zero


@pytest.fixture
def env():
    return gym.make("TravelTD-v0")


@pytest.mark.parametrize(
    ("method", "expected_start_value", "expected_next_value"),
    [(td_zero, -950, -580), (monte_carlo, -930, -580)],
)
def test_one_episode_moves_value_by_step_size_times_error(
    env, method, expected_start_value, expected_next_value
):
    optimal_policy = np.eye(2)[env.unwrapped.exact_values()[1].argmax(axis=1)]
    initial_values = np.array([-1000.0, 0, -600, 0, 0, 0, 0])
    values = method(env, optimal_policy, 1, step_size=0.5, initial=initial_values)
    assert (values[0], values[2], initial_values[0]) == (expected_start_value, expected_next_value, -1000)


@pytest.mark.parametrize("method", [td_zero, monte_carlo])
def test_values_of_stochastic_policy_converge_under_traffic(method):
    env, policy = gym.make("TravelTD-v0", traffic=0.1), np.tile([0.7, 0.3], (7, 1))
    values = method(env, policy, 8000, step_size=0.02, gamma=0.9, seed=0)
    np.testing.assert_allclose(values, env.unwrapped.exact_values(policy, 0.9)[0], rtol=0.04)


def test_q_learning_converges_to_optimal_values(env):
    q = q_learning(env, 2000, step_size=0.5, epsilon=1.0, seed=0)
    np.testing.assert_allclose(q, env.unwrapped.exact_values()[1], atol=1e-6)


@pytest.mark.parametrize("method", [td_zero, monte_carlo, q_learning])
def test_tabular_methods_bootstrap_at_time_limit(method):
    env = gym.wrappers.TransformObservation(
        gym.wrappers.TimeLimit(EndlessEnv(), 3), lambda _: 5, gym.spaces.Discrete(1, start=5)
    )
    policy = () if method is q_learning else ([[0.5, 0.5]],)
    assert method(env, *policy, 300, step_size=0.5, gamma=0.5, seed=0).max() == pytest.approx(2)


def test_tabular_methods_reject_invalid_arguments(env):
    with pytest.raises(ValueError, match="Discrete"):
        q_learning(gym.make("CartPole-v1"), 1)
    with pytest.raises(ValueError, match="row 0"):
        td_zero(env, np.ones((7, 2)), 1)
