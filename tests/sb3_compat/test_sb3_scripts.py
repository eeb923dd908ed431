"""Undocumented SB3 behaviour that scripts rely on. Tests that take `agent` or `library` also run with SB3."""

import enum
import os
import warnings

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize, VecTransposeImage
from torch.utils._python_dispatch import TorchDispatchMode

import rl_plugins
from probes import (
    IMAGE,
    ROOT,
    AtStepCallback,
    CounterEnv,
    RandomEnv,
    get_stored_transitions,
    get_weights,
    run_python,
)
from rl_plugins import A2C, DQN, BaselinePolicy
from rl_plugins.experience.buffers import replay_buffer
from small_models import CARTPOLE, make_small_model


class FunctionCallback(BaseCallback):
    def __init__(self, on_step=id, on_rollout_end=id):
        super().__init__()
        self.step_hook, self.rollout_end_hook = on_step, on_rollout_end

    def _on_step(self):
        self.step_hook(self)
        return True

    def _on_rollout_end(self):
        self.rollout_end_hook(self)


def test_model_has_sb3_attributes(agent):
    last_observations = []
    model = agent("MlpPolicy", CounterEnv(3), gamma=0.5)
    model.learn(
        20, FunctionCallback(lambda callback: last_observations.append(callback.model._last_obs.item()))
    )
    assert isinstance(model, BaseAlgorithm)
    assert last_observations[:5] == [0, 1, 2, 0, 1] and model._last_obs.tolist() == [[2]]
    assert {"gamma": 0.5, "num_timesteps": 20, "n_envs": 1}.items() <= vars(model).items()
    assert agent.__name__ == "A2C" or model._episode_num == 6


def test_callback_values_and_log_probs_match_policy(library):
    checked_steps = []

    def check_locals(callback):
        locals_ = callback.locals
        with torch.no_grad():
            expected = callback.model.policy.evaluate_actions(
                locals_["obs_tensor"], torch.tensor(locals_["actions"])
            )
        torch.testing.assert_close((locals_["values"].cpu(), locals_["log_probs"].cpu()), expected[:2])
        checked_steps.append(locals_["n_steps"])

    library.A2C("MlpPolicy", make_vec_env(CARTPOLE, 3), device="cpu").learn(
        30, FunctionCallback(check_locals)
    )
    assert checked_steps == [0, 1, 2, 3, 4] * 2


def test_callback_logs_rewards_without_warning(agent):
    def log_rewards(callback):
        callback.logger.record("rewards", callback.locals["rewards"])
        callback.logger.dump(callback.num_timesteps)
        assert callback.locals["rewards"].flags.writeable

    with warnings.catch_warnings(action="error", category=UserWarning):
        agent("MlpPolicy", CARTPOLE, tensorboard_log="board").learn(
            5, FunctionCallback(log_rewards)
        ).logger.close()


def test_rewards_edited_in_callback_are_used_for_training(library):
    def double_rewards(callback):
        callback.locals["rewards"] *= 2

    a2c = library.A2C("MlpPolicy", CounterEnv(3), n_steps=3, gamma=1).learn(
        3, FunctionCallback(double_rewards)
    )
    assert a2c.rollout_buffer.returns.ravel().tolist() == pytest.approx([12, 10, 6])
    dqn = library.DQN("MlpPolicy", CounterEnv(3), buffer_size=100).learn(40, FunctionCallback(double_rewards))
    assert set(dqn.replay_buffer.sample(100).rewards.ravel().tolist()) == {2, 4, 6}


def test_editing_new_obs_in_callback_is_rejected():
    model = make_small_model(DQN, CounterEnv())
    with pytest.raises(ValueError, match=r'locals\["new_obs"\]'):
        model.learn(4, FunctionCallback(lambda callback: callback.locals["new_obs"].fill(9)))
    assert get_stored_transitions(model) == [(0, 1, 1, 0, 0)]


