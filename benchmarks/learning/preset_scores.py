"""Score the presets: `python -m benchmarks.learning.preset_scores ALGORITHM [ENV ...]`.

The score is the greedy policy's mean over 100 episodes, taken once, when the preset's budget ends.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import rl_plugins
from rl_plugins.training.presets import load_presets


def compute_final_score(model, env_id):
    """Return the greedy policy's mean return over 100 episodes."""
    return evaluate_policy(model, make_vec_env(env_id, 10, seed=10_000), 100)[0]


def train_and_format_row(algorithm, env_id, seed):
    torch.set_num_threads(1)
    start = time.perf_counter()
    model = getattr(rl_plugins, algorithm).tuned(env_id, seed=seed).learn()
    seconds = time.perf_counter() - start
    row = f"{compute_final_score(model, env_id):8.1f}"
    if env_id == "TravelTD-v0":
        exact_value = gym.make(env_id).unwrapped.exact_values()[0][0]
        row += f"   start value {rl_plugins.state_values(model, 0):.2f}, exact {exact_value:.0f}"
    return f"{env_id:15} seed {seed}   {model.num_timesteps:7,} steps   {seconds:5.1f} s   {row}"


if __name__ == "__main__":
    algorithm = sys.argv[1].upper()
    # A3C runs one seed at a time, because its workers need all the cores.
    with ProcessPoolExecutor(1 if algorithm == "A3C" else None, multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(train_and_format_row, algorithm, env_id, seed)
            for env_id in sys.argv[2:] or [name for name in load_presets(algorithm) if name != "Atari"]
            for seed in range(10 if env_id == "TravelTD-v0" else 5)
        ]
        for future in futures:
            print(future.result(), flush=True)
