import gymnasium as gym
import numpy as np
import pytest
import torch

from rl_plugins import Demonstrations, MaxEntIRL, Planner, random_map

TRUE_WEIGHTS = {"minutes": -0.06, "toll": -0.5, "scenery": 2.0}


def make_map_env(seed, n_cities=36, **options):
    return gym.make("TravelTD-v0", **random_map(n_cities, seed, features=True), **options)


def record_planner(env, weights=TRUE_WEIGHTS, n=100, **options):
    return Demonstrations.record(
        Planner(env, weights, seed=0, **options), env, n, deterministic=False, seed=0
    )


def test_road_features_are_indexed_by_road_and_do_not_change_rewards():
    roads = [("B", "C", 15), ("A", "B", 5), ("C", "A", 1), ("A", "C", 30)]
    env = gym.make("TravelTD-v0", roads=roads, start="A", goal="C", road_features={"toll": [1, 2, 3, 4]})
    assert env.unwrapped.feature_names == ["minutes", "toll"]
    assert env.unwrapped.features.tolist() == [[[15, 1], [15, 1]], [[0, 0], [0, 0]], [[5, 2], [30, 4]]]
    assert random_map(20, 0)["roads"] == random_map(20, 0, features=True)["roads"]
    assert gym.make("TravelTD-v0").unwrapped.features[0, 1].tolist() == [300, 12, 0.1]
    with pytest.raises(ValueError, match="'toll' needs one finite number for each of the 12 roads"):
        gym.make("TravelTD-v0", road_features={"toll": [1, 2]})


def test_trajectory_probability_is_proportional_to_exp_return():
    roads = [("A", "B", 1), ("A", "C", 3), ("B", "C", 1)]  # B's one road must not count twice.
    planner = Planner(gym.make("TravelTD-v0", roads=roads, start="A", goal="C"), {"minutes": -1})
    np.testing.assert_allclose(planner.policy[:2], [np.exp([-2, -3]) / np.exp([-2, -3]).sum(), [1, 0]])
    assert np.mean(planner.predict(np.zeros(10_000, int))[0] == 0) == pytest.approx(
        planner.policy[0, 0], abs=0.02
    )


def test_planner_best_actions_for_minutes_are_shortest_routes():
    env = make_map_env(0)
    q = env.unwrapped.exact_values()[1]
    np.testing.assert_array_equal(q[np.arange(36), Planner(env, {"minutes": -1}).best_actions], q.max(axis=1))


def test_maxent_loss_and_gradient_match_autograd_in_stochastic_env():
    env = gym.make("FrozenLake-v1", max_episode_steps=12)
    rng = np.random.default_rng(0)
    demos = Demonstrations.record(lambda _: rng.integers(4), env, 20, seed=0)
    features, weights = rng.normal(size=(16, 4, 3)), torch.tensor(rng.normal(size=3), requires_grad=True)
    transitions = torch.zeros(16, 4, 16, dtype=float)
    for s, a in np.ndindex(16, 4):
        for probability, next_state, _, terminated in env.unwrapped.P[s][a]:
            transitions[s, a, next_state] += probability * (not terminated)
    values, tables = torch.zeros(16, dtype=float), []
    for _ in range(12):
        q = torch.tensor(features) @ weights + transitions @ values
        values, tables = q.logsumexp(1), [q.log_softmax(1), *tables]
    times = np.concatenate([np.arange(n) for n in demos.lengths])
    expected = -torch.stack(tables)[times, demos.observations, demos.actions].sum() / 20
    loss, gradient = MaxEntIRL(demos, env, features=features).compute_loss(weights.detach().numpy())
    assert loss == pytest.approx(expected.item())
    np.testing.assert_allclose(gradient, torch.autograd.grad(expected, weights)[0])


