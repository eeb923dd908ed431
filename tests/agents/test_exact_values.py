import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_plugins import random_map


def make_travel_env(**env_kwargs):
    return gym.make("TravelTD-v0", **env_kwargs).unwrapped


def tabulate_transitions(env):
    """Return the next states and rewards found by calling `step`, independently of the env's tables."""
    next_states, rewards = np.zeros((2, env.observation_space.n, env.action_space.n))
    for city, action in np.ndindex(next_states.shape):
        env.city = city
        next_states[city, action], rewards[city, action], *_ = env.step(action)
    return next_states.astype(int), rewards


def test_default_map_values_match_hand_computation():
    env = make_travel_env()
    values, q = env.exact_values()
    assert dict(zip(env.cities, values, strict=True)) == {
        "New York": -860, "Harrisburg": -730, "Washington DC": -560, "Charleston WV": -480,
        "Atlanta": 0, "Raleigh": -370, "Knoxville": -210,
    }  # fmt: skip
    assert q[0].tolist() == [-900, -860]
    assert env.exact_values(np.tile([0, 1], (7, 1)))[0][0] == -940


@given(st.integers(2, 20), st.integers(0, 100), st.sampled_from([0, 0.5, 0.95, 1]))
def test_optimal_values_match_value_iteration(city_count, seed, gamma):
    env = make_travel_env(**random_map(city_count, seed))
    next_states, rewards = tabulate_transitions(env)
    q = np.zeros(next_states.shape)
    for _ in range(600):
        q = rewards + gamma * q.max(axis=1)[next_states]
    values, exact_q = env.exact_values(gamma=gamma)
    np.testing.assert_allclose(exact_q, q, atol=1e-6)
    np.testing.assert_allclose(values, q.max(axis=1), atol=1e-6)


@pytest.mark.parametrize("gamma", [0.9, 1])
@pytest.mark.parametrize("map_type", ["small", "grid", "random"])
def test_policy_values_satisfy_bellman_equation(map_type, gamma):
    rng, city_count = np.random.default_rng(0), 10_000
    roads = [
        (i, int(j), rng.uniform(1, 99))
        for i in range(city_count - 1)
        for j in (i + 1, *rng.integers(city_count, size=2))
    ]
    env = make_travel_env(
        **{
            "small": {},
            "grid": random_map(city_count, 0),
            "random": {"roads": roads, "start": 0, "goal": city_count - 1},
        }[map_type]
    )
    next_states, rewards = tabulate_transitions(env)
    policy = rng.dirichlet(np.full(next_states.shape[1], 20), len(next_states))
    values, q = env.exact_values(policy, gamma)
    assert values[env.map.goal] == 0
    np.testing.assert_allclose(q, rewards + gamma * values[next_states])
    np.testing.assert_allclose(values, (policy * q).sum(axis=1), rtol=1e-10)


def test_non_terminating_policy_has_infinite_undiscounted_cost():
    env = make_travel_env(
        roads=[("A", "B", 1), ("A", "C", 1), ("B", "B", 2), ("B", "C", 2), ("D", "C", 7)], start="A", goal="C"
    )
    policy = [[0.5, 0.5], [1, 0], [0, 0], [1, 0]]
    assert env.exact_values(policy)[0].tolist() == [-np.inf, -np.inf, 0, -7]
    assert env.exact_values(policy, 0.5)[0].tolist() == [-2, -4, 0, -7]


def test_exact_values_rejects_invalid_arguments():
    with pytest.raises(ValueError, match=r"shape \(7, 2\)"):
        make_travel_env().exact_values(np.zeros(7))
    with pytest.raises(ValueError, match="New York"):
        make_travel_env().exact_values(np.ones((7, 2)))
    with pytest.raises(ValueError, match="gamma"):
        make_travel_env().exact_values(gamma=1.1)