def test_callback_can_recompute_returns_after_editing_rollout(library):
    def relabel_rewards(callback):
        buffer = callback.model.rollout_buffer
        assert buffer.size() == 4 and buffer.log_probs.shape == (4, 1)
        np.testing.assert_allclose(buffer.log_probs, np.log(0.5), atol=0.05)
        buffer.rewards[:, 0] = [1, 10, 100, 1000]
        buffer.compute_returns_and_advantage(callback.locals["values"] * 0 + 8, callback.locals["dones"])

    model = library.A2C("MlpPolicy", CounterEnv(3), n_steps=4, gamma=0.5, seed=0).learn(
        4, FunctionCallback(id, relabel_rewards)
    )
    assert model.rollout_buffer.returns.ravel().tolist() == pytest.approx([31, 60, 100, 1004])
    assert model.logger.name_to_value["train/value_loss"] == pytest.approx(1022577 / 4, rel=0.01)
    assert sorted(next(model.rollout_buffer.get()).returns.tolist()) == pytest.approx([31, 60, 100, 1004])


def test_load_accepts_custom_objects_and_omits_excluded_attribute(agent):
    model = agent("MlpPolicy", CARTPOLE)
    model.excluded, model.kept = lambda: 0, 3
    model.save("saved", exclude=["excluded"])
    objects = {"observation_space": model.observation_space, "action_space": model.action_space}
    loaded = agent.load("saved", custom_objects=objects | {"exploration_schedule": lambda _: 0.0})
    assert loaded.kept == 3 and not hasattr(loaded, "excluded")
    np.testing.assert_array_equal(get_weights(loaded), get_weights(model))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.filterwarnings("ignore:torch finds no GPU")
def test_cuda_device_falls_back_to_cpu_without_gpu(agent):
    agent("MlpPolicy", CARTPOLE, device="cuda").learn(10).save("saved")
    assert agent.load("saved", device="cuda").device.type == "cpu"


def test_model_trains_on_vec_env_without_base_constructor_call(agent):
    class UninitializedVecEnv(VecEnvWrapper):
        """A VecEnv without `reset_infos`, like SuperSuit's."""

        def __init__(self, venv):
            self.venv, self.num_envs, self.render_mode = venv, venv.num_envs, None
            self.observation_space, self.action_space = venv.observation_space, venv.action_space
            del venv.reset_infos

        def __getattr__(self, name):
            raise AttributeError(name)

        def reset(self):
            return self.step_wait()[0]

        def step_async(self, actions):
            pass

        def step_wait(self):
            return np.zeros((2, 4), np.float32), np.ones(2), np.zeros(2, bool), [{}, {}]

    assert agent("MlpPolicy", UninitializedVecEnv(make_vec_env(CARTPOLE, 2))).learn(200).num_timesteps == 200


@pytest.mark.parametrize("agent", [stable_baselines3.A2C, A2C, DQN])  # SB3's DQN cannot store these.
def test_eval_callback_handles_channel_last_images_under_vec_normalize(agent):
    def make_env(**options):
        return VecNormalize(make_vec_env(lambda: RandomEnv(IMAGE)), norm_obs=False, **options)

    evaluation = EvalCallback(
        VecTransposeImage(eval_env := make_env(training=False)), eval_freq=10, n_eval_episodes=1
    )
    options = {"buffer_size": 20} if agent.__name__ == "DQN" else {}
    agent("CnnPolicy", make_env(), **options).learn(10, evaluation)
    assert np.isfinite(evaluation.last_mean_reward) and eval_env.ret_rms.count == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("agent", [DQN, A2C])
def test_is_success_may_be_an_array(agent):
    class ArraySuccessEnv(CounterEnv):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": np.array([True])}

    assert (
        list(make_small_model(agent, ArraySuccessEnv()).learn(20, log_interval=1).ep_success_buffer)
        == [True] * 6
    )


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_vector_env_infos_may_be_a_list(mode):
    envs = gym.vector.SyncVectorEnv([lambda: CounterEnv(2, truncate=True)], autoreset_mode=mode)
    model = make_small_model(DQN, gym.wrappers.vector.DictInfoToList(envs)).learn(4)
    assert get_stored_transitions(model)[:3] == [(0, 1, 1, 0, 0), (1, 2, 2, 0, 1), (0, 1, 1, 0, 0)]


def test_her_replay_buffer_trains_on_gymnasium_vector_env():
    envs = gym.vector.SyncVectorEnv([lambda: BitFlippingEnv(3)] * 2, autoreset_mode="SameStep")
    options = {"replay_buffer_class": stable_baselines3.HerReplayBuffer, "learning_starts": 20}
    model = make_small_model(DQN, envs, policy="MultiInputPolicy", **options).learn(60)
    assert model._n_updates and set(model.replay_buffer.sample(100).rewards.ravel().tolist()) == {-1, 0}


