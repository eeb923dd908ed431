"""Compiled envs, compared with Gymnasium's envs and with their own functions in Python."""

import copy
import importlib
import pickle
import sys

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from stable_baselines3.common import env_checker
from stable_baselines3.common.evaluation import evaluate_policy

from rl_plugins import A2C, PPO, CompiledEnv, CompiledVectorEnv, Dynamics
from rl_plugins_envs.numba_internals import JIT_ENABLED

CLASSIC_ENV_IDS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"]
SPACES = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)
requires_numba = pytest.mark.skipif(not JIT_ENABLED, reason="numba is disabled")


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSIC_ENV_IDS)
def test_classic_env_matches_gymnasium_at_each_step(name):
    reference, env, vector_env = (
        gym.make(name),
        gym.make(f"rl_plugins/{name}"),
        gym.make_vec(f"rl_plugins/{name}"),
    )
    assert (env.observation_space, env.action_space) == (reference.observation_space, reference.action_space)
    assert env.spec.max_episode_steps == reference.spec.max_episode_steps
    assert env.spec.reward_threshold == reference.spec.reward_threshold
    initial_obs, rng, seen_end_flags = reference.reset(seed=0)[0], np.random.default_rng(0), set()
    np.testing.assert_allclose(
        [env.reset(seed=0)[0], vector_env.reset(seed=0)[0][0]], [initial_obs, initial_obs], atol=1e-6
    )
    reference.action_space.seed(0)
    for t in range(3000):
        if t % 7 == 0 and name != "CartPole-v1":  # Random actions would not reach the goal, or the walls.
            low, high = {"MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07])}.get(name, (-3, 3))
            reference.unwrapped.state = rng.uniform(low, high, len(env.unwrapped.state))
        env.unwrapped.state[:] = vector_env.states[0] = reference.unwrapped.state
        obs, reward, *end_flags, _ = reference.step(action := reference.action_space.sample())
        for actual in (env.step(action)[:4], [each[0] for each in vector_env.step(np.array([action]))[:4]]):
            np.testing.assert_allclose([*actual[0], actual[1]], [*obs, reward], atol=1e-6, rtol=0)
            assert [*actual[2:]] == end_flags
        if any(end_flags):
            seen_end_flags.add(tuple(end_flags))
            reference.reset(), env.reset(), vector_env.reset()
    assert ((False, True) if name == "Pendulum-v1" else (True, False)) in seen_end_flags


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.parametrize("name", CLASSIC_ENV_IDS)
def test_classic_env_passes_gymnasium_and_sb3_checkers(name):
    check_env(gym.make(f"rl_plugins/{name}").unwrapped)
    env_checker.check_env(gym.make(f"rl_plugins/{name}"))


def test_policy_has_same_return_on_compiled_and_gymnasium_cartpole():
    model = PPO("MlpPolicy", "rl_plugins/CartPole-v1", seed=0).learn(6000)
    scores = []
    for name in ("CartPole-v1", "rl_plugins/CartPole-v1"):
        env = stable_baselines3.common.env_util.make_vec_env(name, seed=5)
        scores.append(evaluate_policy(model, env, 4, return_episode_rewards=True)[0])
    # Rounding differs in the last bit, and the unstable dynamics amplify that.
    assert scores[0] == pytest.approx(scores[1], rel=0.05) and np.mean(scores[0]) > 60


def test_sb3_a2c_trains_on_compiled_env():
    assert (
        stable_baselines3.A2C("MlpPolicy", "rl_plugins/Pendulum-v1").learn(205).ep_info_buffer[0]["l"] == 200
    )


def reset_counter(state, params, rng):
    state[1] = rng.random()


def step_counter(state, action, params, rng):
    state[0] += params.stride
    return params.rewards[action], action == 1


def mask_action_1_at_reset(state, params, masks):
    masks[1] = state[0] > 0


COUNTER_DYNAMICS = Dynamics(
    reset_counter,
    step_counter,
    *SPACES,
    action_masks=mask_action_1_at_reset,
    params={"stride": 1.0, "rewards": [3, 5]},
)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_reports_episode_end_and_resets_in_each_autoreset_mode(mode):
    envs = CompiledVectorEnv(COUNTER_DYNAMICS, 2, max_episode_steps=2, autoreset_mode=mode, stride=2)
    initial_obs = envs.reset(seed=0)[0]
    assert envs.action_masks().tolist() == [[True, False]] * 2
    envs.step([0, 0])
    assert envs.action_masks().all()
    obs, rewards, terminated, truncated, info = envs.step([0, 1])
    assert (rewards.tolist(), terminated.tolist(), truncated.all()) == ([3, 5], [False, True], True)
    final_obs = np.stack(info["final_obs"]) if mode is AutoresetMode.SAME_STEP else obs
    np.testing.assert_array_equal(final_obs, initial_obs + [4, 0])  # noqa: RUF005
    if mode is AutoresetMode.DISABLED:
        with pytest.raises(gym.error.ResetNeeded, match=r"envs \[0, 1\] have ended"):
            envs.step([0, 0])
        obs = envs.reset(options={"reset_mask": terminated | truncated})[0]
    elif mode is AutoresetMode.NEXT_STEP:
        obs, rewards, terminated, truncated, _ = envs.step([1, 1])
        assert not (rewards.any() or terminated.any() or truncated.any())
    assert (obs[:, 0] == 0).all() and (obs[:, 1] != initial_obs[:, 1]).all()


def test_record_episode_statistics_counts_vector_env_episodes():
    envs = gym.wrappers.vector.RecordEpisodeStatistics(CompiledVectorEnv(COUNTER_DYNAMICS, 2))
    envs.reset(), envs.step([0, 0])
    assert envs.step([1, 0])[4]["episode"]["r"].tolist() == [8, 0]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
def test_copied_env_continues_identically_and_independently(make, clone):
    env = make("rl_plugins/CartPole-v1")
    env.reset(seed=0)
    env_copy, action = clone(env), env.action_space.sample()

    def step_and_reset(each):
        return [each.step(action)[0], each.reset()[0]]

    np.testing.assert_array_equal(step_and_reset(env), step_and_reset(env_copy))


def test_params_are_immutable_and_replaceable():
    envs = CompiledVectorEnv(COUNTER_DYNAMICS)
    envs.reset()
    envs.params = envs.params.replace(rewards=[7, 0])
    assert envs.step([0])[1] == 7
    with pytest.raises(AttributeError, match="replace"):
        envs.params.stride = 2
    with pytest.raises(TypeError, match="no parameter strides"):
        CompiledEnv(COUNTER_DYNAMICS, strides=2)


@pytest.mark.parametrize("action", [2, -1, 0.5])
def test_step_rejects_action_outside_space(action):
    for env, env_action in (
        (CompiledEnv(COUNTER_DYNAMICS), action),
        (CompiledVectorEnv(COUNTER_DYNAMICS), [action]),
    ):
        env.reset()
        with pytest.raises(ValueError, match="from 0 to 1"):
            env.step(env_action)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low": 0}, r"options has the keys \['low'\]"),
        ({"reset_mask": [1, 0]}, r"reset_mask must be an array of 2 booleans, not array\(\[1, 0\]\)"),
    ],
)
def test_vector_env_reset_names_invalid_option(options, message):
    with pytest.raises(ValueError, match=message):
        CompiledVectorEnv(COUNTER_DYNAMICS, 2).reset(options=options)


