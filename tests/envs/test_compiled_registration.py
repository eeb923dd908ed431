"""A registered compiled env takes `render_mode` and has a spec, as any Gymnasium env does."""

import copy
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.env_util import make_vec_env

from probes import run_python
from rl_plugins import CompiledEnv, Dynamics, register_compiled
from rl_plugins_envs.classic import cart_pole

ENV_ID = "rl_plugins/CartPole-v1"


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
def test_compiled_env_accepts_only_render_mode_none(make):
    env = make(ENV_ID, render_mode=None)
    assert env.render_mode is None and env.reset(seed=0)[0].shape == env.observation_space.shape
    with pytest.raises(TypeError, match=r"render_mode='rgb_array'; expected one of \[None\]"):
        make(ENV_ID, render_mode="rgb_array")


def test_sb3_make_vec_env_falls_back_to_no_rendering():
    assert make_vec_env(ENV_ID).render_mode is None


def test_subclass_accepts_its_declared_render_modes():
    class TextEnv(CompiledEnv):
        metadata = {"render_modes": ["ansi"]}  # noqa: RUF012

    assert TextEnv(cart_pole.DYNAMICS, render_mode="ansi").render_mode == "ansi"


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
def test_spec_round_trips_through_json(make):
    env = make(ENV_ID, force=3.0)
    restored = make(EnvSpec.from_json(env.spec.to_json()))
    assert type(restored.unwrapped) is type(env.unwrapped) and restored.unwrapped.params.force == 3
    np.testing.assert_array_equal(restored.reset(seed=0)[0], env.reset(seed=0)[0])


def test_another_process_makes_an_env_from_a_json_or_pickled_spec(tmp_path, monkeypatch):
    Path("my_envs.py").write_text("""
from rl_plugins_envs import register_compiled
from rl_plugins_envs.classic import pendulum
register_compiled("Imported-v0", pendulum.DYNAMICS, 9)
""")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(gym.envs.registration, "registry", gym.registry.copy())
    __import__("my_envs")
    space = gym.spaces.Discrete(7)
    register_compiled(
        "Local-v0", Dynamics(lambda state, *_: state.fill(5), lambda *_: (0.0, False), space, space)
    )
    Path("spec.json").write_text(gym.make("Imported-v0").spec.to_json())
    Path("spec.pickle").write_bytes(cloudpickle.dumps(gym.make("Local-v0").spec))
    code = """
import pickle, pathlib, gymnasium as gym
print(gym.make(gym.envs.registration.EnvSpec.from_json(pathlib.Path("spec.json").read_text())).unwrapped.params.g)
print(gym.make(pickle.loads(pathlib.Path("spec.pickle").read_bytes())).reset()[0])
"""
    assert run_python(code).split() == ["10.0", "5"]


def test_minari_stores_the_spec_of_a_compiled_env(tmp_path, monkeypatch, recwarn):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    minari.DataCollector(gym.make(ENV_ID)).close()
    assert not [each for each in recwarn if "not serializable" in str(each.message)]


def test_arrays_of_copied_params_stay_read_only():
    params = copy.deepcopy(gym.make("TravelTD-v0").unwrapped.params)
    with pytest.raises(ValueError, match="read-only"):
        params.minutes[0, 0] = 1
