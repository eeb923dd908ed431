"""`diagnose_env` compiles a compiled env, and compares it with its Python form."""

import inspect

import gymnasium as gym
import numpy as np
import pytest

from rl_plugins import CompiledEnv, Dynamics, diagnose_env
from rl_plugins.cli.main import main
from rl_plugins.env_check import random_rollout
from rl_plugins_envs.numba_internals import JIT_ENABLED

pytestmark = pytest.mark.skipif(not JIT_ENABLED, reason="numba is disabled")


def reset(state, params, rng):
    state[0] = rng.random()


def step_correctly(state, action, params, rng):
    state[0] = min(max(state[0] + 0.1 * (action - 1), 0.0), 1.0)
    return state[0], False


def step_with_scalar_clip(state, action, params, rng):
    state[0] = np.clip(state[0] + 0.1 * (action - 1), 0.0, 1.0)
    return state[0], False


def step_with_integer_overflow(state, action, params, rng):
    return (action + 2) ** 70 / 4.0**70, False


def step_with_unknown_parameter(state, action, params, rng):
    return params.price, False


def make_env(step):
    dynamics = Dynamics(reset, step, gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(3))
    return gym.wrappers.TimeLimit(CompiledEnv(dynamics), 20)


@pytest.fixture(autouse=True)
def limit_rollout_length(monkeypatch):
    monkeypatch.setattr(random_rollout, "MAX_STEPS", 600)


def test_correct_compiled_env_has_no_finding():
    assert diagnose_env(make_env(step_correctly), seconds=60) == []


def test_check_command_reports_the_line_that_does_not_compile(monkeypatch, capsys):
    spec = gym.envs.registration.EnvSpec("Clip-v0", lambda: make_env(step_with_scalar_clip))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert main(["check", spec.id]) == 1
    output, line_number = capsys.readouterr().out, inspect.getsourcelines(step_with_scalar_clip)[1] + 1
    assert "(compiled env)" in output and f"line {line_number} of {__file__}" in output
    assert "A random policy scores" in output


def test_difference_from_python_is_the_first_finding():
    finding = diagnose_env(make_env(step_with_integer_overflow), seconds=60)[0]
    assert finding.kind == "compiled env" and "differs from its Python form" in finding.evidence


def test_compile_finding_survives_an_exception_in_the_python_form():
    diagnosis = diagnose_env(make_env(step_with_unknown_parameter), seconds=60)
    assert [finding.kind for finding in diagnosis] == ["compiled env"]
    assert "the env raised AttributeError" in diagnosis.notes[0]
