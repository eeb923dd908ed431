"""Compare REINFORCE's `weight` and `baseline` options: `python -m benchmarks.learning.reinforce_weights`.

A run's score is the mean of its episodes' returns, weighted by their lengths. Each combination counts at the
best of three learning rates, by its mean over the seeds.
"""

import itertools
import multiprocessing

import gymnasium as gym
import numpy as np
import torch

from rl_plugins import REINFORCE

# For each env: the number of steps, and its arguments.
ENVS = {"TravelTD-v0": (3000, {"traffic": 0.2}), "CartPole-v1": (100_000, {}), "Acrobot-v1": (150_000, {})}
LEARNING_RATES, SEEDS = (1e-3, 3e-3, 1e-2), range(5)


def train_and_score(env_id, weight, baseline, learning_rate, seed):
    torch.set_num_threads(1)
    steps, env_arguments = ENVS[env_id]
    env = gym.make(env_id, **env_arguments)
    model = REINFORCE(
        "MlpPolicy", env, learning_rate, weight=weight, baseline=baseline, stats_window_size=steps, seed=seed
    )
    episodes = model.learn(steps, log_interval=None).ep_info_buffer
    return np.average([episode["r"] for episode in episodes], weights=[episode["l"] for episode in episodes])


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool() as pool:
        for case in itertools.product(ENVS, ("episode", "to_go"), ("none", "mean", "value")):
            jobs = [(*case, learning_rate, seed) for learning_rate in LEARNING_RATES for seed in SEEDS]
            scores = np.reshape(pool.starmap(train_and_score, jobs, 1), (len(LEARNING_RATES), len(SEEDS)))
            best_index = scores.mean(axis=1).argmax()
            print(
                *case,
                f"{scores[best_index].mean():.0f} at {LEARNING_RATES[best_index]}:",
                scores[best_index].round().tolist(),
                flush=True,
            )
