"""Less usual files that SB3 loads: old formats, unusual spaces and fields that cannot be read."""

import io
import json
import pickle
import types
from pathlib import Path, PurePosixPath

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from stable_baselines3.common import utils
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import rl_plugins
from probes import ROOT, RandomEnv, get_policy_name, get_weights, require_feature
from rl_plugins import A2C, DQN, PPO, ModelFileError
from rl_plugins.cli.main import main
from rl_plugins.storage.pickles import read_pickle
from sb3_archives import (
    FAST_SETTINGS,
    assert_same_actions,
    read_entries,
    read_member,
    replace_members,
    replace_pickle,
    train_and_save_sb3_model,
)
from small_models import CARTPOLE, save_and_load

pytestmark = pytest.mark.filterwarnings(r"ignore:\w+\(\) is deprecated")
SB3_1_6 = ROOT / "tests" / "fixtures" / "sb3-1.6"


class ImportableBox(spaces.Box):
    pass


def make_local_subclass(base):
    """Return a subclass of `base` that cannot be imported, so that cloudpickle stores it by value."""
    return type("LocalSpace", (base,), {})


def test_schedule_wrapped_by_90_loads_keeps_its_value():
    train_and_save_sb3_model("PPO")
    schedule = 0.3
    for round_index in range(90):
        schedule = utils.FloatSchedule(schedule) if round_index % 3 == 2 else utils.get_schedule_fn(schedule)
    model = PPO.load(replace_pickle("clip_range", cloudpickle.dumps(schedule)), CARTPOLE)
    assert model.learn(10).clip_range(0.5) == 0.3


def test_self_referential_schedule_is_rejected(monkeypatch):
    monkeypatch.setattr("rl_plugins.storage.pickles.MAX_VALUES", 1000)
    schedule = utils.FloatSchedule(0.1)
    schedule.value_schedule = schedule
    with pytest.raises(ValueError, match="too large"):
        read_pickle(pickle.dumps(schedule))


def test_functions_in_the_format_of_cloudpickle_2_0_are_read():
    """SB3 1.6's fixture was written with that release. This checks the same format for a linear schedule."""

    class OldPickler(cloudpickle.Pickler):
        def _dynamic_function_reduce(self, function):
            return (types.FunctionType, *super()._dynamic_function_reduce(function)[1:])

    expected = utils.get_linear_fn(start=0.9, end=0.2, end_fraction=0.6)
    OldPickler(file := io.BytesIO()).dump(expected)
    assert b"_make_function" not in file.getvalue()
    schedule, progress = read_pickle(file.getvalue()), np.linspace(0, 1, 11)
    assert [*map(schedule, progress)] == [*map(expected, progress)]


@pytest.mark.parametrize(
    "space",
    [
        ImportableBox(-1, 2, (3,)),
        make_local_subclass(spaces.Box)(-1, 2, (3,)),
        make_local_subclass(spaces.Discrete)(4),
        make_local_subclass(spaces.MultiBinary)(4),
        make_local_subclass(spaces.MultiDiscrete)([2, 3]),
        make_local_subclass(spaces.Dict)({"position": ImportableBox(0, 1, (2,))}),
        spaces.Box(np.zeros((2, 3, 4), "f").transpose(2, 0, 1), np.ones((2, 3, 4), "f").transpose(2, 0, 1)),
    ],
)
def test_subclassed_and_transposed_spaces_load_whether_or_not_they_are_supplied(space):
    sb3_model = train_and_save_sb3_model("A2C", RandomEnv(space), get_policy_name(space))
    for custom_objects in ({}, {"observation_space": space}):
        model = A2C.load("sb3_model", RandomEnv(space), custom_objects=custom_objects)
        assert_same_actions(model, sb3_model, space)
        assert save_and_load(model.learn(5), None).observation_space == space


@given(st.data())
def test_array_with_permuted_axes_matches_pickle(data):
    array = data.draw(arrays.arrays(np.int16, arrays.array_shapes(min_dims=3, max_dims=4, max_side=3)))
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    np.testing.assert_array_equal(read_pickle(pickle.dumps(array, 5)), array, strict=True)


