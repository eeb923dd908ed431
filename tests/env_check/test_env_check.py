"""`diagnose_env`. benchmarks/reliability/env_check.py covers every injected bug and the public envs."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from probes import CounterEnv, EndlessEnv, run_python
from raw_envs import BUGS, ENVS, ModifyStepResult, make_bug_free_env, report_truncation_as_termination
from rl_plugins import diagnose_env
from rl_plugins.cli.main import main
from rl_plugins.env_check import random_rollout

pytestmark = pytest.mark.filterwarnings("ignore:.*(precision lowered|low and high values)")


@pytest.fixture(autouse=True)
def limit_rollout_length(monkeypatch):
    monkeypatch.setattr(random_rollout, "MAX_STEPS", 1800)


def get_finding_kinds(env):
    return [finding.kind for finding in diagnose_env(env, seconds=60)]


@pytest.mark.parametrize("bug", BUGS)
def test_injected_bug_is_the_only_finding(bug):
    kind, inject_bug, envs = BUGS[bug]
    name = [*envs][len(bug) % len(envs)] if bug != "one action" else "Loading"
    assert get_finding_kinds(inject_bug(make_bug_free_env(name))) == [kind]


@pytest.mark.parametrize("env", [*ENVS, "CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_bug_free_env_has_no_finding(env):
    assert get_finding_kinds(make_bug_free_env(env) if env in ENVS else env) == []


def test_blackjack_needs_only_its_tuple_flattened():
    assert get_finding_kinds("Blackjack-v1") == ["observation space"]
    assert get_finding_kinds(gym.wrappers.FlattenObservation(gym.make("Blackjack-v1"))) == []


def test_evidence_names_the_entry_its_range_and_the_step():
    def inject_nan(result, step):
        result[0][2] = np.nan if step == 31 else result[0][2]

    nan_finding, scale_finding, *_ = diagnosis = diagnose_env(
        lambda: ModifyStepResult(gym.make("Inventory-v0"), inject_nan)
    )
    assert nan_finding.evidence == "obs[2] was nan at step 30." and scale_finding.evidence.startswith(
        "obs[5] ran from -"
    )
    assert diagnosis.random_return == pytest.approx(-75_000, rel=0.3) and diagnosis.episodes == 30


def test_observable_time_limit_and_goal_termination_are_not_reported():
    time_aware_env = gym.wrappers.TimeAwareObservation(gym.make("Pendulum-v1", max_episode_steps=20))
    assert get_finding_kinds(ModifyStepResult(time_aware_env, report_truncation_as_termination)) == []
    assert get_finding_kinds("TravelTD-v0") == ["reward scale"]


def test_slow_env_stops_at_the_time_limit_and_undecided_checks_are_noted(monkeypatch):
    """On the fake clock, each step of the env takes one second."""
    env = ModifyStepResult(EndlessEnv(), lambda *_: None)
    monkeypatch.setattr(random_rollout, "time", SimpleNamespace(perf_counter=lambda: env.step_count))
    diagnosis = diagnose_env(env, seconds=16)
    # The rollout gets 9.6 seconds, of which Gymnasium's check takes one. Each of two replays gets 1.92.
    assert (diagnosis.steps, env.step_count) == (9, 1 + 9 + 2 + 2)
    assert not diagnosis and np.isnan(diagnosis.random_return)
    for kind in ("no reward", "quitting pays", "action ignored", "observation scale", "No episode ended"):
        assert kind in str(diagnosis)


def test_vector_env_and_old_step_api_are_refused():
    with pytest.raises(ValueError, match="one Gymnasium env"):
        diagnose_env(gym.make_vec("CartPole-v1", 2))
    with pytest.raises(ValueError, match=r"interface.*old step API"):
        diagnose_env(ModifyStepResult(CounterEnv(), lambda result, _: result.pop(3)))


def test_check_command_imports_a_local_module_without_loading_torch(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium as gym\ngym.register('Mine-v0', lambda: gym.make('TravelTD-v0'))"
    )
    code = (
        "import sys, rl_plugins.cli.main as c; sys.path.remove(''); c.main(['check', 'mine:Mine-v0', "
        "'--seconds', '.2'])"
    )
    output = run_python(f"{code}; print('torch' in sys.modules)")
    assert "(reward scale)" in output and output.endswith("False\n")
    assert main(["check", "CartPole-v1"]) == 0
