"""Compare BaselinePolicy with MlpPolicy in SB3's PPO and A2C.

`python -m benchmarks.learning.baseline_policy [ENV ...]`

All other settings are SB3's defaults. A score is the greedy policy's mean over 30 episodes after training.
"""

import multiprocessing
import statistics
import sys

import gymnasium as gym
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rl_plugins import BaselinePolicy, state_values

STEPS = {"TravelTD-v0": 20_000, "CartPole-v1": 50_000, "Acrobot-v1": 50_000}
SEEDS = range(5)


def train_and_score(algorithm, policy, env_id, seed):
    """Return the final score, and the critic's value of the initial state."""
    torch.set_num_threads(1)
    model = algorithm(policy, env_id, seed=seed, device="cpu").learn(STEPS[env_id])
    score = evaluate_policy(model, make_vec_env(env_id, 10, seed=10_000), 30)[0]
    return score, float(state_values(model, gym.make(env_id).reset(seed=0)[0]))


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool() as pool:
        rows = [
            (env_id, algorithm, policy)
            for env_id in sys.argv[1:] or STEPS
            for algorithm in (PPO, A2C)
            for policy in (BaselinePolicy, "MlpPolicy")
        ]
        jobs = [
            [pool.apply_async(train_and_score, (algorithm, policy, env, seed)) for seed in SEEDS]
            for env, algorithm, policy in rows
        ]
        for (env_id, algorithm, policy), row_jobs in zip(rows, jobs, strict=True):
            scores, values = zip(*(job.get() for job in row_jobs), strict=True)
            line = f"{env_id:12} {algorithm.__name__} {getattr(policy, '__name__', policy):15}"
            line += "".join(f"{score:8.1f}" for score in scores) + f"   mean {statistics.mean(scores):.1f}"
            if env_id == "TravelTD-v0":
                exact_value = gym.make(env_id).unwrapped.exact_values(gamma=0.99)[0][0]
                line += (
                    f"   start values {' '.join(f'{value:.1f}' for value in values)}, exact {exact_value:.1f}"
                )
            print(line, flush=True)
