"""Compare learning in bfloat16 and in float32: `python -m benchmarks.learning.precision`.

The game is small enough to run several seeds.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import rl_plugins

SEEDS, GRID_SIZE, PIXELS_PER_CELL = range(5), 8, 5
SETTINGS = {
    "DQN": (
        {"learning_rate": 5e-4, "train_freq": 1, "target_update_interval": 400, "learning_starts": 800},
        16_000,
    ),
    "A2C": ({"ent_coef": 0.01}, 40_000),
}


class CatchEnv(gym.Env):
    """A ball falls through a 40×40 image. The reward is 1 if it lands on the paddle."""

    observation_space = gym.spaces.Box(
        0, 255, (1, GRID_SIZE * PIXELS_PER_CELL, GRID_SIZE * PIXELS_PER_CELL), np.uint8
    )
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, (self.ball, self.paddle) = 0, self.np_random.integers(GRID_SIZE, size=2)
        return self.render_observation(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action - 1, 0), GRID_SIZE - 1)
        has_landed = self.row == GRID_SIZE - 1
        return (
            self.render_observation(),
            float(has_landed and self.ball == self.paddle),
            has_landed,
            False,
            {},
        )

    def render_observation(self):
        cells = np.zeros((1, GRID_SIZE, GRID_SIZE), np.uint8)
        cells[0, self.row, self.ball], cells[0, -1, self.paddle] = 255, 150
        return cells.repeat(PIXELS_PER_CELL, 1).repeat(PIXELS_PER_CELL, 2)


def measure_catch_rate(algorithm, precision, seed):
    torch.set_num_threads(1)
    settings, steps = SETTINGS[algorithm]
    algorithm_class = getattr(rl_plugins, algorithm)
    model = algorithm_class(
        "CnnPolicy", make_vec_env(CatchEnv, 8), seed=seed, precision=precision, **settings
    ).learn(steps)
    return evaluate_policy(model, make_vec_env(CatchEnv, 20, seed=10_000), 200)[0]


if __name__ == "__main__":
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        futures_by_case = {
            (algorithm, precision): [
                pool.submit(measure_catch_rate, algorithm, precision, seed) for seed in SEEDS
            ]
            for algorithm in SETTINGS
            for precision in ("float32", "bfloat16")
        }
        for case, futures in futures_by_case.items():
            print(*case, "caught", ", ".join(f"{future.result():.0%}" for future in futures), flush=True)
