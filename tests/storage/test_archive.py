"""A save never replaces a file of another format, and a file holds and loads only what was requested."""

import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from archive_editing import edit_document
from memory_usage import linux_only, measure_peak_memory_growth
from probes import AtStepCallback, RandomEnv, get_cartpole_expert_action, get_weights
from rl_plugins import DQN, Demonstrations, LearnedReward, ModelFileError
from small_models import CARTPOLE, make_small_model

WRITERS = {
    "model": lambda path: make_small_model(DQN).save(path),
    "replay": lambda path: make_small_model(DQN).save_replay_buffer(path),
    "demonstrations": lambda path: Demonstrations.record(
        get_cartpole_expert_action, CARTPOLE, 1, seed=0
    ).save(path),
    "reward": lambda path: LearnedReward(CARTPOLE, [4]).save(path),
}


@pytest.mark.parametrize("name", ["agent", "agent.v2"])
def test_model_and_replay_can_share_path_without_suffix(name):
    (model := make_small_model(DQN).learn(40)).save(name)
    if name == "agent":
        model.save_replay_buffer(name)
        (new_model := make_small_model(DQN)).load_replay_buffer(name)
        assert len(new_model.replay_buffer) == 40
    else:  # It counts as having a suffix, so both would be the same file.
        with pytest.raises(FileExistsError, match="holds a model, not a replay"):
            model.save_replay_buffer(name)
    np.testing.assert_array_equal(get_weights(DQN.load(name)), get_weights(model))


@pytest.mark.parametrize("first", [*WRITERS, "notes"])
def test_save_never_replaces_file_of_another_format(first):
    (WRITERS | {"notes": lambda path: path.write_text("mine")})[first](path := Path("file.zip"))
    before = path.read_bytes()
    for file_format in WRITERS.keys() - {first}:
        with pytest.raises(FileExistsError, match=r"file\.zip holds"):
            WRITERS[file_format](path)
    assert path.read_bytes() == before


def test_save_replaces_same_format_sb3_file_and_corrupt_file():
    model = make_small_model(DQN).learn(40)
    model.to_sb3().save("sb3_model")
    Path("sb3_model.pkl").write_bytes(pickle.dumps(model.to_sb3().replay_buffer))
    Path("broken.zip").write_bytes(Path("sb3_model.zip").read_bytes()[:500])
    for name in ("sb3_model", "broken", "broken"):
        model.save(name), model.save_replay_buffer(name)
        (loaded := DQN.load(name)).load_replay_buffer(name)
        assert len(loaded.replay_buffer) == 40


def test_replay_with_zip_suffix_is_found_without_suffix():
    make_small_model(DQN).learn(40).save_replay_buffer("buffer.zip")
    (model := make_small_model(DQN)).load_replay_buffer("buffer")
    assert len(model.replay_buffer) == 40
    make_small_model(DQN).learn(20).save_replay_buffer("buffer")
    model.load_replay_buffer("buffer")
    assert len(model.replay_buffer) == 20


def test_checkpoint_omits_replay_unless_included():
    callbacks = [
        CheckpointCallback(40, ".", "plain"),
        CheckpointCallback(40, ".", "both", save_replay_buffer=True),
        EvalCallback(make_vec_env(CARTPOLE), eval_freq=40, best_model_save_path=".", verbose=0),
        AtStepCallback(40, lambda model: model.save("whole", include=["replay_buffer"])),
    ]
    make_small_model(DQN).learn(44, callbacks).save("final")
    names = ("plain_40_steps", "both_40_steps", "best_model", "whole", "final")
    assert [len(DQN.load(name).replay_buffer) for name in names] == [0, 0, 0, 40, 44]
    (model := DQN.load("both_40_steps")).load_replay_buffer("both_replay_buffer_40_steps")
    assert len(model.replay_buffer) == 40


def save_model_with_large_replay(n_steps):
    space = spaces.Box(-1, 1, (1000,))
    model = make_small_model(DQN, RandomEnv(space), buffer_size=n_steps)
    obs, zeros = np.ones((n_steps, 1000), np.float32), np.zeros(n_steps)
    model.replay_buffer.add(obs, obs, zeros.astype(int), np.arange(n_steps), zeros, [{}] * n_steps)
    model.save("model")
    return model


@linux_only
@pytest.mark.parametrize("options", [{}, {"buffer_size": 1}])
def test_load_and_predict_do_not_read_replay(options):
    save_model_with_large_replay(10_000).predict(np.ones(1000))
    assert Path("model.zip").stat().st_size > 80e6
    assert measure_peak_memory_growth(lambda: DQN.load("model", **options).predict(np.ones(1000))) < 20e6


@pytest.mark.parametrize(
    "modify_file", [Path.unlink, make_small_model(DQN).save, None], ids=["deleted", "replaced", "saved over"]
)
def test_lazily_read_replay_is_unaffected_by_later_file_changes(modify_file):
    rows = save_model_with_large_replay(500)._replay.get_loaded().state_dict()["rows"]
    loaded = DQN.load("model")
    (modify_file or loaded.save)(Path("model.zip"))
    np.testing.assert_array_equal(
        (loaded if modify_file else DQN.load("model"))._replay.get_loaded().state_dict()["rows"], rows
    )


def test_corrupt_replay_raises_once_and_keeps_weights():
    model = save_model_with_large_replay(500)
    edit_document("replay.rows", lambda rows: rows * np.nan)
    loaded = DQN.load("model", model.get_env())
    with pytest.raises(ModelFileError, match='field "replay"'):
        loaded.learn(8)
    np.testing.assert_array_equal(get_weights(loaded), get_weights(model))
    loaded.learn(8).save("model")
    assert zipfile.is_zipfile("model.zip") and len(DQN.load("model").replay_buffer) == 8


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([2, 3], dtype=np.int32),
        spaces.MultiDiscrete([2, 4], dtype=np.uint8, start=[1, 5]),
        spaces.Discrete(3, start=-1, dtype=np.int16),
        spaces.MultiBinary([2, 3]),
        spaces.Box(0, 9, (2,), np.int16),
        spaces.Dict([("z", spaces.Discrete(2, dtype=np.int8)), ("a", spaces.Box(0, 1, (1,), np.float16))]),
    ],
    ids=str,
)
def test_spaces_round_trip_equal(space):
    env = gym.wrappers.TimeLimit(RandomEnv(space, spaces.MultiDiscrete([2, 3], dtype=np.int32)), 5)
    Demonstrations.record(lambda _: env.action_space.sample(), env, 2, seed=0).save("demonstrations")
    LearnedReward(env, [4]).save("reward")
    for loaded in (
        Demonstrations.load("demonstrations"),
        Demonstrations.load("demonstrations", env),
        LearnedReward.load("reward"),
    ):
        assert (loaded.observation_space, loaded.action_space) == (space, env.action_space)
        assert repr(loaded.observation_space) == repr(space)
