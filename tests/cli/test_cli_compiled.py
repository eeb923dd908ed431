"""`train` on a compiled env: the compiled loop runs under diagnostics and evaluation, and says so."""

import sys

import pytest

from commands import run_command
from loop_comparison import ENV_FACTORIES, assert_compiled_loop_matches_python_loop
from rl_plugins import DQN, CompiledEnv
from rl_plugins.cli.main import main
from rl_plugins.diagnostics.callbacks import DIAGNOSTICS
from rl_plugins_envs.numba_internals import JIT_ENABLED

pytestmark = pytest.mark.skipif(not JIT_ENABLED, reason="numba is switched off")


@pytest.mark.parametrize(
    ("env", "settings"),
    [("id", {"normalize": True}), ("next step", {}), ("monitored", {}), ("travel", {"masked": True})],
)
def test_dqn_logs_the_same_diagnostics_from_the_compiled_loop(env, settings, tmp_path):
    def make_arguments():
        return {"callback": [callback_class(250) for callback_class in DIAGNOSTICS]}

    assert_compiled_loop_matches_python_loop(
        DQN, ENV_FACTORIES[env], tmp_path, learn=make_arguments, **settings
    )
    assert "calibration/bias" in (tmp_path / "compiled/progress.csv").read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        "ppo --set n_steps=256 n_epochs=1",
        "dqn --n-envs 4 --set learning_starts=100 train_freq=4 gradient_steps=1 target_update_interval=500",
        "a2c --n-envs 64",
    ],
)
def test_train_steps_a_compiled_env_in_the_compiled_loop(arguments, capsys):
    python_step_count, step = 0, CompiledEnv.step

    def count_step(frame, event, _):
        nonlocal python_step_count
        python_step_count += event == "call" and frame.f_code is step.__code__

    algorithm, *options = arguments.split()
    common = "--steps 8192 --normalize --eval-every 4096 --eval-episodes 1 --eval-env-arg max_episode_steps=5"
    sys.setprofile(count_step)
    try:
        assert main(["train", algorithm, "rl_plugins/CartPole-v1", *options, *common.split()]) == 0
    finally:
        sys.setprofile(None)
    assert "stepped by the compiled loop" in capsys.readouterr().out
    assert 0 < python_step_count < 8192 / 10


@pytest.mark.parametrize("option", ["--wrapper ClipReward(0,1)", "--set n_steps=2"])
def test_train_reports_that_a_compiled_env_was_stepped_from_python(option):
    assert "stepped from Python" in run_command(f"train a2c rl_plugins/CartPole-v1 --steps 80 {option}")
