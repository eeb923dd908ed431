"""Measure memory growth over ten million steps, with every callback.

`python -m benchmarks.reliability.memory`

TravelTD's episodes last about three steps, which exposes any memory that is kept for each episode.
"""

import contextlib
import io
import multiprocessing
import sys
import tempfile

import psutil
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

import rl_plugins
from benchmarks.harness import check_target, compute_exit_status, load_targets

STEPS, SAMPLE_INTERVAL = 10_000_000, 1_000_000
TARGETS = load_targets("reliability.memory")
CASES = [(agent_name, env) for agent_name in ("DQN", "A2C") for env in ("TravelTD-v0", "CartPole-v1")]


class MemoryCallback(callbacks.BaseCallback):
    """A callback that records the resident size in MB every SAMPLE_INTERVAL steps."""

    def _on_training_start(self):
        self.sizes = []

    def _on_step(self):
        if self.num_timesteps % SAMPLE_INTERVAL == 0:
            self.sizes.append(psutil.Process().memory_info().rss / 1e6)
        return True


def measure_megabytes(agent_name, env):
    torch.set_num_threads(1)
    model = getattr(rl_plugins, agent_name)("MlpPolicy", env, seed=0)
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        model.set_logger(configure(directory, ["csv"]))
        all_callbacks = [
            rl_plugins.TDErrorCallback(),
            rl_plugins.AdvantageCallback(),
            rl_plugins.CalibrationCallback(),
            callbacks.EvalCallback(
                make_vec_env(env), eval_freq=100_000, best_model_save_path=directory, verbose=0
            ),
            callbacks.CheckpointCallback(SAMPLE_INTERVAL, directory),
            memory_callback := MemoryCallback(),
        ]
        model.learn(STEPS, all_callbacks, log_interval=100, progress_bar=True).logger.close()
    return memory_callback.sizes


def check_cases():
    with multiprocessing.Pool(2, maxtasksperchild=1) as pool:
        results = pool.starmap(measure_megabytes, CASES, chunksize=1)
    for (agent_name, env), sizes in zip(CASES, results, strict=True):
        print(f"{agent_name} on {env}, MB after each million steps:", *(f"{size:.0f}" for size in sizes))
        # From the second sample on, DQN's replay is full and only the histories grow, up to their limits.
        yield check_target("    growth", max(sizes[1:]) / sizes[1] - 1, TARGETS["growth"], "{:.1%}")


if __name__ == "__main__":
    sys.exit(compute_exit_status(check_cases()))
