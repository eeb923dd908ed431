"""`load` takes any saved attribute as a keyword or in `custom_objects`, and then does not read its pickle."""

import contextlib
import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy

import rl_plugins
from probes import get_weights
from rl_plugins import A2C, DQN, PPO, MaskablePPO, ModelFileError
from sb3_archives import (
    FAST_SETTINGS,
    read_entries,
    replace_members,
    replace_pickle,
    train_and_save_sb3_model,
)
from small_models import CARTPOLE, make_small_model, parametrize_single_process_agents, save_and_load


class MarkerPayload:
    def __reduce__(self):
        return os.mkdir, ("marker",)


class IndirectMarkerPayload:
    """A payload whose callable is not in UNSAFE_CALLABLES."""

    def __reduce__(self):
        return np.savetxt, ("marker", [0])


class SubclassedPolicy(ActorCriticPolicy):
    pass


@pytest.mark.parametrize("name", FAST_SETTINGS)
def test_every_attribute_of_an_sb3_file_can_be_supplied(name):
    sb3_model, agent = train_and_save_sb3_model(name), getattr(rl_plugins, name)
    supplied = {field: getattr(sb3_model, field) for field in read_entries()}
    model = agent.load("sb3_model", CARTPOLE, custom_objects=supplied)
    np.testing.assert_array_equal(get_weights(model), get_weights(sb3_model))
    # SB3's buffer, which this selects, samples other transitions than our own.
    buffer_option = {"replay_buffer_class": ReplayBuffer} if name == "DQN" else {}
    expected = agent.load("sb3_model", CARTPOLE, **buffer_option).learn(40)
    np.testing.assert_allclose(get_weights(model.learn(40)), get_weights(expected), atol=1e-6)
    assert model.num_timesteps == 80


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the file could not hold the attribute")
@pytest.mark.parametrize("name", FAST_SETTINGS)
def test_no_field_runs_its_pickle_and_a_supplied_field_is_not_read(name):
    sb3_model, agent, fields = (
        train_and_save_sb3_model(name),
        getattr(rl_plugins, name),
        [*read_entries(), "user_attribute"],
    )
    sb3_model.user_attribute = 1
    for field in fields:
        path = replace_pickle(field, pickle.dumps(MarkerPayload()))
        with pytest.raises(ModelFileError, match=f'"{field}".*mkdir'):
            agent.load(path)
        model = agent.load(path, custom_objects={field: getattr(sb3_model, field)})
        np.testing.assert_array_equal(get_weights(model), get_weights(sb3_model))
        path = replace_pickle(field, pickle.dumps(IndirectMarkerPayload()))
        agent.load(path, custom_objects={field: getattr(sb3_model, field)})
        with contextlib.suppress(ModelFileError):
            agent.load(path)
        assert not Path("marker").exists(), field
    print(f"{name}: {4 * len(fields)} loads of {len(fields)} fields")
    getattr(sb3, name).load(path)
    assert Path("marker").exists()


@pytest.mark.parametrize("payload", [MarkerPayload(), IndirectMarkerPayload()], ids=["direct", "indirect"])
@pytest.mark.parametrize("member", ["policy.pth", "policy.optimizer.pth", "pytorch_variables.pth"])
def test_no_tensor_member_runs_its_pickle(member, payload):
    train_and_save_sb3_model("A2C")
    torch.save({"state": payload}, file := io.BytesIO())
    is_read = member != "pytorch_variables.pth"
    with pytest.raises(ModelFileError) if is_read else contextlib.nullcontext():
        A2C.load(replace_members({member: file.getvalue()}))
    assert not Path("marker").exists()


@parametrize_single_process_agents
def test_n_envs_follows_the_env_or_else_the_supplied_value(agent):
    model, custom_objects = make_small_model(agent).learn(20), {"n_envs": 3, "_last_obs": None}
    assert save_and_load(model, None, custom_objects=custom_objects).n_envs == 3
    loaded = save_and_load(model, make_vec_env(CARTPOLE, 3), custom_objects=custom_objects)
    assert loaded.learn(30).num_timesteps >= model.num_timesteps + 30 and loaded.n_envs == 3
    assert save_and_load(model, make_vec_env(CARTPOLE, 2), custom_objects=custom_objects).n_envs == 2


