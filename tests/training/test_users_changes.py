"""A user's change to a model, its policy, its optimizer or its env either takes effect or raises an error."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecTransposeImage
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from probes import IMAGE, AtStepCallback, CounterEnv, RandomEnv, get_weights
from rl_plugins import A2C, A3C, DQN, REINFORCE, BaselinePolicy
from rl_plugins.utils import sb3_internals
from small_models import (
    CARTPOLE,
    make_small_model,
    parametrize_single_process_agents,
    save_and_load,
    save_to_buffer,
)

OBS = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)


def count_optimizer_steps(model):
    return model._n_updates * (3 if model.name == "PPO" else 1)  # PPO counts epochs of 3 minibatches.


def get_output_layer(model):
    return model.q_net.q_net[-1] if isinstance(model, DQN) else model.policy.action_net


@parametrize_single_process_agents
def test_gradient_hook_freezes_masked_weights(agent):
    model = make_small_model(agent)
    masked, unmasked = get_output_layer(model).parameters()
    before, handle = [masked.clone(), unmasked.clone()], masked.register_hook(torch.zeros_like)
    model.learn(150)
    assert torch.equal(masked, before[0]) and not torch.equal(unmasked, before[1])
    assert model.route == "torch" and "hook" in model.route_reason
    handle.remove()
    assert model.route == "compiled"


def wrap_step(optimizer, hook):
    step = optimizer.step
    optimizer.step = lambda: (step(), hook())


@pytest.mark.parametrize(
    "register_hook",
    [
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
        wrap_step,
    ],
)
@parametrize_single_process_agents
def test_optimizer_step_hooks_run_at_every_step(agent, register_hook):
    model, calls = make_small_model(agent).learn(100), []
    before = count_optimizer_steps(model)
    handle = register_hook(model.policy.optimizer, lambda *_: calls.append(1))
    try:
        model.learn(100, reset_num_timesteps=False)
    finally:
        if handle:
            handle.remove()
    assert len(calls) == count_optimizer_steps(model) - before > 0


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: make_small_model(DQN, RandomEnv(IMAGE), policy="CnnPolicy"),
        lambda: make_small_model(A2C, RandomEnv(IMAGE), policy="CnnPolicy"),
        lambda: make_small_model(A2C, "Pendulum-v1", use_sde=True),
        lambda: make_small_model(A2C, policy=BaselinePolicy),
    ],
)
def test_parameter_hooks_run_at_every_update_for_cnn_gsde_and_baseline_policies(make_model):
    model, calls = make_model(), []
    assert model.route != "torch"
    parameters = model.policy.optimizer.param_groups[0]["params"]
    for parameter in parameters:
        parameter.register_hook(lambda _: calls.append(1))
    assert len(model.learn(20).policy.optimizer.state) * model._n_updates == len(calls) > 0


def test_global_module_forward_hook_runs():
    model, called_modules = make_small_model(DQN).learn(20), set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called_modules.add(module)):
        model.learn(20)
    assert {model.q_net.q_net[0], model.q_net_target.q_net[0]} <= called_modules


class ActionOneDistribution(CategoricalDistribution):
    def proba_distribution(self, action_logits):
        return super().proba_distribution(action_logits + torch.tensor([-1e4, 0]))


def predict_action_one(obs, deterministic=False):
    return torch.ones(len(obs), dtype=torch.long)


def shift_q_values(model):
    forward = model.q_net.forward
    model.q_net.forward = lambda obs: forward(obs) + torch.tensor([-1e4, 0])


@pytest.mark.parametrize(
    ("agent", "modify_model"),
    [
        (DQN, shift_q_values),
        (DQN, lambda model: setattr(model.policy, "_predict", predict_action_one)),
        (DQN, lambda model: setattr(model.q_net, "_predict", predict_action_one)),
        (A2C, lambda model: setattr(model.policy, "action_dist", ActionOneDistribution(2))),
        (REINFORCE, lambda model: setattr(model.policy, "action_dist", ActionOneDistribution(2))),
    ],
)
def test_assigned_method_or_distribution_selects_actions(agent, modify_model):
    greedy = {"exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0}
    model = make_small_model(agent, env := CounterEnv(), **greedy if agent is DQN else {})
    get_output_layer(model).bias.data[0] = 100
    model.learn(30)
    assert set(env.received) == {0} and model.predict([1.0], deterministic=True)[0] == 0
    modify_model(model)
    env.received.clear()
    model.learn(30)
    assert set(env.received) == {1} and model.predict([1.0], deterministic=True)[0] == 1


def test_actor_critic_uses_assigned_predict_method():
    model = make_small_model(A2C)
    assert not model.predict(OBS)[0].all()
    model.policy._predict = predict_action_one
    assert model.predict(OBS)[0].all()


@parametrize_single_process_agents
def test_cleared_optimizer_state_restarts_and_is_saved(agent):
    model = make_small_model(agent).learn(100)
    model.policy.optimizer.state.clear()
    before = count_optimizer_steps(model)
    model.learn(100, reset_num_timesteps=False)
    for candidate in (model, save_and_load(model)):
        counts = {int(state["step"]) for state in candidate.policy.optimizer.state.values()}
        assert counts == {count_optimizer_steps(model) - before}


@pytest.mark.parametrize("make_layer", [nn.Tanh, lambda: nn.LayerNorm(4, elementwise_affine=False)])
def test_parameterless_layer_in_extractor_is_applied(make_layer):
    class ExtendedExtractor(FlattenExtractor):
        def __init__(self, space):
            super().__init__(space)
            self.flatten = nn.Sequential(nn.Flatten(), make_layer())

    modified = make_small_model(DQN)
    constructed = make_small_model(DQN, policy_kwargs={"features_extractor_class": ExtendedExtractor})
    modified.q_net.features_extractor.flatten = nn.Sequential(nn.Flatten(), make_layer())
    for model in (modified, constructed):
        q = np.zeros((len(OBS), 2), np.float32)
        model._get_route().online.make_network(len(OBS)).infer(OBS, q)
        np.testing.assert_allclose(q, model.q_net(torch.tensor(OBS)).detach(), atol=1e-6)


@pytest.mark.parametrize("base", [sb3.DQN, DQN])
def test_dqn_uses_overridden_predict_and_action_space_sample(base):
    class EvenDiscrete(spaces.Discrete):
        def sample(self):
            return 2 * (super().sample() // 2)

    class ParityDQN(base):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return 2 * (observation[:, 0].astype(int) % 2), state

    ParityDQN("MlpPolicy", env := CounterEnv(actions=EvenDiscrete(4)), learning_starts=30, seed=0).learn(60)
    assert set(env.received[:30]) == {0, 2} and env.received[30:] == [0, 2, 0] * 10


@parametrize_single_process_agents
def test_overridden_update_learning_rate_is_used(agent):
    class ZeroLearningRateAgent(agent):
        def _update_learning_rate(self, optimizers):
            optimizers.param_groups[0]["lr"] = 0.0

    model = make_small_model(ZeroLearningRateAgent)
    before = get_output_layer(model).weight.clone()
    assert model.learn(100)._n_updates and torch.equal(get_output_layer(model).weight, before)


class StepCountMixin:
    calls = 0

    def _on_step(self):
        self.calls += 1
        super()._on_step()


def test_mixin_on_step_is_called_by_dqn_and_rejected_by_a2c():
    assert make_small_model(type("Mixed", (StepCountMixin, DQN), {})).learn(40).calls == 40
    with pytest.raises(TypeError, match=r"StepCountMixin overrides \['_on_step'\]"):
        type("Mixed", (StepCountMixin, A2C), {})


@pytest.mark.parametrize("name", sorted(sb3_internals.NEVER_CALLED))
def test_override_of_uncalled_sb3_method_is_rejected(name):
    mixin = type("Mixin", (), {name: print})
    for bases, attributes in [((DQN,), {name: print}), ((mixin, A2C), {})]:
        with pytest.raises(TypeError, match=name):
            type("Custom", bases, attributes)
    setattr(model := make_small_model(DQN), name, print)
    with pytest.raises(TypeError, match=name):
        model.learn(4)


@pytest.mark.parametrize(
    ("name", "value"), [("prioritized", True), ("priority_alpha", 0.1), ("buffer_size", 9)]
)
def test_changing_replay_setting_is_rejected_and_buffer_is_kept(name, value):
    model = make_small_model(DQN).learn(60)
    with pytest.raises(ValueError, match=name):
        setattr(model, name, value)
    assert save_and_load(model).replay_buffer.size() == 60


@parametrize_single_process_agents
def test_verbose_change_takes_effect(agent, capsys):
    model = make_small_model(agent)
    for verbose in (1, 0):
        model.verbose = verbose
        model.learn(100, log_interval=1)
        assert ("total_timesteps" in capsys.readouterr().out) == bool(verbose)


def test_exploration_settings_apply_on_load_and_assignment():
    file = save_to_buffer(
        make_small_model(DQN, exploration_fraction=1, exploration_final_eps=0).learn(100, AtStepCallback(20))
    )

    def train_to_half_and_get_epsilon(model):
        return model.learn(callback=AtStepCallback(50)).exploration_rate

    assert train_to_half_and_get_epsilon(DQN.load(file, CARTPOLE)) == pytest.approx(0.5)
    assert train_to_half_and_get_epsilon(
        DQN.load(file, CARTPOLE, exploration_initial_eps=0.8)
    ) == pytest.approx(0.4)
    assert (
        train_to_half_and_get_epsilon(
            DQN.load(file, CARTPOLE, exploration_schedule=lambda progress_remaining: progress_remaining / 5)
        )
        == 0.1
    )
    for name, value, expected in [("exploration_final_eps", 0.5, 0.75), ("exploration_schedule", abs, 0.5)]:
        setattr(model := DQN.load(file, CARTPOLE, exploration_initial_eps=1), name, value)
        assert train_to_half_and_get_epsilon(model) == pytest.approx(expected)


@parametrize_single_process_agents
def test_optimizer_kwargs_passed_to_load_replace_saved_values(agent):
    options = {"net_arch": [8], "optimizer_kwargs": {"eps": 0.25}}
    optimizer = save_and_load(make_small_model(agent).learn(100), policy_kwargs=options).policy.optimizer
    assert optimizer.param_groups[0]["eps"] == 0.25
    assert all(state["step"] > 0 for state in optimizer.state.values())


class SettableRewardEnv(CounterEnv):
    reward = 0

    def set_reward(self, reward):
        self.reward = reward

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(self.reward), *rest


def test_env_method_reaches_a3c_workers_before_and_during_learn():
    model, rewards = make_small_model(A3C, SettableRewardEnv), []
    model.get_env().env_method("set_reward", 2)
    reward_setter = AtStepCallback(100, lambda model: model.get_env().env_method("set_reward", 7))
    recorder = sb3.common.callbacks.ConvertCallback(
        lambda locals_, _: rewards.append(locals_["rewards"][0]) or True
    )
    model.learn(500, [reward_setter, recorder])
    assert set(rewards[:100]) == {2} and set(rewards[200:]) == {7}


@pytest.mark.parametrize("agent", [DQN, A2C])
def test_skipped_vec_transpose_image_keeps_observation_axes(agent):
    board = spaces.Box(0, 255, (12, 8, 8), np.uint8)
    env = VecTransposeImage(make_vec_env(lambda: RandomEnv(board)), skip=True)
    model = make_small_model(agent, env).learn(20)
    boards = np.random.default_rng(0).integers(256, size=(50, 12, 8, 8), dtype=np.uint8)
    expected = model.policy._predict(torch.tensor(boards), deterministic=True).tolist()
    for candidate in (model, save_and_load(model, None), save_and_load(model, env)):
        assert candidate.observation_space.shape == (12, 8, 8)
        assert candidate.predict(boards, deterministic=True)[0].tolist() == expected


@pytest.mark.parametrize("agent", [DQN, A2C])
def test_env_step_replaced_between_learn_calls_is_used(agent):
    model, calls = make_small_model(agent, env := gym.make(CARTPOLE)).learn(20), []
    venv = model.get_env()
    for target, name in [(env, "step"), (venv.envs[0], "step"), (venv, "step_wait"), (venv, "step")]:
        original = getattr(target, name)
        setattr(target, name, lambda *action, original=original: calls.append(1) or original(*action))
        calls.clear()
        before = get_weights(model)
        assert not np.array_equal(get_weights(model.learn(20)), before) and len(calls) == 20
        delattr(target, name)
