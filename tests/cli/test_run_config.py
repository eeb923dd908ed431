"""Validation of run.json and `--config`, and the number of envs that `train` makes."""

import dataclasses
import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest

from commands import run_command
from probes import ROOT
from rl_plugins.cli.run_config import apply_config
from rl_plugins.cli.run_spec import RunSpec

FIXTURES = ROOT / "tests" / "fixtures"
INVALID_FIELDS = [
    ({"steps": 0}, "steps must be greater than or equal to 1, not 0"),
    ({"steps": 1.5}, "steps must be a valid integer, not 1.5"),
    ({"steps": "100"}, "steps must be a valid integer, not '100'"),
    ({"n_envs": True}, "n_envs must be a valid integer, not True"),
    ({"seed": 2**32}, "seed must be less than or equal to 4294967295, not 4294967296"),
    ({"normalize": "yes"}, "normalize must be a valid boolean, not 'yes'"),
    ({"settings": [1]}, "settings must be a valid dictionary, not [1]"),
    ({"wrappers": "TimeLimit"}, "wrappers must be a valid list, not 'TimeLimit'"),
    ({"wrappers": ["TimeLimit", 5]}, "wrappers[1] must be a valid string, not 5"),
    ({"algorithm": "td\n3"}, r"algorithm must be one of dqn, "),
    ({"env": None, "steps": -1}, "env must be a valid string, not None; steps must be"),
    ({"stepz": 5}, "key 'stepz'"),
]


@pytest.mark.parametrize("directory", sorted(FIXTURES.glob("run-v*")), ids=lambda path: path.name)
def test_stored_run_json_is_read_and_written_without_loss(directory):
    assert RunSpec.read(directory).to_json() == (directory / "run.json").read_text()


@pytest.mark.parametrize("line", ["eval run", "train --config run/run.json"])
@pytest.mark.parametrize(("fields", "message"), INVALID_FIELDS)
def test_invalid_field_is_refused_in_one_line_that_names_the_file(line, fields, message):
    path = Path(shutil.copytree(FIXTURES / "run-v3", "run"), "run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    [error] = run_command(line, expected_status=1).splitlines()
    assert str(path) in error and message in error


def test_config_accepts_whole_floats_and_other_spellings():
    Path("options.toml").write_text('Algorithm = " PPO"\nenv = "CartPole-v1"\nsteps = 1e5\nn-envs = 2')
    spec = RunSpec.from_fields(apply_config(Path("options.toml"), {}))
    assert dataclasses.asdict(spec) == dataclasses.asdict(RunSpec("ppo", "CartPole-v1", {}, 2, 100_000))
    assert type(spec.steps) is int


def test_config_that_is_not_a_json_object_is_refused():
    Path("options.json").write_text("[[1, 2]]")
    assert "expected a JSON object" in run_command("train --config options.json", expected_status=1)


def test_invalid_command_line_value_is_not_attributed_to_the_config():
    Path("options.toml").write_text("seed = 1")
    error = run_command("train ppo CartPole-v1 --config options.toml --seed 1e10", expected_status=1)
    assert "seed must be" in error and "options.toml" not in error


@pytest.mark.parametrize(
    ("options", "expected_count"),
    [
        ("--no-check", 3),  # One is inspected, one trains, and one gives the final score.
        ("--no-check --eval-env-arg max_episode_steps=5", 4),
        ("--no-check --wrapper ClipReward(0,1)", 5),  # The wrapper probe makes two.
    ],
)
def test_train_inspects_one_env_for_all_its_validation(options, expected_count, monkeypatch):
    envs = []

    def make_env():
        envs.append(gym.envs.classic_control.CartPoleEnv())
        return envs[-1]

    spec = gym.envs.registration.EnvSpec("Counted-v0", make_env, max_episode_steps=20)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    run_command(f"train a2c {spec.id} --steps 5 --eval-episodes 1 {options}")
    assert len(envs) == expected_count