@pytest.mark.parametrize("library", [sb3, rl_plugins], ids=["SB3's file", "our file"])
def test_supplied_counters_replace_the_saved_ones(library):
    settings = FAST_SETTINGS["DQN"] | {"gradient_steps": -1}
    library.DQN("MlpPolicy", CARTPOLE, seed=0, **settings).learn(100).save("model")
    state = {"num_timesteps": 20, "_n_updates": 3, "_episode_num": 5, "_total_timesteps": 60, "_n_calls": 7}
    episodes = {"ep_info_buffer": [{"r": 1.0, "l": 2}], "ep_success_buffer": None}
    model = DQN.load("model", CARTPOLE, custom_objects=episodes, exploration_rate=0.25, **state)
    assert {name: getattr(model, name) for name in state} == state
    assert (model.exploration_rate, list(model.ep_info_buffer)) == (0.25, episodes["ep_info_buffer"])
    assert model.learn().num_timesteps == 60 and 3 < model._n_updates <= 43


def test_policy_class_device_env_and_user_attributes_can_be_supplied():
    model = make_small_model(A2C)
    model.notes = "saved"
    custom_objects = {"policy_class": SubclassedPolicy, "notes": "supplied", "env": CARTPOLE, "device": "cpu"}
    loaded = save_and_load(model, None, custom_objects=custom_objects)
    assert (type(loaded.policy), loaded.notes, loaded.learn(5).num_timesteps) == (
        SubclassedPolicy,
        "supplied",
        5,
    )
    with pytest.raises(ValueError, match=r"given device.*'abacus'"):
        save_and_load(model, custom_objects={"device": "abacus"})


def test_subclass_argument_may_have_name_of_sb3_attribute():
    class NoisyA2C(A2C):
        def __init__(self, *args, action_noise=None, **kwargs):
            super().__init__(*args, **kwargs)
            self.action_noise = action_noise

    assert save_and_load(make_small_model(NoisyA2C, action_noise=0.1), action_noise=0.5).action_noise == 0.5


def test_replay_buffer_can_be_supplied():
    model = make_small_model(DQN)
    buffer = ReplayBuffer(50, model.observation_space, model.action_space)
    assert (
        save_and_load(model, replay_buffer=buffer).learn(12).replay_buffer is buffer and buffer.size() == 12
    )


def test_keyword_takes_precedence_over_custom_objects():
    model = save_and_load(
        make_small_model(A2C), custom_objects={"lr_schedule": lambda _: 0.5}, learning_rate=0.25
    )
    assert model.lr_schedule(1) == 0.25


def test_maskable_file_is_recognised_without_reading_its_classes():
    sb3_model = sb3_contrib.MaskablePPO("MlpPolicy", CARTPOLE, policy_kwargs={"net_arch": [4]})
    sb3_model.save("sb3_model")
    custom_objects = {"policy_class": sb3_model.policy_class, "rollout_buffer_class": None}
    np.testing.assert_array_equal(
        get_weights(MaskablePPO.load("sb3_model", custom_objects=custom_objects)), get_weights(sb3_model)
    )
    with pytest.raises(ModelFileError, match="MaskablePPO model, not PPO"):
        PPO.load("sb3_model", custom_objects=custom_objects)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_envs", 0),
        ("num_timesteps", -1),
        ("exploration_rate", "high"),
        ("ep_info_buffer", [{"r": 1}]),
        ("ep_success_buffer", 3),
        ("use_sde", True),
        ("action_noise", "normal"),
    ],
)
def test_invalid_override_raises_value_error_with_its_name(name, value):
    with pytest.raises(ValueError, match=name) as caught:
        save_and_load(make_small_model(DQN), custom_objects={name: value})
    assert not isinstance(caught.value, ModelFileError)


def test_override_for_another_algorithm_is_rejected():
    with pytest.raises(TypeError, match="no setting named exploration_rate, replay_buffer"):
        save_and_load(make_small_model(A2C), exploration_rate=0.1, replay_buffer=None)
