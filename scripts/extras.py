"""Use each extra that the arguments name, writing into the current directory. installs.py runs this."""

import os
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import rl_plugins
from rl_plugins.cli.main import main


def run_command(line):
    assert main(line.split()) == 0, line


def record_video(run_directory):
    run_command(f"eval {run_directory} --episodes 1 --video {run_directory}.mp4")
    assert Path(f"{run_directory}.mp4").stat().st_size > 1000


def use_atari():
    run_command("train dqn Pong --steps 300 --n-envs 2 --out pong --set learning_starts=200 buffer_size=1000")


def use_box2d():
    run_command("train dqn LunarLander-v3 --steps 2000 --out lander")
    record_video("lander")


def use_video():
    run_command("train a2c CartPole-v1 --steps 2000 --out pole")
    record_video("pole")


def use_minari():
    from minari import create_dataset_from_buffers
    from minari.data_collector import EpisodeBuffer

    os.environ["MINARI_DATASETS_PATH"] = str(Path("minari").absolute())
    steps = {"actions": np.array([0, 1]), "rewards": [1.0, 1.0], "terminations": [False, True]}
    episode = EpisodeBuffer(observations=np.zeros((3, 4), np.float32), truncations=[False, False], **steps)
    create_dataset_from_buffers("pole/tiny-v0", [episode], gym.make("CartPole-v1"))
    assert rl_plugins.Demonstrations.from_minari("pole/tiny-v0").actions.tolist() == [0, 1]


def use_ray():
    assert rl_plugins.A3C("MlpPolicy", "CartPole-v1", backend="ray").learn(500).num_timesteps == 500


def use_zoo():
    run_command("zoo train --algo dqn --env CartPole-v1 -n 2000 -f zoo")
    run_command("zoo enjoy --algo dqn --env CartPole-v1 -n 100 -f zoo --no-render")


if __name__ == "__main__":
    for extra in sys.argv[1:]:
        globals()[f"use_{extra}"]()
    print("  the extras:", ", ".join(sys.argv[1:]))
