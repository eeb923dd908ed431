"""Calls that work in SB3, and must have the same meaning here or raise an error that names the cause."""

import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import (
    CallbackList,
    EvalCallback,
    EveryNTimesteps,
    StopTrainingOnMaxEpisodes,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from probes import get_weights
from rl_plugins import A2C, DQN, PPO, Demonstrations, MaskablePPO, export_onnx
from small_models import (
    CARTPOLE,
    make_small_model,
    parametrize_all_agents,
    parametrize_single_process_agents,
    save_and_load,
    save_to_buffer,
)

COMPILED_CARTPOLE = "rl_plugins/CartPole-v1"
OBS = np.float32([[0.1, 2.0, 0.0, -3.0], [0.0, -0.5, 0.1, 0.4]])


def record_learning_rates(model, steps, **options):
    rates = []
    model.learn(
        steps, lambda *_: rates.append(model.policy.optimizer.param_groups[0]["lr"]) or True, **options
    )
    return rates


def make_scheduled_a2c(library):
    return library.A2C("MlpPolicy", CARTPOLE, LinearSchedule(1e-3, 0, 1), seed=0)


def test_fine_tuning_finished_run_uses_sb3_learning_rates(library):
    file = save_to_buffer(make_scheduled_a2c(library).learn(200))
    model = library.A2C.load(file, make_vec_env(CARTPOLE))
    assert record_learning_rates(model, 20)[5::5] == pytest.approx([7.5e-4, 5e-4, 2.5e-4])


def test_interrupted_fine_tuning_resumes_its_schedule():
    model = save_and_load(make_small_model(A2C, learning_rate=LinearSchedule(1e-3, 0, 1)).learn(200))
    model.learn(20, lambda *_: model.num_timesteps < 211)
    resumed = save_and_load(model)
    assert record_learning_rates(resumed, None)[5] == pytest.approx(1e-3 * (220 - 216) / 20)
    assert resumed.num_timesteps == 221


@pytest.mark.parametrize("agent", [DQN, A2C])
def test_fine_tuning_schedule_is_equal_in_compiled_loop(agent):
    model = make_small_model(agent, COMPILED_CARTPOLE, learning_rate=LinearSchedule(1e-3, 0, 1)).learn(200)
    compiled = save_and_load(model, COMPILED_CARTPOLE).learn(200)
    stepped = save_and_load(model, COMPILED_CARTPOLE).learn(200, lambda *_: True)
    np.testing.assert_array_equal(get_weights(compiled), get_weights(stepped))
    assert (compiled.num_timesteps, getattr(compiled, "exploration_rate", 0.05)) == (400, 0.05)


@parametrize_single_process_agents
@pytest.mark.parametrize("env", [CARTPOLE, COMPILED_CARTPOLE])
def test_learn_with_infinite_timesteps_runs_until_callback_stops(agent, env):
    model = make_small_model(agent, env).learn(math.inf, callback := StopTrainingOnMaxEpisodes(5))
    assert callback.n_episodes == 5
    assert save_and_load(model).num_timesteps == model.num_timesteps


def test_integers_0_and_1_count_as_booleans():
    assert make_small_model(PPO, normalize_advantage=1).normalize_advantage is True
    assert make_small_model(PPO, normalize_advantage=np.int64(0)).normalize_advantage is False
    with pytest.raises(ValueError, match="normalize_advantage must be True or False, not 2"):
        make_small_model(PPO, normalize_advantage=2)


@parametrize_all_agents
def test_excluded_setting_loads_as_default(agent):
    model = make_small_model(agent, verbose=1, gamma=0.5, tensorboard_log="logs", max_grad_norm=2)
    model.ep_info_buffer.append({"r": 1.0, "l": 1})
    names = ["verbose", "gamma", "tensorboard_log", "ep_info_buffer", "_last_obs"]
    loaded = agent.load(save_to_buffer(model, exclude=names, include=["max_grad_norm"]))
    assert (loaded.verbose, loaded.gamma, loaded.tensorboard_log, loaded.max_grad_norm) == (0, 0.99, None, 2)
    assert not loaded.ep_info_buffer
    with pytest.raises(ValueError, match=r"exclude has \['normalize'\]"):
        save_to_buffer(model, exclude=["normalize"])


@pytest.mark.parametrize("name", ["model", "model.zip", "model.v1"])
def test_save_during_learn_keeps_replay_buffer_of_replaced_file(name):
    model = make_small_model(DQN).learn(20)
    model.save(name)

    def save_checkpoints(*_):
        model.save(name)
        model.save("checkpoint")
        return True

    model.learn(4, save_checkpoints, reset_num_timesteps=False)
    assert (len(DQN.load(name).replay_buffer), len(DQN.load("checkpoint").replay_buffer)) == (24, 0)


def test_assigned_sb3_rollout_buffer_sets_rollout_length(library):
    model = library.PPO("MlpPolicy", CARTPOLE, n_steps=8, batch_size=8, n_epochs=1)
    model.n_steps = 16
    model.rollout_buffer = RolloutBuffer(16, model.observation_space, model.action_space, "cpu", 0.5, 0.9)
    assert model.learn(1).num_timesteps == 16
    assert (model.rollout_buffer.gae_lambda, model.rollout_buffer.gamma) == (0.5, 0.9)


def test_assigned_rollout_buffer_subclass_is_rejected():
    model = make_small_model(PPO)
    with pytest.raises(ValueError, match="rollout_buffer is a Custom"):
        model.rollout_buffer = type("Custom", (RolloutBuffer,), {})(
            10, model.observation_space, model.action_space
        )


@pytest.mark.parametrize("agent", [DQN, PPO])
def test_vec_normalize_with_array_clip_obs_trains_saves_and_exports(agent):
    onnxruntime = pytest.importorskip("onnxruntime")
    limits = np.array([0.5, 1.0, 1.5, 2.0])
    model = save_and_load(
        make_small_model(agent, VecNormalize(make_vec_env(CARTPOLE), clip_obs=limits)).learn(50), None
    )
    np.testing.assert_array_equal(model.normalize_obs(np.full(4, 100.0)), limits)
    export_onnx(model, "policy.onnx")
    obs = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    [actual] = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"obs": obs})
    np.testing.assert_array_equal(actual, model.predict(model.normalize_obs(obs), deterministic=True)[0])


