"""Measure the cost of the three diagnostic callbacks: `python -m benchmarks.speed.diagnostics [CASE ...]`.

Whole runs differ by more than the callbacks cost, so for SB3 the time inside their hooks is divided by the
rest of the same run. Our agents call no hooks, so they alternate trials with and without the callbacks.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

import rl_plugins
from benchmarks.harness import ModelSubject, Target, Trial, check_target, compute_exit_status, load_targets
from benchmarks.speed.interface_cases import make_diagnostics
from benchmarks.speed.workloads import WORKLOADS

TARGETS = load_targets("speed.diagnostics")
HOOKS = (
    "on_training_start",
    "on_rollout_start",
    "update_locals",
    "on_step",
    "on_rollout_end",
    "on_training_end",
)


class RandomImageEnv(gym.Env):
    """An env with Atari's observation shape, whose steps cost almost nothing."""

    observation_space, action_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = self.np_random.integers(256, size=(8, 4, 84, 84), dtype=np.uint8)
        return self.frames[0], {}

    def step(self, action):
        return self.frames[action], 1.0, self.np_random.random() < 0.002, False, {}


class Case(NamedTuple):
    """A model factory, the steps of a trial, the name of its target if it has one, and the log's format."""

    make_model: Callable
    trial_size: int
    target_name: str | None = None
    log_format: str = "csv"


def make_masked_env():
    return ActionMasker(gym.make("CartPole-v1"), lambda _: np.ones(2, bool))


def make_sb3_factory(algorithm, env, policy="MlpPolicy", n_envs=1, **settings):
    return lambda: algorithm(policy, make_vec_env(env, n_envs), seed=0, device="cpu", **settings)


def make_dqn_factory(env="CartPole-v1"):
    settings = WORKLOADS["dqn-small"]["settings"]
    return lambda: rl_plugins.DQN("MlpPolicy", env() if callable(env) else env, seed=0, **settings)


CASES = {
    "DQN": Case(make_sb3_factory(sb3.DQN, "CartPole-v1"), 10_000, "sb3"),
    "QRDQN": Case(make_sb3_factory(contrib.QRDQN, "CartPole-v1"), 3000, "sb3"),
    "SAC": Case(make_sb3_factory(sb3.SAC, "Pendulum-v1"), 1000, "sb3"),
    "TD3": Case(make_sb3_factory(sb3.TD3, "Pendulum-v1"), 1000, "sb3"),
    "DDPG": Case(make_sb3_factory(sb3.DDPG, "Pendulum-v1"), 1000, "sb3"),
    "TQC": Case(make_sb3_factory(contrib.TQC, "Pendulum-v1"), 1000, "sb3"),
    "CrossQ": Case(make_sb3_factory(contrib.CrossQ, "Pendulum-v1"), 1000, "sb3"),
    "A2C": Case(make_sb3_factory(sb3.A2C, "CartPole-v1"), 10_000, "sb3"),
    "PPO": Case(make_sb3_factory(sb3.PPO, "CartPole-v1"), 8192, "sb3"),
    "TRPO": Case(make_sb3_factory(contrib.TRPO, "CartPole-v1"), 8192, "sb3"),
    "RecurrentPPO": Case(make_sb3_factory(contrib.RecurrentPPO, "CartPole-v1", "MlpLstmPolicy"), 1024, "sb3"),
    "MaskablePPO": Case(make_sb3_factory(contrib.MaskablePPO, make_masked_env), 8192, "sb3"),
    "ours": Case(make_dqn_factory(), 20_000, "ours"),
    "DQN-tensorboard": Case(make_sb3_factory(sb3.DQN, "CartPole-v1"), 10_000, log_format="tensorboard"),
    "DQN-16-envs": Case(make_sb3_factory(sb3.DQN, "CartPole-v1", n_envs=16), 80_000),
    "DQN-images": Case(make_sb3_factory(sb3.DQN, RandomImageEnv, "CnnPolicy", buffer_size=2000), 2000),
    "SAC-16-envs": Case(make_sb3_factory(sb3.SAC, "Pendulum-v1", n_envs=16), 8000),
    "A2C-8-envs": Case(make_sb3_factory(sb3.A2C, "CartPole-v1", n_envs=8), 40_000),
    "A2C-64-envs": Case(make_sb3_factory(sb3.A2C, "CartPole-v1", n_envs=64), 160_000),
    "ours-tensorboard": Case(make_dqn_factory(), 20_000, log_format="tensorboard"),
    "ours-TravelTD": Case(make_dqn_factory("TravelTD-v0"), 20_000),
    "ours-A2C": Case(lambda: rl_plugins.A2C("MlpPolicy", "CartPole-v1", seed=0), 20_000),
    "ours-REINFORCE": Case(lambda: rl_plugins.REINFORCE("MlpPolicy", "CartPole-v1", seed=0), 20_000),
    "ours-256-envs": Case(make_dqn_factory(lambda: gym.make_vec("CartPole-v1", 256)), 256_000),
}


class LoggingSubject(ModelSubject):
    """The model of `case`, with the three callbacks and a log in `log_directory`."""

    def __init__(self, case, log_directory):
        super().__init__(case.make_model(), case.trial_size, callback=make_diagnostics())
        self.model.set_logger(configure(str(log_directory), [case.log_format]))
        self.close = self.model.logger.close


class HookSubject(LoggingSubject):
    """An SB3 model whose trials count only the seconds inside the callbacks' hooks."""

    def __init__(self, case, log_directory):
        super().__init__(case, log_directory)
        self.callback = CallbackList(self.callback)
        for name in HOOKS:
            setattr(self.callback, name, self.wrap_hook(getattr(self.callback, name)))

    def wrap_hook(self, hook):
        def call_hook(*arguments):
            start = time.perf_counter()
            result = hook(*arguments)
            self.hook_seconds += time.perf_counter() - start
            return result

        return call_hook

    def run_trial(self, size=None):
        """Return the trial inside the hooks, and set `total_seconds` to the duration of `learn`."""
        self.hook_seconds = 0.0
        step_count, self.total_seconds = super().run_trial(size)
        return Trial(step_count, self.hook_seconds)


def measure_hook_cost(case, directory):
    subject = HookSubject(case, directory)
    hook_seconds = subject.run_trial().seconds
    subject.close()
    return hook_seconds / (subject.total_seconds - hook_seconds)


def measure_paired_cost(case, directory):
    """Return the median cost over 24 pairs of trials. With one seed, both trials train identically."""
    subjects, costs = [LoggingSubject(case, f"{directory}/{index}") for index in range(2)], []
    for without_callbacks, with_callbacks in [subjects, subjects[::-1]] * 12:
        with_callbacks.callback, without_callbacks.callback = make_diagnostics(), None
        costs.append(with_callbacks.run_trial().seconds / without_callbacks.run_trial().seconds - 1)
    for subject in subjects:
        subject.close()
    return statistics.median(costs)


def check_case(name):
    case = CASES[name]
    measure_cost = measure_paired_cost if name.startswith("ours") else measure_hook_cost
    with tempfile.TemporaryDirectory() as directory:
        cost = measure_cost(case, directory)
    return check_target(name, cost, TARGETS[case.target_name] if case.target_name else Target(), "{:.1%}")


if __name__ == "__main__":
    print(f"{torch.get_num_threads()} threads")
    sys.exit(compute_exit_status(map(check_case, sys.argv[1:] or CASES)))
