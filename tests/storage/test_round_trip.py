"""A model is unchanged by `save` and `load`, whatever the user has done to it before."""

import copy
import re

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from torch import nn

from probes import AtStepCallback, RandomEnv, get_weights
from rl_plugins import A2C, A3C, DQN, ModelFileError, TDErrorCallback
from rl_plugins.training.user_attributes import get_user_attributes, list_setting_names
from small_models import (
    CARTPOLE,
    make_small_model,
    parametrize_all_agents,
    parametrize_single_process_agents,
    save_and_load,
    save_to_buffer,
)

OBSERVATIONS = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
SETTING_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    0.25,
    2.0,
    np.float32(0.5),
    np.int64(2),
    np.nan,
    "none",
    (2, "episode"),
    {},
]


def get_layers(model):
    return model.policy.q_net.q_net if isinstance(model, DQN) else model.policy.mlp_extractor.policy_net


def make_optimizer_change(optimizer_class, **options):
    def replace_optimizer(model):
        model.policy.optimizer = optimizer_class(model.policy.parameters(), **options)

    return replace_optimizer


def split_param_groups(model):
    first, *rest = model.policy.parameters()
    model.policy.optimizer = torch.optim.Adam([{"params": [first], "eps": 0.1}, {"params": rest}])


def replace_activation(model):
    get_layers(model)[1] = nn.LeakyReLU(0.3)


def replace_policy(model):
    model.policy = make_small_model(type(model), seed=1, policy_kwargs={"net_arch": [6, 5]}).policy


def insert_layer(model):
    get_layers(model).insert(
        1, nn.Linear(get_layers(model)[0].out_features, get_layers(model)[0].out_features)
    )
    model.policy.optimizer = torch.optim.Adam(model.policy.parameters())
    if isinstance(model, DQN):
        model.policy.q_net_target = copy.deepcopy(model.policy.q_net)


CHANGES = {
    "Adam": make_optimizer_change(torch.optim.Adam, lr=0.01, amsgrad=True),
    "RMSprop": make_optimizer_change(torch.optim.RMSprop, momentum=0.5),
    "SGD": make_optimizer_change(torch.optim.SGD, lr=0.01, momentum=0.5),
    "two groups": split_param_groups,
    "activation": replace_activation,
    "frozen": lambda model: get_layers(model)[0].requires_grad_(False),
    "policy": replace_policy,
    "layer": insert_layer,
}
CALLS = {
    # A3C's workers take seconds to start. Its own tests save after `learn`.
    "learn": lambda model: isinstance(model, A3C) or model.learn(30),
    "continue learning": lambda model: isinstance(model, A3C) or model.learn(30, reset_num_timesteps=False),
    "stop early": lambda model: isinstance(model, A3C) or model.learn(100, AtStepCallback(13)),
    "predict": lambda model: model.predict(OBSERVATIONS),
    "seed": lambda model: model.set_random_seed(5),
    "more envs": lambda model: model.set_env(model.make_env_argument(lambda: make_vec_env(CARTPOLE, 2))),
    "parameters": lambda model: model.set_parameters(make_small_model(type(model), seed=2).get_parameters()),
    "export": lambda model: model.to_sb3(),
    "schedule": lambda model: setattr(
        model, "learning_rate", lambda progress_remaining: 1e-3 * progress_remaining
    ),
    "linear schedule": lambda model: setattr(model, "learning_rate", LinearSchedule(1e-2, 1e-3, 0.5)),
    "attribute": lambda model: setattr(model, "notes", {"round": (1, 2.5)}),
    "weights": lambda model: get_layers(model)[0].weight.data.mul_(-2),
    "weight decay": lambda model: model.policy.optimizer.param_groups[0].update(weight_decay=0.1),
}
LEARNING_CALLS = {"learn", "continue learning", "stop early"}
REPLACEMENTS = {"deepcopy": copy.deepcopy, "reload": lambda model: save_and_load(model, CARTPOLE)}


UNSHAREABLE_MESSAGE = "A3C cannot share this optimiser"


def has_unshareable_optimizer(model):
    """Return whether `model` is an A3C to which CHANGES gave an optimiser that its workers cannot share."""
    optimizer, parameters = model.policy.optimizer, list(model.policy.parameters())
    group = optimizer.param_groups[0]
    return isinstance(model, A3C) and bool(
        type(optimizer) is torch.optim.SGD
        or group.get("momentum")
        or group.get("amsgrad")
        or list(map(id, group["params"])) != list(map(id, parameters))
        or not all(parameter.requires_grad for parameter in parameters)
    )


def assign_setting(model, name, value):
    """Assign a setting, and assert that a rejection names the setting and keeps its previous value."""
    if name == "route":
        with pytest.raises(AttributeError, match=r"'route'.*no setter"):
            model.route = value
        return
    previous = getattr(model, name)
    try:
        setattr(model, name, value)
    except ValueError as error:
        assert name in str(error) and getattr(model, name) is previous