def make_nested_list():
    value = []
    for _ in range(100):
        value = [value]
    return value


UNREADABLE_PICKLES = {
    "truncated": pickle.dumps(np.zeros(9))[:-20],
    "nested": pickle.dumps(make_nested_list()),
    "stream": pickle.dumps(io.StringIO("text")),
}


@pytest.mark.filterwarnings("ignore:the file could not hold the attribute notes")
@pytest.mark.parametrize("content", UNREADABLE_PICKLES.values(), ids=UNREADABLE_PICKLES)
def test_unreadable_field_is_an_error_only_if_model_needs_it(content):
    sb3_model = train_and_save_sb3_model("DQN")
    for field in (
        "_last_obs",
        "lr_schedule",
        "exploration_schedule",
        "ep_info_buffer",
        "batch_norm_stats",
        "notes",
    ):
        model = DQN.load(replace_pickle(field, content), CARTPOLE)
        np.testing.assert_array_equal(get_weights(model), get_weights(sb3_model))
        assert model.learn(8).num_timesteps == 48
    for field in ("action_space", "policy_kwargs", "train_freq"):
        with pytest.raises(ModelFileError, match=f"Pass {field}= to load"):
            DQN.load(replace_pickle(field, content))


def test_file_with_many_unreadable_fields_is_rejected():
    train_and_save_sb3_model("A2C")
    fields = {f"notes_{index}": {":serialized:": ""} for index in range(9)}
    with pytest.raises(ModelFileError, match="notes_8"):
        A2C.load(replace_members({"data": json.dumps(read_entries() | fields)}))


@pytest.mark.parametrize("scalar_type", [np.float32, np.float64])
def test_numpy_scalar_in_optimizer_state_is_read(scalar_type):
    """Older releases of SB3 stored whatever a schedule returned as the rate."""
    sb3_model = train_and_save_sb3_model("A2C")
    sb3_model.policy.optimizer.param_groups[0]["lr"] = scalar_type(0.25)
    sb3_model.save("sb3_model")
    assert A2C.load("sb3_model").policy.optimizer.param_groups[0]["lr"] == 0.25
    with pytest.raises(pickle.UnpicklingError):  # torch's own list of allowed names is unchanged.
        torch.load(io.BytesIO(read_member("policy.optimizer.pth")))


def test_attributes_excluded_by_sb3_save_take_defaults():
    sb3_model = train_and_save_sb3_model("PPO")
    sb3_model.save("sb3_model", exclude=["ep_info_buffer", "_episode_num", "_n_updates", "n_envs", "verbose"])
    assert PPO.load("sb3_model", CARTPOLE).learn(10).num_timesteps == 50


def test_path_is_read_as_text_from_any_operating_system():
    train_and_save_sb3_model("A2C")
    content = pickle.dumps(PurePosixPath("logs/a2c"), 2).replace(b"PurePosixPath", b"WindowsPath")
    assert A2C.load(replace_pickle("tensorboard_log", content)).tensorboard_log == r"logs\a2c"
    assert A2C.load(replace_pickle("tensorboard_log", pickle.dumps(Path("logs")))).tensorboard_log == "logs"


def test_sb3_1_shared_layers_error_names_version():
    with pytest.raises(ModelFileError, match=r"Stable-Baselines3 1\.6 .* features extractor"):
        A2C.load(SB3_1_6 / "shared-layers")


def test_sb3_1_vec_normalize_fixture_loads():
    recorded = np.load(SB3_1_6 / "actions.npz")
    model = PPO.load(SB3_1_6 / "PPO", vec_normalize=SB3_1_6 / "statistics.pkl")
    np.testing.assert_allclose(model.normalize_obs(recorded["obs"]), recorded["normalized"], atol=1e-6)


