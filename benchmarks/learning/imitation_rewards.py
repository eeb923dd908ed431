"""Test the learned rewards on new maps and with a new agent.

`python -m benchmarks.learning.imitation_rewards`
"""

import gymnasium as gym
import numpy as np
import torch

from rl_plugins import AIRL, DQN, Demonstrations, MaxEntIRL, Planner, random_map
from rl_plugins.cli.demo_irl import CITY_COUNT, TRUE_WEIGHTS

SEEDS, TEST_MAP_SEEDS = range(5), range(100, 110)


def make_map_env(seed):
    return gym.make("TravelTD-v0", **random_map(CITY_COUNT, seed, features=True))


def compute_true_return(policy, env, episode_count=1):
    """Return the mean return of `policy` under TRUE_WEIGHTS, the reward that the teacher optimises."""
    episodes = Demonstrations.record(policy, env, episode_count)
    return Planner(env, TRUE_WEIGHTS).reward[episodes.observations, episodes.actions].sum() / episode_count


def evaluate_maxent(seed):
    env, rng = make_map_env(seed), np.random.default_rng(seed)
    irl = MaxEntIRL(
        Demonstrations.record(Planner(env, TRUE_WEIGHTS, seed=seed), env, 20, deterministic=False), env
    ).learn()
    max_count_error = max(abs(irl.feature_counts[name] - count) for name, count in irl.teacher_counts.items())
    rows = []
    for new_env in map(make_map_env, TEST_MAP_SEEDS):
        optimal_return, learned_return, quickest_return = (
            compute_true_return(policy, new_env)
            for policy in (Planner(new_env, TRUE_WEIGHTS), irl.on(new_env), Planner(new_env, {"minutes": -1}))
        )
        random_return = compute_true_return(lambda _: rng.integers(4), new_env, 20)
        rows.append(
            [
                (learned_return - random_return) / (optimal_return - random_return),
                learned_return / optimal_return,
                quickest_return / optimal_return,
            ]
        )
    normalised, cost, quickest_cost = np.transpose(rows)
    print(
        f"MaxEntIRL, seed {seed}: counts within {max_count_error:.0e},",
        f"worst normalised return {normalised.min():.4f},",
    )
    print(
        f"  mean cost {cost.mean():.3f} times the teacher's; the quickest route's {quickest_cost.mean():.3f}"
    )


def evaluate_airl(seed):
    demonstrations = Demonstrations.record(lambda city: int(city == 0), "TravelTD-v0", 20)
    reward = AIRL(demonstrations, "TravelTD-v0", seed=seed).learn(100_000).reward
    model = DQN.tuned(reward.wrap("TravelTD-v0"), seed=seed).learn()
    print(
        f"AIRL, seed {seed}: a fresh DQN gets {Demonstrations.record(model, 'TravelTD-v0', 1).returns[0]:.0f}"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for evaluate_method in (evaluate_maxent, evaluate_airl):
        for seed in SEEDS:
            evaluate_method(seed)
