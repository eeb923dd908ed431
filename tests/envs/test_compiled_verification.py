"""The comparison of a compiled env with its Python form."""

import copy
import importlib
import pickle
import random
import sys

import gymnasium as gym
import numpy as np
import pytest

from rl_plugins import PPO, CompiledEnv, CompiledVectorEnv, Dynamics
from rl_plugins_envs.compiled.env_verification import verify_compiled_env
from rl_plugins_envs.numba_internals import JIT_ENABLED
from small_models import make_small_model

pytestmark = pytest.mark.skipif(not JIT_ENABLED, reason="numba is disabled")

SPACES = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)
ENV_IDS = [
    "TravelTD-v0",
    *(f"rl_plugins/{name}" for name in ("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0")),
]
FLAGS = (np.True_, np.True_)  # Their sum is True in Python, and 2 in numba.


def reset(state, params, rng):
    pass


def step_differing_at_limit(state, action, params, rng):
    state[0] += 1
    return (FLAGS[0] + FLAGS[1] if state[0] > params.limit else 0), False


def make_differing_dynamics(limit):
    return Dynamics(reset, step_differing_at_limit, *SPACES, params={"limit": limit})


@pytest.mark.parametrize("env_id", ENV_IDS)
@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
def test_verification_changes_no_state_and_no_generator(env_id, make):
    def serialize_state():
        states = env.unwrapped.state if make is gym.make else env.unwrapped.states
        return pickle.dumps(
            (states, env.np_random, env.action_space, np.random.get_state(), random.getstate())
        )

    (env := make(env_id)).reset(seed=0)
    env.step(env.action_space.sample())
    before, space_before = serialize_state(), pickle.dumps(env.unwrapped.dynamics.action_space)
    verify_compiled_env(env, seed=3)
    assert serialize_state() == before and pickle.dumps(env.unwrapped.dynamics.action_space) == space_before


def test_a_difference_is_reported_with_its_step_and_values():
    line = step_differing_at_limit.__code__.co_firstlineno
    message = rf"line {line} of .* at step 500 of seed 7, with state=\[500.\].*reward is 2.0 .*; expected 1.0"
    with pytest.raises(ValueError, match=message):
        verify_compiled_env(CompiledEnv(make_differing_dynamics(500)), seed=7)


def test_verification_rollout_respects_time_limit():
    verify_compiled_env(CompiledVectorEnv(make_differing_dynamics(500), max_episode_steps=500))
    with pytest.raises(ValueError, match="at step 500"):
        verify_compiled_env(CompiledVectorEnv(make_differing_dynamics(500), max_episode_steps=501))


def observe_differing(state, params, obs):
    obs[0] = FLAGS[0] + FLAGS[1]


def mask_differing(state, params, masks):
    masks[1] = FLAGS[0] + FLAGS[1] == 2


def step_constant(state, action, params, rng):
    return 0.0, False


def step_negative_power(state, action, params, rng):
    return 2**-action, False


def step_raising_in_python(state, action, params, rng):
    return FLAGS[0] - FLAGS[1], False


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (step_constant, {"observe": observe_differing}, r"obs is \[2.\] when compiled; expected \[1.\]"),
        (step_constant, {"action_masks": mask_differing}, r"masks is \[ True  True\]"),
        (step_negative_power, {}, "action=1: only the compiled form raises ValueError: .* at line"),
        (step_raising_in_python, {}, "only the Python form raises TypeError: .* at line"),
    ],
)
def test_difference_raises_before_training_and_vector_steps(step, options, message):
    dynamics = Dynamics(reset, step, *SPACES, **options)
    model = make_small_model(PPO, CompiledEnv(dynamics))
    for start in (lambda: model.learn(64), CompiledVectorEnv(dynamics).reset):
        with pytest.raises(ValueError, match=message):
            start()
    assert model.num_timesteps == 0


def test_print_compiles_after_a_library_has_replaced_it(monkeypatch, capsys):
    def step(state, action, params, rng):
        print("replaced")
        return 1.0, False

    original_print = print
    importlib.import_module("rl_plugins_envs.numba_internals")
    monkeypatch.setattr("builtins.print", lambda *args, **kwargs: original_print(*args, **kwargs))
    (env := CompiledVectorEnv(Dynamics(reset, step, *SPACES))).reset()
    capsys.readouterr()
    assert env.step([0])[1] == 1
    assert capsys.readouterr().out == "replaced\n"


def test_each_variant_is_verified_once(capsys):
    def step(state, action, params, rng):
        print("step")
        return 0.0, False

    def count_python_calls():
        calls = []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        try:
            CompiledVectorEnv(copy.copy(dynamics)).reset()
        finally:
            sys.setprofile(None)
        return calls.count(step.__code__)

    dynamics = Dynamics(reset, step, *SPACES)
    assert (count_python_calls(), count_python_calls()) == (32, 0)
    assert not capsys.readouterr().out


def test_verification_rejects_env_that_is_not_compiled():
    with pytest.raises(ValueError, match="env is a CartPoleEnv; expected a CompiledEnv"):
        verify_compiled_env(gym.make("CartPole-v1"))
