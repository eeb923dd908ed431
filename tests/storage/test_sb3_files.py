"""SB3's files load completely, and no code in them runs."""

import base64
import contextlib
import json
import os
import pickle
import re
import zipfile
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import rl_plugins
from probes import ACTIONS, IMAGE, ROOT, SPACES, RandomEnv, get_policy_name, get_weights
from rl_plugins import A2C, DQN, PPO, ModelFileError
from rl_plugins.cli.main import main
from rl_plugins.storage.pickles import read_pickle
from rl_plugins.storage.values import Unavailable
from rl_plugins.storage.zips import wrap_file_errors
from sb3_archives import FAST_SETTINGS, assert_same_actions, train_and_save_sb3_model
from small_models import CARTPOLE, make_small_model, save_and_load


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DQN", {"train_freq": (1, "episode"), "tau": 0.5, "n_steps": 3, "exploration_final_eps": 0.3}),
        ("A2C", {"gamma": 0.5, "stats_window_size": 7, "normalize_advantage": True}),
        (
            "A2C",
            {
                "use_rms_prop": False,
                "policy_kwargs": {"activation_fn": nn.ELU, "net_arch": {"pi": [3], "vf": []}},
            },
        ),
        ("PPO", {"target_kl": 0.3, "ent_coef": 0.1}),
    ],
)
def test_load_restores_settings_counters_and_optimizer(name, settings):
    sb3_model = train_and_save_sb3_model(name, **settings)
    loaded = getattr(rl_plugins, name).load("sb3_model", CARTPOLE)
    for key in ["num_timesteps", "_n_updates", "ep_info_buffer", "exploration_rate", "seed", *settings]:
        assert getattr(loaded, key, None) == getattr(sb3_model, key, settings.get(key)), key
    np.testing.assert_array_equal(get_weights(loaded), get_weights(sb3_model))
    torch.testing.assert_close(*(m.policy.optimizer.state_dict()["state"] for m in (loaded, sb3_model)))
    assert type(loaded.policy.optimizer) is type(sb3_model.policy.optimizer) and loaded.route == "compiled"
    assert save_and_load(loaded.learn(40)).num_timesteps >= 80 and not np.array_equal(
        get_weights(loaded), get_weights(sb3_model)
    )


@pytest.mark.parametrize(
    ("obs_name", "actions"), [*zip(SPACES, [*ACTIONS] * 2, strict=False), ("image", "discrete")]
)
def test_sb3_file_loads_for_every_space(obs_name, actions):
    space = SPACES.get(obs_name, IMAGE)
    sb3_model = train_and_save_sb3_model("A2C", RandomEnv(space, ACTIONS[actions]), get_policy_name(space))
    assert_same_actions(loaded := A2C.load("sb3_model", RandomEnv(space, ACTIONS[actions])), sb3_model, space)
    assert loaded.learn(5).num_timesteps == 45


def test_her_buffer_and_user_attribute_load():
    options = {"replay_buffer_class": sb3.HerReplayBuffer, "replay_buffer_kwargs": {"n_sampled_goal": 2}}
    sb3_model = train_and_save_sb3_model("DQN", BitFlippingEnv(3), "MultiInputPolicy", **options)
    sb3_model.best = np.float32([1, 2])
    sb3_model.save("sb3_model")
    loaded = DQN.load("sb3_model", BitFlippingEnv(3)).learn(40)
    assert (loaded.replay_buffer.n_sampled_goal, loaded.best.tolist()) == (2, [1, 2])


@pytest.mark.parametrize("version", ["1.6", "2.0", "2.4"])
@pytest.mark.parametrize("name", FAST_SETTINGS)
def test_fixtures_from_older_sb3_releases_give_recorded_actions(name, version):
    """Each fixture was saved after 40 steps on CartPole, with the actions that it then predicted."""
    directory = ROOT / "tests" / "fixtures" / f"sb3-{version}"
    # Gymnasium has since changed CartPole's bounds.
    custom_objects, recorded = (
        {"observation_space": make_vec_env(CARTPOLE).observation_space},
        np.load(directory / "actions.npz"),
    )
    model = getattr(rl_plugins, name).load(directory / name, CARTPOLE, custom_objects=custom_objects)
    assert model.predict(recorded["obs"], deterministic=True)[0].tolist() == recorded[name].tolist()
    assert model.learn(40).num_timesteps == 80 and (name != "PPO" or model.clip_range(1) == 0.3)