def replace_model(model, name):
    """Return the result of REPLACEMENTS[name], which may fail only for an A3C that cannot build a route."""
    try:
        return REPLACEMENTS[name](model)
    except ValueError as error:
        assert UNSHAREABLE_MESSAGE in str(error) and has_unshareable_optimizer(model)
        return model


def run_call(model, name, is_modified):
    """Run CALLS[name], and allow only the errors that the model's state explains."""
    previous_weights = get_weights(model)
    try:
        CALLS[name](model)
    except (ValueError, RuntimeError, AssertionError) as error:
        if UNSHAREABLE_MESSAGE in str(error):
            assert has_unshareable_optimizer(model)
        elif name == "parameters" and is_modified:  # Those of an unmodified model no longer fit.
            assert re.search("state_dict|state dict|optimiser", str(error))
        elif name in LEARNING_CALLS and "normalize_advantage needs more than one step" in str(error):
            assert model.normalize_advantage and 1 in (model.n_steps, getattr(model, "batch_size", None))
        elif name == "export" and "must be greater than 1" in str(error):  # SB3's PPO asserts that.
            assert 1 in (model.n_steps, model.batch_size)
        else:
            raise
        np.testing.assert_array_equal(get_weights(model), previous_weights)


def assert_same_model(loaded, model):
    np.testing.assert_array_equal(get_weights(loaded), get_weights(model))
    assert repr(loaded.policy) == repr(model.policy)
    assert [p.requires_grad for p in loaded.policy.parameters()] == [
        p.requires_grad for p in model.policy.parameters()
    ]
    loaded_optimizer, optimizer = (m.policy.optimizer for m in (loaded, model))
    assert type(loaded_optimizer) is type(optimizer)
    assert loaded_optimizer.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    for index, moments in optimizer.state_dict()["state"].items():
        for name, moment in moments.items():
            np.testing.assert_array_equal(loaded_optimizer.state_dict()["state"][index][name], moment)
    if has_unshareable_optimizer(model):  # Such a model cannot build a route, so only its policy can act.
        actions = [each.policy.predict(OBSERVATIONS, deterministic=True)[0] for each in (loaded, model)]
        np.testing.assert_array_equal(*actions)
        return
    # An unseeded model gets a new random state when it is loaded.
    for deterministic in (True, model.seed is None):
        np.testing.assert_array_equal(
            *(m.predict(OBSERVATIONS, deterministic=deterministic)[0] for m in (loaded, model))
        )


@pytest.mark.slow
@parametrize_all_agents
@given(data=st.data())
def test_model_round_trips_after_any_sequence_of_operations(agent, data):
    names = [
        name for name in list_setting_names(agent) if name not in ("verbose", "tensorboard_log", "backend")
    ]
    assignment = st.tuples(st.sampled_from(names), st.sampled_from(SETTING_VALUES))
    step = st.sampled_from(list(CALLS)) | st.sampled_from([*CHANGES, *REPLACEMENTS]) | assignment
    model, is_modified = make_small_model(agent), False
    for action in data.draw(st.lists(step, min_size=3, max_size=8)):
        if isinstance(action, tuple):
            assign_setting(model, *action)
        elif action in REPLACEMENTS:
            model = replace_model(model, action)
        elif action in CHANGES:
            CHANGES[action](model)
            is_modified = True
        else:
            run_call(model, action, is_modified)
    loaded = agent.load(save_to_buffer(model))
    for name in {*names, "num_timesteps", "notes"} - {"policy", "learning_rate", "route", *agent.scheduled}:
        assert getattr(loaded, name, None) == getattr(model, name, None), name
    for name in ("lr_schedule", *agent.scheduled):
        actual, expected = (
            schedule and schedule(0.5) for schedule in (getattr(loaded, name), getattr(model, name))
        )
        assert actual == pytest.approx(expected), name
    assert_same_model(loaded, model)


@parametrize_single_process_agents
@pytest.mark.parametrize("change", CHANGES)
def test_modified_policy_or_optimizer_round_trips_and_keeps_training(agent, change):
    CHANGES[change](model := make_small_model(agent))
    assert_same_model(loaded := save_and_load(model.learn(60)), model)
    assert (get_weights(loaded.learn(60)) != get_weights(model)).any()
    sb3_model = model.to_sb3()
    np.testing.assert_array_equal(get_weights(sb3_model), get_weights(model))
    assert type(sb3_model.policy.optimizer) is type(model.policy.optimizer)


def test_unstorable_layer_is_named_and_set_parameters_loads_its_weights():
    class FunctionLayer(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x)

    model, other = make_small_model(A2C), make_small_model(A2C, seed=1)
    get_layers(model)[1] = get_layers(other)[1] = FunctionLayer(torch.sin)
    with pytest.raises(ModelFileError, match=r"policy_net\.1 was changed.*function.*set_parameters"):
        save_and_load(model)
    other.set_parameters(save_to_buffer(model))
    np.testing.assert_array_equal(get_weights(other), get_weights(model))