def step_out_of_bounds(state, action, params, rng):
    state[0] += 0.01
    state[int(state[0]) + 1] = 1
    return 0.0, False


def test_out_of_bounds_index_raises_in_compiled_loop():
    model = A2C("MlpPolicy", CompiledEnv(Dynamics(reset_counter, step_out_of_bounds, *SPACES)), seed=0)
    with pytest.raises(IndexError):
        model.learn(1000)
    assert model.num_timesteps == 99


def step_with_file(state, action, params, rng):
    state[0] += 1
    return float(open("rewards").read()), False  # noqa: PTH123


@requires_numba
def test_compile_error_names_function_and_line():
    line = step_with_file.__code__.co_firstlineno + 2
    with pytest.raises(
        ValueError, match=f"step_with_file does not compile, at line {line} of .*test_compiled_envs"
    ):
        CompiledVectorEnv(Dynamics(reset_counter, step_with_file, *SPACES)).reset()


def test_env_recompiles_after_edit_of_helper_or_global(tmp_path, monkeypatch):
    """Only the helper's file changes, which numba's own cache would miss."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = (
        "from edited_reward import read\ndef step(state, action, params, rng):\n    return read(), False\n"
    )
    (tmp_path / "edited_env.py").write_text(source)
    for value, formula, expected in ((2.0, "REWARD", 2), (3.0, "REWARD", 3), (3.0, "-REWARD", -3)):
        (tmp_path / "edited_reward.py").write_text(f"REWARD = {value}\ndef read():\n    return {formula}\n")
        envs = CompiledVectorEnv(Dynamics(reset_counter, importlib.import_module("edited_env").step, *SPACES))
        envs.reset()
        assert envs.step([0])[1] == expected
        del sys.modules["edited_env"], sys.modules["edited_reward"]