def test_supplied_space_may_differ_only_in_bounds():
    train_and_save_sb3_model("A2C", "Pendulum-v1")
    model = A2C.load("sb3_model", action_space=spaces.Box(5, 6, (1,)))
    assert model.predict([0, 0, 0], deterministic=True)[0] == 5
    with pytest.raises(ValueError, match=r"(?s)given action_space: .*size mismatch for action_net"):
        A2C.load("sb3_model", action_space=spaces.Discrete(2))
    with pytest.raises(ValueError, match="given action_space: Action spaces do not match"):
        save_and_load(model, None, action_space=spaces.Discrete(2))


def test_builtin_schedules_load_and_lambda_is_required_only_by_learn():
    sb3_model = train_and_save_sb3_model(
        "PPO",
        learning_rate=LinearSchedule(1e-3, 0, 1),
        clip_range=lambda progress_remaining: progress_remaining / 5 + 0.1,
    )
    loaded = PPO.load("sb3_model", CARTPOLE)
    assert loaded.lr_schedule(0.5) == 5e-4
    assert_same_actions(loaded, sb3_model, spaces.Box(-1, 1, (4,)))
    with pytest.raises(ValueError, match="pass clip_range= to load"):
        loaded.learn(10)
    assert PPO.load("sb3_model", CARTPOLE, clip_range=0.1).learn(10).num_timesteps == 50


def test_schedule_of_script_class_is_required_only_by_learn():
    class ScriptSchedule:
        def __call__(self, progress_remaining):
            return progress_remaining / 1000

    train_and_save_sb3_model("PPO", learning_rate=ScriptSchedule())
    with pytest.raises(ValueError, match="pass learning_rate= to load"):
        PPO.load("sb3_model", CARTPOLE).learn(10)


class MarkerPayload:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def inject_payload(member, field=None):
    with zipfile.ZipFile("sb3_model.zip") as original, zipfile.ZipFile("edited.zip", "w") as edited:
        for name in original.namelist():
            content = original.read(name)
            if name == member == "data":
                entry = {":serialized:": base64.b64encode(pickle.dumps(MarkerPayload())).decode()}
                content = json.dumps(json.loads(content) | {field: entry})
            elif name == member:
                torch.save(MarkerPayload(), "tensors")
                content = Path("tensors").read_bytes()
            edited.writestr(name, content)
    return "edited.zip"


@pytest.mark.parametrize(
    "field", ["policy_class", "observation_space", "lr_schedule", "_last_original_obs", "yours"]
)
def test_unsafe_pickle_error_names_field_and_callable(field):
    train_and_save_sb3_model("PPO")
    with pytest.raises(ModelFileError, match=f"{field}.*mkdir"):
        PPO.load(inject_payload("data", field))
    assert not Path("marker").exists()
    with contextlib.suppress(Exception):
        sb3.PPO.load("edited.zip")
    assert Path("marker").exists()


def test_unsafe_pickle_in_tensors_or_vec_normalize_is_rejected():
    train_and_save_sb3_model("PPO")
    Path("statistics.pkl").write_bytes(pickle.dumps(MarkerPayload()))
    for path, options in [
        (inject_payload("policy.pth"), {}),
        ("sb3_model", {"vec_normalize": "statistics.pkl"}),
    ]:
        with pytest.raises(ModelFileError, match="mkdir"):
            PPO.load(path, **options)
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [(sb3.A2C, "A2C model, not PPO"), (sb3_contrib.TRPO, "TRPO"), (sb3_contrib.RecurrentPPO, "Recurrent")],
)
def test_file_of_another_algorithm_is_rejected(algorithm, message):
    algorithm("MlpLstmPolicy" if message == "Recurrent" else "MlpPolicy", CARTPOLE, device="cpu").save(
        "sb3_model"
    )
    with pytest.raises(ModelFileError, match=message):
        PPO.load("sb3_model")