@parametrize_all_agents
@pytest.mark.parametrize(("name", "value"), [("gamma", 2), ("max_grad_norm", "big"), ("policy_kwargs", {})])
def test_assigning_setting_that_load_would_reject_raises(agent, name, value):
    before = getattr(model := make_small_model(agent), name)
    with pytest.raises(ValueError, match=name):
        setattr(model, name, value)
    assert getattr(save_and_load(model), name) == before


def test_n_steps_cannot_be_assigned_with_sb3_buffer():
    model = make_small_model(DQN, replay_buffer_class=ReplayBuffer)
    with pytest.raises(ValueError, match="n_steps"):
        model.n_steps = 3
    assert model.learn(20).n_steps == 1


@parametrize_all_agents
@pytest.mark.parametrize(("n_inputs", "n_actions"), [(4, 18), (4, 3), (40, 2)])
def test_assigning_policy_for_other_spaces_raises(agent, n_inputs, n_actions):
    model = make_small_model(agent)
    space = model.observation_space if n_inputs == 4 else spaces.Box(-1, 1, (n_inputs,))
    other = make_small_model(
        agent, agent.make_env_argument(lambda: RandomEnv(space, spaces.Discrete(n_actions)))
    )
    with pytest.raises(ValueError, match="the policy is for"):
        model.policy = other.policy


@parametrize_single_process_agents
@pytest.mark.parametrize("n_outputs", [1, 18])
def test_output_layer_of_wrong_size_is_rejected_before_kernels_run(agent, n_outputs):
    model = make_small_model(agent).learn(20)
    if agent is DQN:
        get_layers(model)[-1], model.q_net_target.q_net[-1] = nn.Linear(8, n_outputs), nn.Linear(8, n_outputs)
    else:
        model.policy.action_net = nn.Linear(8, n_outputs)
    with pytest.raises(ValueError, match=rf"\b{n_outputs}\b"):
        model.learn(200)


@parametrize_all_agents
def test_subclass_arguments_and_attributes_round_trip(agent):
    class UserAgent(agent):
        def __init__(self, *args, alpha=1.0, **kwargs):
            super().__init__(*args, gamma=0.5, **kwargs)
            self.half_alpha, self.extra = alpha / 2, nn.Linear(2, 2)

    model = make_small_model(UserAgent, alpha=5.0)
    model.history, model.gamma = [np.arange(3), "a"], 0.25
    loaded = save_and_load(model)
    np.testing.assert_equal([loaded.half_alpha, loaded.gamma, loaded.history], [2.5, 0.25, model.history])
    assert torch.equal(loaded.extra.weight, model.extra.weight)
    assert not hasattr(UserAgent.load(save_to_buffer(model, exclude=["history"])), "history")


def test_load_keyword_replaces_subclass_argument():
    class UserAgent(DQN):
        def __init__(self, *args, alpha=1.0, **kwargs):
            super().__init__(*args, **kwargs)
            self.alpha = alpha

    assert [
        save_and_load(make_small_model(UserAgent, alpha=5.0), **given).alpha for given in ({}, {"alpha": 7})
    ] == [5, 7]
    loaded = save_and_load(make_small_model(UserAgent, alpha=5.0), alpha=7)
    assert UserAgent.load(save_to_buffer(loaded, exclude=["alpha"])).alpha == 1


@pytest.mark.slow
@parametrize_all_agents
def test_library_attributes_are_not_listed_as_user_attributes(agent):
    model = make_small_model(agent).learn(40, TDErrorCallback())
    assert get_user_attributes(model) == get_user_attributes(save_and_load(model)) == {}


def test_load_warns_of_unstorable_attribute():
    (model := make_small_model(DQN)).shaping = lambda reward: reward
    with pytest.warns(UserWarning, match="could not hold the attribute shaping"):
        save_and_load(model)


@parametrize_all_agents
@pytest.mark.parametrize(
    "invalid_argument",
    [{"gamma": 2}, {"device": "abacus"}, {"policy_kwargs": {"net_arch": [9]}}],
)
def test_invalid_load_argument_is_not_model_file_error(agent, invalid_argument):
    with pytest.raises(ValueError, match=next(iter(invalid_argument))) as caught:
        save_and_load(make_small_model(agent), **invalid_argument)
    assert not isinstance(caught.value, ModelFileError)


def test_custom_objects_may_include_schedules_of_other_algorithms():
    model = make_small_model(DQN)
    given = {"lr_schedule": lambda _: 0.5, "clip_range": 0.0, "observation_space": model.observation_space}
    assert save_and_load(model, custom_objects=given).lr_schedule(1) == 0.5
