"""TravelTD-v0: its maps, traffic, masks, rendering and vector env."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_checker import check_env as check_env_for_sb3

from rl_plugins import random_map

CYCLIC_MAP = {
    "roads": [("A", "A", 1), ("A", "B", 5), ("A", "C", 30), ("B", "C", 15)],
    "start": "A",
    "goal": "C",
}


def enumerate_episodes(env, path=()):
    """Return {actions: total minutes} for every episode that starts with the actions in `path`."""
    env.reset()
    steps = [env.step(action) for action in path]
    if steps and steps[-1][2]:
        return {path: -sum(step[1] for step in steps)}
    assert len(path) < 7
    assert env.unwrapped.action_masks().all()
    return enumerate_episodes(env, (*path, 0)) | enumerate_episodes(env, (*path, 1))


def test_default_map_has_one_optimal_route_of_860_minutes():
    env = gym.make("TravelTD-v0")
    minutes = enumerate_episodes(env)
    assert [path for path, time in minutes.items() if time <= 860] == [(1, 0)]
    start, _ = env.reset()
    legs = [env.step(1), env.step(0)]
    assert [env.unwrapped.cities[city] for city in (start, legs[0][0], legs[1][0])] == [
        "New York",
        "Washington DC",
        "Atlanta",
    ]
    assert [leg[1:4] for leg in legs] == [(-300, False, False), (-560, True, False)]
    env.reset()
    assert env.step(0)[1] > -300


@pytest.mark.parametrize(
    "arguments", [{}, {"traffic": 0.3}, CYCLIC_MAP, random_map(30, 0), {"render_mode": "rgb_array"}]
)
def test_travel_env_passes_gymnasium_and_sb3_checkers(arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make("TravelTD-v0", **arguments).unwrapped)
        check_env_for_sb3(gym.make("TravelTD-v0", **arguments), skip_render_check=False)


@pytest.mark.parametrize("traffic", [0.2, 1.0])
def test_traffic_keeps_times_positive_and_preserves_their_mean(traffic):
    envs = gym.make_vec("TravelTD-v0", 200_000, traffic=traffic)
    envs.reset(seed=0)
    minutes = -envs.step(np.ones(200_000, dtype=int))[1]
    assert minutes.min() > 0
    assert minutes.mean() == pytest.approx(300, rel=0.01)
    assert minutes.std() == pytest.approx(300 * traffic, rel=0.03)


def test_seed_determines_traffic():
    def get_first_reward(seed):
        env = gym.make("TravelTD-v0", traffic=0.2)
        env.reset(seed=seed)
        return env.step(0)[1]

    assert get_first_reward(1) == get_first_reward(1) != get_first_reward(2)


def test_episode_on_cycle_is_truncated_at_1000_steps():
    env = gym.make("TravelTD-v0", **CYCLIC_MAP)
    env.reset()
    assert [env.step(0)[3] for _ in range(1000)] == [False] * 999 + [True]


def test_duplicate_actions_are_masked_but_legal():
    env = gym.make("TravelTD-v0", **CYCLIC_MAP)
    env.reset()
    env.step(1)
    assert env.unwrapped.action_masks().tolist() == [True, False, False]
    assert env.step(2)[:3] == (2, -15, True)


def test_maskable_ppo_uses_the_masks():
    model = MaskablePPO(
        "MlpPolicy", gym.make("TravelTD-v0", **CYCLIC_MAP), n_steps=64, n_epochs=1, seed=0
    ).learn(64)
    is_in_city_b = model.rollout_buffer.observations.ravel() == 1
    assert is_in_city_b.any()
    assert not model.rollout_buffer.actions.ravel()[is_in_city_b].any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"roads": [("A", "B", -1), ("B", "C", 1)]}, "from 'A' to 'B' takes -1"),
        ({"roads": [("A", "B", 1), ("B", "C", float("nan"))]}, "from 'B' to 'C' takes nan"),
        ({"roads": [("A", "C", float("inf"))]}, "takes inf"),
        ({"roads": [("A", "C", "5")]}, "takes '5'"),
        ({"roads": [("A", "C")]}, r"\('A', 'C'\) is not \(from, to, minutes\)"),
        ({"roads": [("A", "C", 1), ("A", "D", 1)]}, "'D' is a dead end"),
        ({"roads": [("A", "B", 1), ("B", "A", 1), ("C", "A", 1)]}, "'C' is unreachable from 'A'"),
        ({"roads": [("A", "C", 1), ("A", "D", 1), ("D", "D", 1)]}, "unreachable from 'D'"),
        ({"roads": []}, "empty"),
        ({"roads": None, "start": None, "goal": "Atlantis"}, "did you mean 'Atlanta'"),
        ({"goal": None}, "needs start= and goal="),
        ({"goal": "A"}, "both 'A'"),
        ({"positions": {"A": (0, 0)}}, "for 'B'"),
        ({"traffic": -0.1}, "traffic"),
        ({"traffic": float("nan")}, "traffic"),
        (
            {"roads": [("A", "C", 1), *[road for i in range(5000) for road in (("A", i, 1), (i, "C", 1))]]},
            "roads leave 'A'",
        ),
    ],
)
def test_invalid_map_error_names_the_cause(overrides, message):
    with pytest.raises(ValueError, match=message):
        gym.make("TravelTD-v0", **CYCLIC_MAP | overrides)


@pytest.mark.parametrize("action", [-1, 2, 0.5, None])
def test_travel_env_rejects_invalid_action(action):
    env, envs = gym.make("TravelTD-v0").unwrapped, gym.make_vec("TravelTD-v0", 2)
    with pytest.raises(ValueError, match="from 0 to 1"):
        env.step(action)
    with pytest.raises(ValueError, match="from 0 to 1"):
        envs.step([0, action])


@pytest.mark.parametrize("city_count", [2, 3, 5, 17, 100])
def test_random_map_has_requested_size_and_depends_on_seed(city_count):
    assert len(gym.make("TravelTD-v0", **random_map(city_count, 0)).unwrapped.cities) == city_count
    assert random_map(city_count, 0) == random_map(city_count, 0) != random_map(city_count, 1)


def test_ansi_render_names_city_and_its_roads():
    env = gym.make("TravelTD-v0", render_mode="ansi")
    env.reset()
    env.step(1)
    assert env.render().splitlines() == [
        "Washington DC after 300 minutes, heading for Atlanta",
        "  0: Atlanta (560 minutes)",
        "  1: Raleigh (270 minutes)",
    ]


@pytest.mark.parametrize(
    "arguments", [{}, random_map(400, 0), {"roads": [("$x^$", "B", 1)], "start": "$x^$", "goal": "B"}]
)
def test_rgb_render_moves_car_after_step(arguments):
    def find_car_pixels(frame):
        return np.argwhere((frame == (0xD1, 0x35, 0x2B)).all(axis=2))

    env = gym.make("TravelTD-v0", render_mode="rgb_array", **arguments)
    env.reset()
    before = find_car_pixels(env.render())
    env.step(0)
    after = find_car_pixels(env.render())
    assert len(after) == pytest.approx(len(before), rel=0.2)
    assert np.linalg.norm(after.mean(axis=0) - before.mean(axis=0)) > 5


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_travel_vector_env_matches_sync_vector_env(mode):
    arguments = CYCLIC_MAP | {"max_episode_steps": 3}
    native = gym.make_vec("TravelTD-v0", 5, autoreset_mode=mode, **arguments)
    reference = gym.vector.SyncVectorEnv(
        [lambda: gym.make("TravelTD-v0", **arguments)] * 5, autoreset_mode=mode
    )
    np.testing.assert_equal(native.reset(seed=0), reference.reset(seed=0))
    for actions in np.random.default_rng(0).choice(3, (100, 5), p=[0.6, 0.3, 0.1]):
        actual, expected = native.step(actions), reference.step(actions)
        np.testing.assert_equal(actual, expected)
        np.testing.assert_equal(native.action_masks(), reference.call("action_masks"))
        if mode is AutoresetMode.DISABLED and (ended := actual[2] | actual[3]).any():
            np.testing.assert_equal(
                *(envs.reset(options={"reset_mask": ended})[0] for envs in (native, reference))
            )
