"""The commands never drop an env's wrappers, arguments or action masks silently."""

import random
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from stable_baselines3.common.monitor import Monitor

from commands import parse_returns, run_command
from probes import ACTIONS, ROOT, SPACES, MaskedRandomEnv, get_cartpole_expert_action
from rl_plugins import A2C, Demonstrations, export_onnx
from rl_plugins.cli.wrapper_probe import probe_wrappers


class RunningMaximum(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        maximum = np.full(4, 1e-3, np.float32)  # The state is in a closure, not in an attribute.
        self.observation = lambda obs: obs / np.maximum(maximum, abs(obs), out=maximum)


class VisitBonus(gym.RewardWrapper):
    visit_count = 0

    def reward(self, reward):
        self.visit_count += 1
        return reward + self.visit_count**-0.5


class AlternatingActions(gym.Wrapper):
    episode_count = 0

    def reset(self, **arguments):
        self.episode_count += 1
        return self.env.reset(**arguments)

    def step(self, action):
        return self.env.step(action if self.episode_count < 30 else 1 - action)


class SensorNoise(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.generator = np.random.default_rng()

    def observation(self, obs):
        return obs + self.generator.random() + self.np_random.random() + random.random() + np.random.rand()


class InPlaceScale(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        result[0][0] *= 2
        return result


class PositionPenalty(gym.Wrapper):
    """A reward wrapper that counts its steps, and reads the env's own state."""

    step_count = 0

    def step(self, action):
        obs, reward, *flags, info = self.env.step(action)
        self.step_count += 1
        return obs, reward - abs(self.unwrapped.state[0]), *flags, info | {"step_count": self.step_count}


def make_unseeded_env():
    env = gym.make("CartPole-v1")
    reset = env.unwrapped.reset
    env.unwrapped.reset = lambda **_: reset(seed=random.SystemRandom().getrandbits(31))
    return env


@pytest.mark.slow
@pytest.mark.parametrize("make_env", [lambda: gym.make("CartPole-v1"), make_unseeded_env])
@pytest.mark.parametrize(
    ("wrapper", "arguments", "is_transforming", "is_stateful"),
    [
        (wrappers.NormalizeObservation, (), True, True),
        (wrappers.NormalizeReward, (), False, True),
        (RunningMaximum, (), True, True),
        (VisitBonus, (), False, True),
        (AlternatingActions, (), None, True),
        (wrappers.FrameStackObservation, (4,), True, False),
        (wrappers.DelayObservation, (2,), True, False),
        (wrappers.TimeAwareObservation, (), True, False),
        (wrappers.StickyAction, (0.25,), True, False),
        (wrappers.MaxAndSkipObservation, (2,), True, False),
        (wrappers.RepeatAction, (2,), True, False),
        (SensorNoise, (), True, False),
        (InPlaceScale, (), True, False),
        (PositionPenalty, (), False, False),
        (wrappers.ClipReward, (0, 0.5), False, False),
        (wrappers.TimeLimit, (7,), False, False),
        (wrappers.RecordEpisodeStatistics, (), False, False),
        (Monitor, (), False, False),
    ],
)
def test_probe_classifies_each_wrapper(make_env, wrapper, arguments, is_transforming, is_stateful):
    effects = probe_wrappers(make_env, lambda env: wrappers.ClipReward(wrapper(env, *arguments), -9, 9))
    assert effects.stateful == [wrapper.__name__] * is_stateful
    if is_transforming is not None:
        assert effects.transforming == [wrapper.__name__] * is_transforming


@pytest.mark.parametrize("actions", ["discrete", "multi-discrete", "multi-binary"])
def test_probe_takes_only_legal_actions(actions):
    envs = []

    def make_env():
        envs.append(MaskedRandomEnv(SPACES["box"], ACTIONS[actions]))
        return envs[-1]

    assert probe_wrappers(make_env, wrappers.NormalizeReward).stateful == ["NormalizeReward"]
    assert (envs[0].n_steps, envs[0].n_illegal) == (500, 0)


def register_env(monkeypatch, env_id, make_env):
    monkeypatch.setitem(gym.registry, env_id, gym.envs.registration.EnvSpec(env_id, make_env))


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1 --wrapper NormalizeObservation",
        f"CartPole-v1 --wrapper {__name__}:VisitBonus",
        "Inner-v0",
    ],
)
def test_train_refuses_a_stateful_wrapper_unless_it_is_allowed(env, monkeypatch):
    register_env(monkeypatch, "Inner-v0", lambda: RunningMaximum(gym.make("CartPole-v1")))
    line = f"train a2c {env} --steps 40 --no-check --out run"
    assert "keeps state across episodes" in run_command(line, expected_status=1)
    assert not Path("run").exists()
    run_command(f"{line} --allow-stateful-wrappers")
    run_command(f"train --resume run --steps 80 --import {__name__}")
    run_command(f"eval {shutil.copy('run/model.zip', 'copy.zip')} --episodes 1 --import {__name__}")


@pytest.mark.parametrize("line", ["eval run", "record run", "train --resume run --steps 64"])
def test_version_2_run_with_a_stateful_wrapper_needs_the_option(line):
    spec_path = Path(shutil.copytree(ROOT / "tests/fixtures/run-v2", "run"), "run.json")
    spec_path.write_text(spec_path.read_text().replace('"TimeLimit', '"NormalizeReward", "TimeLimit'))
    assert "NormalizeReward keeps state" in run_command(line, expected_status=1)
    run_command(f"{line} --allow-stateful-wrappers")


def test_export_refuses_a_transforming_wrapper_unless_the_option_omits_it():
    onnxruntime = pytest.importorskip("onnxruntime")
    run_command("train a2c CartPole-v1 --steps 40 --out run --wrapper FrameStackObservation(4) TimeLimit(9)")
    shutil.copy("run/model.zip", "copy.zip")
    shutil.copytree(ROOT / "tests/fixtures/run-v2", "old")
    for source, name in (("run", "FrameStack"), ("copy.zip", "FrameStack"), ("old", "RescaleAction")):
        message = run_command(f"export {source}", expected_status=1)
        assert name in message and "TimeLimit" not in message and "--without-wrappers" in message
    with pytest.raises(ValueError, match="FrameStackObservation"):
        export_onnx(A2C.load("copy.zip"), "python.onnx")
    assert not list(Path().rglob("*.onnx"))
    run_command("export copy.zip --without-wrappers")
    assert onnxruntime.InferenceSession("copy.onnx").get_inputs()[0].shape[1:] == [4, 4]


@pytest.mark.parametrize(
    "line", ["train a2c CartPole-v1 --steps 40 --seeds 1", "imitate bc demos.zip CartPole-v1 --steps 5"]
)
def test_copied_model_plays_in_its_env_with_its_arguments_and_wrappers(line):
    Demonstrations.record(get_cartpole_expert_action, "CartPole-v1", 2, seed=0).save("demos")
    run_command(f"{line} --out run --env-arg max_episode_steps=6 --wrapper ClipReward(0,0.5)")
    shutil.copy(next(Path("run").rglob("model.zip")), "copy.zip")
    assert parse_returns(run_command("eval copy.zip")) == [6 * 0.5]
    assert parse_returns(run_command("eval copy.zip --env-arg max_episode_steps=4")) == [4 * 0.5]
    assert parse_returns(run_command("eval copy.zip --env gymnasium:CartPole-v1")) == [6 * 0.5]
    run_command("record copy.zip --episodes 1 --out recorded.zip")
    assert Demonstrations.load("recorded.zip").rewards.tolist() == [0.5] * 6


@pytest.mark.parametrize("config", [{"env": "marking:CartPole-v1"}, {"wrappers": ["marking:Wrapper"]}])
def test_model_file_cannot_import_a_module(config, monkeypatch):
    Path("marking.py").write_text("open('marker', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    run_command("train a2c CartPole-v1 --steps 40 --out run")
    model = A2C.load("run/model")
    model.env_config |= config
    model.save("copy")
    for command in ("eval", "record"):
        assert "--import marking" in run_command(f"{command} copy.zip", expected_status=1)
    assert not Path("marker").exists()


def test_model_that_python_gave_another_env_id_plays_in_that_env():
    run_command("train a2c CartPole-v1 --steps 40 --out run --wrapper ClipReward(0,0)")
    A2C.load("run/model", "rl_plugins/CartPole-v1").save("copy")
    output = run_command("eval copy.zip")
    assert output.startswith("rl_plugins/CartPole-v1") and parse_returns(output)[0] > 0


class OnlyLeft(gym.Wrapper):
    illegal_count = 0

    def action_masks(self):
        return np.array([True, False])

    def step(self, action):
        OnlyLeft.illegal_count += int(action)
        return self.env.step(action)


@pytest.fixture
def masked_env(monkeypatch):
    """Return the arguments for an env that has a preset, and masks."""
    monkeypatch.setattr(OnlyLeft, "illegal_count", 0)
    return f"CartPole-v1 --wrapper {__name__}:OnlyLeft --steps 64 --out run"


@pytest.mark.parametrize("command", ["train a2c", "train reinforce", "train a3c", "imitate gail demos.zip"])
def test_algorithm_without_masks_is_refused_on_an_env_with_masks(command, masked_env):
    Demonstrations.record(get_cartpole_expert_action, "CartPole-v1", 2, seed=0).save("demos")
    assert "--ignore-masks" in run_command(f"{command} {masked_env}", expected_status=1)
    assert not Path("run").exists() and OnlyLeft.illegal_count == 0


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_masks_apply_on_an_env_with_a_preset(algorithm, masked_env):
    run_command(f"train {algorithm} {masked_env}")
    assert OnlyLeft.illegal_count == 0


@pytest.mark.parametrize("algorithm", ["a2c", "ppo", "dqn"])
def test_ignore_masks_trains_with_illegal_actions(algorithm, masked_env):
    run_command(f"train {algorithm} {masked_env} --ignore-masks")
    assert OnlyLeft.illegal_count > 0
    run_command(f"train --config run/run.json --import {__name__} --out repeated")


def test_ignore_masks_is_refused_for_a_model_that_applies_masks(masked_env):
    assert "contradicts" in run_command(f"train maskableppo {masked_env} --ignore-masks", expected_status=1)


def test_clone_is_not_fine_tuned_without_its_masks(masked_env):
    Demonstrations.record(get_cartpole_expert_action, "CartPole-v1", 2, seed=0).save("demos")
    run_command(f"imitate bc demos.zip {masked_env}")
    message = run_command(f"train a2c --resume run --import {__name__}", expected_status=1)
    assert "--ignore-masks" in message and OnlyLeft.illegal_count == 0
