"""`diagnose_env`'s advice on seeds and scales is correct, and it prints one conclusion."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_plugins import diagnose_env
from rl_plugins.cli.main import main
from rl_plugins.env_check import random_rollout

GLOBAL_SAMPLERS = {"random": random.random, "numpy": np.random.rand, "torch": lambda: torch.rand(()).item()}


class GuessEnv(gym.Env):
    """The reward is highest when the action matches the observation, which `sample` draws."""

    def __init__(self, sample=None, scale=1, uses_action=True, action_bounds=(-1, 1)):
        self.observation_space, self.action_space = (
            spaces.Box(0, scale, (1,)),
            spaces.Box(*action_bounds, (1,)),
        )
        self.sample, self.scale, self.uses_action = sample, scale, uses_action

    def draw_observation(self):
        self.target = (self.sample or self.np_random.random)()
        return np.float32([self.scale * self.target])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.draw_observation(), {}

    def step(self, action):
        self.step_count += 1
        reward = np.cos(self.target - self.uses_action * float(action[0]))
        return self.draw_observation(), reward, False, self.step_count == 10, {}


@pytest.fixture(autouse=True)
def limit_rollout_length(monkeypatch):
    monkeypatch.setattr(random_rollout, "MAX_STEPS", 600)


@pytest.mark.parametrize("library_name", GLOBAL_SAMPLERS)
def test_global_generator_is_named_and_other_checks_still_run(library_name):
    diagnosis = diagnose_env(GuessEnv(GLOBAL_SAMPLERS[library_name], uses_action=False), seconds=60)
    assert [finding.kind for finding in diagnosis] == ["action ignored", "seed ignored"]
    assert "unless the global generators" in diagnosis[1].evidence
    assert "cannot be repeated" not in str(diagnosis) and "Not judged" not in str(diagnosis)


def test_unseeded_private_generator_is_not_blamed_on_the_global_ones():
    (finding,) = diagnose_env(GuessEnv(np.random.default_rng(0).random), seconds=60)
    assert finding.kind == "seed ignored" and "although the global generators" in finding.evidence


@pytest.mark.parametrize("library_name", GLOBAL_SAMPLERS)
def test_check_repeats_from_its_seed_and_restores_the_global_generators(library_name):
    sample = GLOBAL_SAMPLERS[library_name]

    def seed_libraries(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)

    scores = set()
    for caller_seed in (5, 6):
        seed_libraries(caller_seed)
        expected = sample()
        seed_libraries(caller_seed)
        scores.add(diagnose_env(GuessEnv(sample), seconds=60).random_return)
        assert sample() == expected
    assert len(scores) == 1


def test_findings_that_normalize_handles_share_one_conclusion():
    diagnosis = diagnose_env(GuessEnv(scale=1000, action_bounds=(100, 200)), seconds=60)
    assert [finding.kind for finding in diagnosis] == ["action bounds", "observation scale"]
    assert all("normalize=True" in finding.advice for finding in diagnosis)
    assert "The checks found" not in str(diagnosis)
    text = diagnosis.format_text(normalize=True)
    assert text.count("normalising takes care of") == 2 and "normalize=True" not in text
    assert "found no other problem" in text and "found nothing" not in text


def test_train_command_prints_one_conclusion(monkeypatch, capsys):
    spec = gym.envs.registration.EnvSpec("Guess-v0", GuessEnv, kwargs={"scale": 1000})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert main(["train", "a2c", spec.id, "--steps", "5", "--set", "route=torch"]) == 0
    output = capsys.readouterr().out
    assert "Observations are far from 1" in output and "found nothing" not in output


def test_infinite_action_bounds_remain_a_finding_with_normalize():
    diagnosis = diagnose_env(GuessEnv(scale=1000, action_bounds=(0, np.inf)), seconds=60)
    text = diagnosis.format_text(normalize=True)
    assert "(action bounds)" in text and "(observation scale)" not in text and "The checks found" not in text