def test_extractor_weights_before_sb3_1_7_load_into_actor_and_critic():
    space = spaces.Box(0, 255, (1, 36, 36), np.uint8)
    options = {"features_extractor_kwargs": {"features_dim": 4}}
    sb3_model = train_and_save_sb3_model("A2C", RandomEnv(space), "CnnPolicy", policy_kwargs=options)
    saved_weights = torch.load(io.BytesIO(read_member("policy.pth")))
    old_weights = {name: w for name, w in saved_weights.items() if not name.startswith(("pi_", "vf_"))}
    torch.save(old_weights, file := io.BytesIO())
    path = replace_members({"policy.pth": file.getvalue(), "_stable_baselines3_version": "1.6.2"})
    np.testing.assert_array_equal(get_weights(A2C.load(path)), get_weights(sb3_model))


def test_vec_normalize_with_array_clip_obs_loads():
    env = VecNormalize(make_vec_env(CARTPOLE, seed=0), clip_obs=np.array([0.5, 1, 2, 3]))
    train_and_save_sb3_model("PPO", env)
    env.save("statistics.pkl")
    model, obs = PPO.load("sb3_model", CARTPOLE, vec_normalize="statistics.pkl"), np.full(4, 100, np.float32)
    for each in (model, save_and_load(model.learn(10), None)):
        assert each.normalize_obs(obs).tolist() == [0.5, 1, 2, 3]


class OffsetEnv(gym.Env):
    """An env whose spaces have nonzero starts. It emits only observations that SB3 can one-hot encode."""

    observation_space = spaces.Dict(
        cell=spaces.Discrete(5, start=1), pair=spaces.MultiDiscrete([4, 4], start=[1, -1])
    )

    def __init__(self, action_space):
        self.action_space, self.actions = action_space, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"cell": self.np_random.integers(1, 5), "pair": self.np_random.integers(1, 3, 2)}, {}

    def step(self, action):
        self.actions.append(action)
        return self.reset()[0], 0.0, False, False, {}


OFFSET_CASES = [
    ("PPO", spaces.Discrete(3, start=-1)),
    ("A2C", spaces.MultiDiscrete([3, 4], start=[1, -2])),
    ("DQN", spaces.Discrete(3, start=5)),
]
OFFSET_OBS = {"cell": np.arange(1, 5).repeat(4), "pair": np.tile([[1, 1], [1, 2], [2, 1], [2, 2]], (4, 1))}


def save_offset_model(name, action_space):
    model = getattr(sb3, name)(
        "MultiInputPolicy", OffsetEnv(action_space), seed=0, device="cpu", **FAST_SETTINGS[name]
    )
    model.save("sb3_model")
    return model.predict(OFFSET_OBS, deterministic=True)[0]


@pytest.mark.parametrize(("name", "action_space"), OFFSET_CASES)
def test_model_for_spaces_with_start_matches_sb3_actions(name, action_space):
    expected, agent, env = (
        save_offset_model(name, action_space),
        getattr(rl_plugins, name),
        OffsetEnv(action_space),
    )
    supplied = {"observation_space": env.observation_space, "action_space": action_space}
    model = agent.load("sb3_model")
    for each in (
        model,
        agent.load("sb3_model", custom_objects=supplied),
        save_and_load(model, None),
        model.to_sb3(),
    ):
        np.testing.assert_array_equal(each.predict(OFFSET_OBS, deterministic=True)[0], expected)
    with pytest.raises(ValueError, match="spaces do not match"):
        model.set_env(env)
    wrapped = gym.Wrapper(env)
    wrapped.observation_space, wrapped.action_space = model.observation_space, model.action_space
    agent.load("sb3_model", wrapped).learn(40)
    assert all(map(model.action_space.contains, env.actions)) and np.min(env.actions) == 0


@pytest.mark.parametrize(("name", "action_space"), OFFSET_CASES[:2])
def test_onnx_graph_for_spaces_with_start_matches_sb3_actions(name, action_space):
    require_feature("ONNX")
    onnxruntime = pytest.importorskip("onnxruntime")
    expected = save_offset_model(name, action_space)
    if name == "PPO":  # Of TRPO's files, only the policy is read.
        replace_pickle("cg_max_steps", pickle.dumps(15))
        Path("edited.zip").replace("sb3_model.zip")
    assert main(["export", "sb3_model.zip", "--out", "model.onnx"]) == 0
    np.testing.assert_array_equal(
        onnxruntime.InferenceSession("model.onnx").run(None, OFFSET_OBS)[0], expected
    )
