"""Measure FrameReplayBuffer's memory and sampling time: `python -m benchmarks.speed.frame_replay`.

Emulating a million steps would take minutes for each game, so RECORDED_STEPS steps of random play are added
repeatedly. The buffer compares a frame only with its neighbours, so the repeats save it no memory.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
from stable_baselines3.common.buffers import ReplayBuffer

import rl_plugins
from benchmarks.harness import (
    CallSubject,
    check_target,
    compute_exit_status,
    compute_rate,
    load_targets,
    run_rounds,
)

TARGETS = load_targets("speed.frame_replay")
BUFFER_SIZE, RECORDED_STEPS = 1_000_000, 5000
# This takes 5.6 GB, which also exceeds every CPU cache.
SB3_BUFFER_SIZE = 100_000
CASES = [("Pong", False), ("Pong", True), ("Breakout", True), ("MsPacman", True)]


def record_transitions(game):
    """Return the spaces and the device for a buffer, and the arguments of RECORDED_STEPS calls of `add`."""
    env, transitions = rl_plugins.make_atari(game), []
    obs = env.reset(seed=0)[0]
    for action in np.random.default_rng(0).integers(env.action_space.n, size=RECORDED_STEPS):
        next_obs, reward, terminated, truncated, _ = env.step(action)
        done = terminated or truncated
        transitions.append((obs[None], next_obs[None], np.array([action]), reward, done, [{}]))
        obs = env.reset()[0] if done else next_obs
    return (env.observation_space, env.action_space, "cpu"), transitions


def make_sampling_subject(buffer, transitions):
    """Fill `buffer` with `transitions`, and return a subject that samples batches of 32 from it."""
    for index in range(buffer.buffer_size):
        buffer.add(*transitions[index % len(transitions)])
    assert buffer.full
    return CallSubject(lambda: buffer.sample(32), 100)


def measure_case(game, compress):
    """Return our buffer's size in GB, and the samples a second of our buffer and of SB3's."""
    buffer_arguments, transitions = record_transitions(game)
    initial_bytes = psutil.Process().memory_info().rss
    buffer = rl_plugins.FrameReplayBuffer(BUFFER_SIZE, *buffer_arguments, compress=compress)
    subject = make_sampling_subject(buffer, transitions)
    gigabytes = (psutil.Process().memory_info().rss - initial_bytes) / 1e9
    sb3_subject = make_sampling_subject(ReplayBuffer(SB3_BUFFER_SIZE, *buffer_arguments), transitions)
    return gigabytes, *map(compute_rate, run_rounds([subject, sb3_subject], 10))


def check_cases():
    for game, compress in CASES:
        # Each case gets a new process, because reused freed memory would not count in the resident size.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            gigabytes, rate, sb3_rate = pool.submit(measure_case, game, compress).result()
        name = f"{game}, {compress=}"
        print(f"{name}: a sample takes {1e6 / rate:.0f} µs, and SB3's {1e6 / sb3_rate:.0f} µs")
        yield check_target(f"{name}: sampling against sb3", rate / sb3_rate, TARGETS[f"{name}: sampling"])
        yield check_target(f"{name}: memory", gigabytes, TARGETS[f"{name}: memory"], "{:.2f} GB")


if __name__ == "__main__":
    sys.exit(compute_exit_status(check_cases()))