@parametrize_single_process_agents
def test_deep_copy_has_independent_vec_normalize_statistics(agent):
    model = make_small_model(agent, VecNormalize(make_vec_env(CARTPOLE))).learn(20)
    expected, copied = model.normalize_obs(OBS), copy.deepcopy(model)
    np.testing.assert_array_equal(copied.normalize_obs(OBS), expected)
    assert not np.array_equal(copied.learn(20).normalize_obs(OBS), expected)
    np.testing.assert_array_equal(model.normalize_obs(OBS), expected)


def test_statistics_inside_frame_stack_load_without_env():
    inner = VecNormalize(make_vec_env(CARTPOLE))
    loaded = save_and_load(make_small_model(PPO, VecFrameStack(inner, 3)).learn(20), None)
    np.testing.assert_array_equal(loaded.get_vec_normalize_env().normalize_obs(OBS), inner.normalize_obs(OBS))


@pytest.mark.parametrize("agent", [DQN, A2C, PPO])
def test_sb3_file_without_statistics_is_rejected_on_raw_observations(agent):
    options = {"n_steps": 64} if agent is PPO else {}
    sb3_class = getattr(stable_baselines3, agent.name)
    file = save_to_buffer(sb3_class("MlpPolicy", VecNormalize(make_vec_env(CARTPOLE)), **options).learn(20))
    model = agent.load(file, CARTPOLE)
    calls = [
        lambda: model.learn(5),
        lambda: save_and_load(model).learn(5),
        lambda: model.normalize_obs(OBS),
        lambda: export_onnx(model, "policy.onnx"),
        lambda: Demonstrations.record(model, CARTPOLE, 1),
        lambda: agent.load(file, normalize=True),
        model.to_sb3,
    ]
    for call in calls:
        with pytest.raises(ValueError, match="vec_normalize="):
            call()
    model.set_env(VecNormalize(make_vec_env(CARTPOLE)))
    assert model.learn(5, reset_num_timesteps=True).num_timesteps >= 5


class MaskedEnv(gym.Env):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def action_masks(self):
        return np.arange(4) == 3

    def step(self, action):
        return np.float32([0]), 1.0 if action == 3 else -10.0, True, False, {}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner_callback: inner_callback,
        lambda inner_callback: CallbackList([EveryNTimesteps(1, inner_callback)]),
    ],
)
def test_maskable_ppo_rejects_eval_callback_without_masks(wrap):
    model = make_small_model(MaskablePPO, MaskedEnv())
    with pytest.raises(ValueError, match="use sb3-contrib's MaskableEvalCallback"):
        model.learn(10, wrap(EvalCallback(Monitor(MaskedEnv()), eval_freq=5)))
    assert model.num_timesteps == 0
    model.learn(10, wrap(callback := MaskableEvalCallback(Monitor(MaskedEnv()), eval_freq=5, verbose=0)))
    assert callback.best_mean_reward == 1
    model.learn(10, wrap(EvalCallback(Monitor(MaskedEnv()), eval_freq=5, verbose=0)), use_masking=False)


@parametrize_single_process_agents
def test_update_override_in_package_runs_on_compiled_env(agent):
    namespace = {"__name__": "rl_plugins.agents.example", "Base": agent, "calls": []}
    source = """
class Example(Base):
    def update(self, *arguments):
        calls.append(self.num_timesteps)
        return super().update(*arguments)
"""
    exec(source, namespace)
    model = make_small_model(namespace["Example"], COMPILED_CARTPOLE).learn(200)
    updates_per_count = 3 if agent is PPO else 1  # PPO counts epochs, of three minibatches each.
    assert len(namespace["calls"]) >= model._n_updates * updates_per_count > 0


@pytest.mark.parametrize("entry", [spaces.Text(5), spaces.Dict({"x": spaces.Discrete(2)})])
def test_unsupported_dict_entry_error_names_its_key(entry):
    env = MaskedEnv()
    env.observation_space = spaces.Dict({"position": spaces.Box(0, 1, (1,)), "mission": entry})
    with pytest.raises(ValueError, match="in the entry 'mission' are not supported"):
        PPO("MultiInputPolicy", env)


@pytest.mark.parametrize("key", ["linear", "cat"])
def test_onnx_input_names_may_equal_internal_value_names(key):
    onnxruntime = pytest.importorskip("onnxruntime")
    env = MaskedEnv()
    env.observation_space = spaces.Dict({name: spaces.Box(-1, 1, (3,)) for name in (key, "linear_1")}, seed=0)
    env.action_space = spaces.Box(-1, 1, (2,))
    model, batch = make_small_model(PPO, env, policy="MultiInputPolicy"), env.observation_space.sample()
    batch = {name: values[None] for name, values in batch.items()}
    export_onnx(model, "policy.onnx")
    [actual] = onnxruntime.InferenceSession("policy.onnx").run(["action"], batch)
    np.testing.assert_allclose(actual, model.predict(batch, deterministic=True)[0], atol=1e-6)
