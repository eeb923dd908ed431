"""Measure the seconds of training until DQN solves CartPole-v1."""

import math
import time

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import rl_plugins
from benchmarks.speed.workloads import ZOO_CARTPOLE, ZOO_CARTPOLE_STEPS

SOLVED_RETURN, EVAL_EPISODES, EVAL_INTERVAL = 475, 20, 1000


class StopWhenSolvedCallback(BaseCallback):
    """A callback that stops training at SOLVED_RETURN. `seconds` excludes the time of its evaluations."""

    def _on_training_start(self):
        self.is_solved, self.seconds, self.resume_time = False, 0.0, time.perf_counter()

    def _on_step(self):
        if self.num_timesteps % EVAL_INTERVAL == 0:
            self.seconds += time.perf_counter() - self.resume_time
            env = make_vec_env("CartPole-v1", EVAL_EPISODES, seed=10_000)
            self.is_solved = evaluate_policy(self.model, env, EVAL_EPISODES)[0] >= SOLVED_RETURN
            self.resume_time = time.perf_counter()
        return not self.is_solved


def measure_seconds_to_solve(library, seed, thread_count):
    """Return the seconds of training, or infinity if the run's budget ends first."""
    torch.set_num_threads(thread_count)
    callback = StopWhenSolvedCallback()
    if library == "sb3":
        model = sb3.DQN("MlpPolicy", "CartPole-v1", seed=seed, device="cpu", **ZOO_CARTPOLE)
        model.learn(ZOO_CARTPOLE_STEPS, callback)
    else:
        rl_plugins.DQN.tuned("CartPole-v1", seed=seed).learn(callback=callback)
    return callback.seconds if callback.is_solved else math.inf