def test_callback_can_freeze_weight_and_predict_in_first_rollout(library):
    def modify_model(model):
        model.policy.action_net.weight.requires_grad_(False)
        model.predict(np.zeros(4))

    model = library.A2C("MlpPolicy", make_vec_env(CARTPOLE, 16), seed=0)
    frozen, trainable = (parameter.clone() for parameter in model.policy.action_net.parameters())
    head = model.learn(160, AtStepCallback(32, modify_model)).policy.action_net
    assert torch.equal(head.weight, frozen) and not torch.equal(head.bias, trainable)


@pytest.mark.slow
def test_a3c_supports_env_and_enum_defined_in_main():
    code = """
import enum, gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv
from rl_plugins import A3C
Status = enum.Enum("Status", "OK")
class Env(CartPoleEnv):
    def step(self, action):
        return *super().step(action)[:4], {"status": Status.OK}
gym.register("Custom-v0", entry_point="__main__:Env")
statuses = []
model = A3C("MlpPolicy", "Custom-v0", n_workers=1)
model.learn(20, lambda step, _: statuses.append(step["infos"][0]["status"]) or True)
print(statuses == [Status.OK] * 20)
"""
    assert run_python(code) == "True\n"


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_has_attr_with_missing_name_keeps_async_workers_alive():
    envs = gym.vector.AsyncVectorEnv([CounterEnv] * 2, context="fork", autoreset_mode="SameStep")
    model = make_small_model(DQN, envs)
    assert not model.get_env().has_attr("action_masks") and model.get_env().has_attr("length")
    assert model.learn(16).num_timesteps == 16
    envs.close()


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.uint16])
def test_small_integer_observations_use_no_more_memory_than_sb3(dtype):
    board = spaces.Box(0 if dtype is np.uint16 else -100, 100, (19, 19, 17), dtype)
    model = make_small_model(DQN, RandomEnv(board)).learn(20)
    assert model.replay_buffer.replay.transitions.rows[0].nbytes <= 2 * board.sample().nbytes + 24
    observations = model.replay_buffer.sample(20).observations.numpy()
    assert (observations.min(), observations.max()) == (board.low.min(), 100)


def test_replay_buffer_larger_than_available_memory_warns(monkeypatch):
    monkeypatch.setattr(replay_buffer, "get_available_memory", lambda: 96_000_000)
    with warnings.catch_warnings(action="error"):
        make_small_model(DQN, buffer_size=1_900_000)
    with pytest.warns(UserWarning, match="memory"):
        make_small_model(DQN, buffer_size=2_100_000)


@pytest.mark.parametrize("baseline", ["none", "mean", "value"])
def test_baseline_policy_exports_and_trains_without_float64(baseline):
    """Apple's MPS has no float64."""

    class RejectFloat64Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            assert getattr(result, "dtype", None) is not torch.float64, function
            return result

    model = stable_baselines3.A2C(BaselinePolicy, CARTPOLE, seed=0, policy_kwargs={"baseline": baseline})
    with RejectFloat64Mode():
        model.learn(20)
    obs = torch.randn(5, 4)
    exported = torch.export.export(model.policy, (obs, True)).module()
    torch.testing.assert_close(exported(obs, True), model.policy(obs, True))


def test_generic_subclass_trains(agent):
    class GenericAgent[T](agent):
        pass

    assert GenericAgent[enum.Enum]("MlpPolicy", CARTPOLE).learn(20).num_timesteps == 20


def test_updates_run_as_python_and_match_with_jit_disabled():
    code = """
import sys, numpy as np
from small_models import make_small_model
from probes import get_weights
from rl_plugins import A2C, DQN, REINFORCE
called = set()
sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
np.savez("weights", *(get_weights(make_small_model(agent).learn(60)) for agent in (DQN, A2C, REINFORCE)))
print(*called)
"""
    called = run_python(
        code, env=os.environ | {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": str(ROOT / "tests/support")}
    )
    expected = {"update_q_network", "compute_td_loss", "compute_policy_gradient_loss", "step_optimizer"}
    assert expected <= set(called.split())
    for actual, agent_class in zip(
        np.load("weights.npz").values(), (DQN, A2C, rl_plugins.REINFORCE), strict=True
    ):
        np.testing.assert_allclose(actual, get_weights(make_small_model(agent_class).learn(60)), atol=1e-4)