@pytest.mark.parametrize("space", [SPACES["box"], spaces.Dict(count=SPACES["box"], mean=SPACES["integers"])])
def test_normalize_obs_matches_training_with_or_without_env(space):
    env = VecNormalize(make_vec_env(lambda: RandomEnv(space)), clip_obs=1.5)
    train_and_save_sb3_model("PPO", env, get_policy_name(space))
    env.save("statistics.pkl")
    without_env, with_env = (
        PPO.load("sb3_model", e, vec_normalize="statistics.pkl") for e in (None, RandomEnv(space))
    )
    for model in (without_env, with_env, save_and_load(without_env, None)):
        np.testing.assert_equal(model.normalize_obs(raw := space.sample()), env.normalize_obs(raw))
    assert with_env.learn(10).get_vec_normalize_env().clip_obs == 1.5
    assert make_small_model(PPO).normalize_obs(raw) is raw
    np.testing.assert_equal(without_env.get_vec_normalize_env().ret_rms.var, env.ret_rms.var)


def test_eval_rejects_model_without_its_statistics(capsys):
    train_and_save_sb3_model("PPO", env := VecNormalize(make_vec_env(CARTPOLE)))
    env.save("statistics.pkl")
    with pytest.raises(ValueError, match="learnt under VecNormalize"):
        save_and_load(PPO.load("sb3_model"), None).normalize_obs(np.zeros(4))
    assert (
        main(["eval", "sb3_model.zip", "--env", CARTPOLE]) == 1
        and "--vec-normalize" in capsys.readouterr().err
    )
    assert main(["eval", "sb3_model.zip", "--env", CARTPOLE, "--vec-normalize", "statistics.pkl"]) == 0
    train_and_save_sb3_model("DQN")
    assert main(["eval", "sb3_model.zip", "--env", CARTPOLE]) == 0


def test_eval_command_scores_sb3_file(capsys):
    train_and_save_sb3_model("PPO")
    assert (
        main(["eval", "sb3_model.zip", "--env", CARTPOLE]) == 0 and "mean return" in capsys.readouterr().out
    )


NUMERIC_ARRAYS = arrays.arrays(
    arrays.floating_dtypes() | arrays.integer_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
)
PLAIN_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.text()
    | NUMERIC_ARRAYS
    | NUMERIC_ARRAYS.map(np.asfortranarray),
    lambda parts: (
        st.lists(parts, max_size=3) | st.tuples(parts) | st.dictionaries(st.text(), parts, max_size=3)
    ),
    max_leaves=6,
)


@given(PLAIN_VALUES, st.sampled_from([4, 5]))
def test_read_pickle_matches_pickle_for_plain_values(value, protocol):
    np.testing.assert_equal(read_pickle(pickle.dumps(value, protocol)), value)


SAMPLE_PICKLE = cloudpickle.dumps([SPACES["dict"], LinearSchedule(1, 0, 1), lambda x: x, nn.Tanh])
DATA_TYPES = (type(None), int, float, str, bytes, bytearray, np.generic, np.ndarray, np.dtype)


def assert_is_data(value):
    """Assert that `value` holds only data, spaces, built-in schedules, module classes and placeholders."""
    if isinstance(value, dict | list | tuple | set):
        for item in value.items() if isinstance(value, dict) else value:
            assert_is_data(item)
    elif isinstance(value, type):
        assert issubclass(value, nn.Module)
    else:
        assert isinstance(value, (*DATA_TYPES, spaces.Space, LinearSchedule, Unavailable))


def test_read_pickle_builds_spaces_schedules_and_classes_but_no_function():
    space, schedule, function, activation_class = read_pickle(SAMPLE_PICKLE)
    assert (space, vars(schedule), activation_class) == (
        SPACES["dict"],
        vars(LinearSchedule(1, 0, 1)),
        nn.Tanh,
    )
    assert isinstance(function, Unavailable)


def test_truncated_pickle_raises_value_error():
    for length in range(0, len(SAMPLE_PICKLE), 7):
        with pytest.raises(ValueError, match=r"truncated|exhausted|not enough data|but only \d+ remain"):
            read_pickle(SAMPLE_PICKLE[:length])


@given(st.data())
def test_corrupt_pickle_gives_only_data_or_model_file_error(data):
    content = bytearray(SAMPLE_PICKLE)
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        with wrap_file_errors("the sample"):
            value = read_pickle(content)
    except ModelFileError as error:
        assert re.match(r"cannot load the sample: \S", str(error))
    else:
        assert_is_data(value)


def test_pickle_with_exponential_expansion_is_rejected():
    value = [0]
    for _ in range(30):
        value = [value, value]
    with pytest.raises(ValueError, match="too large"):
        read_pickle(pickle.dumps(value))
