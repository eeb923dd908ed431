"""`train`'s evaluation env, and the scores that it prints."""

import csv
import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from commands import parse_returns, run_command
from rl_plugins import A2C
from rl_plugins.cli.scoring import EVALUATION_SEED


class Bandit(gym.Env):
    """A one-step env whose reward is `scale` times the action, negated on the held-out split."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, split="train", scale=1.0, size=1):
        self.factor = {"train": scale, "test": -scale}[split]
        self.observation_space = gym.spaces.Box(0, 1, (size,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), self.factor * float(action[0]), True, False, {}


gym.register("SplitBandit-v0", Bandit, disable_env_checker=True)
TRAIN = "train a2c SplitBandit-v0 --steps 600 --no-check --no-normalize --env-arg scale=100 --out run"


def compute_return(path, factor):
    return factor * A2C.load(path).predict(np.ones(1), deterministic=True)[0].item()


def test_best_model_is_chosen_on_the_evaluation_env():
    output = run_command(f"{TRAIN} --eval-every 100 --eval-env-arg split=test")
    final_return, best_return = (compute_return(f"run/{name}", -100) for name in ("model", "best_model"))
    assert final_return < -10 < best_return  # Training on one split makes the other worse.
    rows = csv.DictReader(Path("run/progress.csv").read_text().splitlines())
    logged = [float(row["eval/mean_reward"]) for row in rows if row["eval/mean_reward"]]
    assert (logged[-1], max(logged)) == pytest.approx((final_return, best_return))
    assert f"mean return {final_return:.2f} over 10 episodes with split=test" in output
    assert f"scored {best_return:.2f}" in output
    assert parse_returns(run_command("eval run")) == [pytest.approx(-final_return, abs=0.01)]


def test_config_takes_evaluation_arguments_and_the_command_line_overrides_them():
    Path("options.toml").write_text('eval_env_arguments = { split = "test", scale = 2 }')
    output = run_command(f"{TRAIN} --config options.toml --eval-env-arg scale=10")
    assert json.loads(Path("run/run.json").read_text())["eval_env_arguments"] == {
        "split": "test",
        "scale": 10,
    }
    assert parse_returns(output) == [pytest.approx(compute_return("run/model", -10), abs=0.01)]


@pytest.mark.parametrize(("argument", "message"), [("splat=test", "splat"), ("size=2", "keep the spaces")])
def test_invalid_evaluation_argument_is_refused_before_the_run_exists(argument, message):
    assert message in run_command(f"{TRAIN} --eval-env-arg {argument}", expected_status=1)
    assert not Path("run").exists()


def test_train_prints_the_score_of_each_seed():
    output = run_command("train a2c CartPole-v1 --steps 800 --seeds 2 --jobs 1 --eval-episodes 3 --out run")
    assert re.findall(r"Score of (\S+):", output) == ["seed-0", "seed-1"]
    evaluated = run_command(f"eval run --episodes 3 --seed {EVALUATION_SEED}")
    assert parse_returns(output) == parse_returns(evaluated)[:2]
