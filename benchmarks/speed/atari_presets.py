"""Estimate the training time of each Atari preset: `python -m benchmarks.speed.atari_presets [GAME]`."""

import sys

import rl_plugins
from benchmarks.harness import ModelSubject, compute_rate, run_rounds

TRIAL_SIZE, ROUND_COUNT = 3072, 4
# DQN updates and seldom explores, as it does for most of its run.
OVERRIDES = {"PPO": {}, "A2C": {}, "DQN": {"learning_starts": 100, "exploration_initial_eps": 0.01}}


def make_subject(agent_name, game="Breakout"):
    model = getattr(rl_plugins, agent_name).tuned(game, seed=0, **OVERRIDES[agent_name])
    return ModelSubject(model.learn(TRIAL_SIZE), TRIAL_SIZE)


def main():
    subjects = [make_subject(agent_name, *sys.argv[1:]) for agent_name in OVERRIDES]
    for agent_name, subject, trials in zip(
        OVERRIDES, subjects, run_rounds(subjects, ROUND_COUNT), strict=True
    ):
        rate = compute_rate(trials)
        print(f"{agent_name} {rate:6,.0f} steps/s {subject.model.budget / rate / 60:4.0f} minutes")
        subject.close()


if __name__ == "__main__":
    main()