def solve_feature_counts(env, policy):
    """Return the expected feature counts of `policy` by a linear solve, independently of MaxEntIRL."""
    unwrapped, n = env.unwrapped, len(policy)
    transitions = np.zeros((n, n))
    np.add.at(transitions, (np.arange(n)[:, None], unwrapped.map.destination), policy)
    transitions[:, unwrapped.map.goal] = 0
    visits = np.linalg.solve(np.eye(n) - transitions.T, np.eye(n)[unwrapped.map.start])
    return np.einsum("s,sa,saf->f", visits, policy, unwrapped.features)


def test_maxent_matches_teacher_counts_and_transfers_to_new_maps():
    env = make_map_env(0)
    demos = record_planner(env)
    irl = MaxEntIRL(demos, env).learn()
    teacher_counts = env.unwrapped.features[demos.observations, demos.actions].sum(axis=0) / 100
    for counts in (solve_feature_counts(env, irl.planner.policy), list(irl.feature_counts.values())):
        np.testing.assert_allclose(counts, teacher_counts, atol=1e-3, rtol=0)
    assert irl.weights == pytest.approx(TRUE_WEIGHTS, rel=0.3)

    for new_env in map(make_map_env, range(1, 11)):
        best, actual = (
            np.eye(4)[planner.best_actions] for planner in (Planner(new_env, TRUE_WEIGHTS), irl.on(new_env))
        )
        returns = [
            solve_feature_counts(new_env, p) @ list(TRUE_WEIGHTS.values())
            for p in (best, actual, np.full((36, 4), 0.25))
        ]
        assert (returns[1] - returns[2]) / (returns[0] - returns[2]) >= 0.95


def test_maxent_is_stable_for_huge_rewards_long_horizon_and_deterministic_teacher():
    map_options = random_map(16, 0)
    env = gym.make(
        "TravelTD-v0", **map_options | {"roads": [(a, b, 1e9 * m) for a, b, m in map_options["roads"]]}
    )
    teacher = Planner(env, {"minutes": -1}, horizon=100_000)
    assert np.isfinite(teacher.policy).all()
    demos = Demonstrations.record(teacher, env, 3)
    irl = MaxEntIRL(demos, env, horizon=5000).learn()
    np.testing.assert_array_equal(irl.predict(demos.observations, deterministic=True)[0], demos.actions)


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize(("name", "goal"), [("FrozenLake-v1", 15), ("CliffWalking", 47)])
def test_maxent_matches_teacher_in_toy_text_envs(name, goal):
    env = gym.make(name, max_episode_steps=50)
    demos = record_planner(
        env, true_weights := 100.0 * (np.arange(goal + 1) == goal) - (2.5 if goal == 47 else 1), n=200
    )
    irl = MaxEntIRL(demos, env).learn()
    assert irl.feature_counts == pytest.approx(irl.teacher_counts, abs=1e-3)
    actual, best = (
        Demonstrations.record(p, env, 300, seed=1).returns.mean() for p in (irl, Planner(env, true_weights))
    )
    assert actual == pytest.approx(best, rel=0.25)
    assert best > 0.2 or best == -13


def test_maxent_errors_name_invalid_arguments():
    env = make_map_env(0)
    demos = record_planner(env, n=2)
    for arguments, options, message in [
        ((demos, make_map_env(1)), {}, "cannot lead to state"),
        ((demos, make_map_env(0, 25)), {}, "the env has"),
        ((demos, "CartPole-v1"), {}, "a table P"),
        ((demos, env), {"horizon": 3}, "the horizon is 3"),
        ((demos, env), {"horizon": 10**9}, "may be at most"),
        ((demos, env), {"features": np.ones((5, 2))}, "features must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            MaxEntIRL(*arguments, **options)
    with pytest.raises(ValueError, match="give features="):
        MaxEntIRL(demos, env, features=np.ones((36, 1))).on(env)
    with pytest.raises(ValueError, match="no feature 'tolls'"):
        Planner(env, {"tolls": -1})
