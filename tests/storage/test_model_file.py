"""Saving and loading a model file."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from archive_editing import edit_document, read_members, write_members
from corruption import Changed
from probes import (
    IMAGE,
    ROOT,
    SPACES,
    AtStepCallback,
    CounterEnv,
    RandomEnv,
    compute_q_values,
    get_policy_name,
    get_weights,
    run_python,
)
from rl_plugins import DQN, PPO, ModelFileError
from rl_plugins.storage import values

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture
def model():
    model = DQN("MlpPolicy", "TravelTD-v0", seed=0, prioritized=True).learn(200)
    model.save("model")
    return model


class MarkerPayload:
    def __reduce__(self):
        return Path.touch, (Path("marker").absolute(),)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "stop"),
    [
        ("route='compiled', n_steps=3, prioritized=True, double=True, buffer_size=700", 1005),
        ("route='torch', learning_starts=900, policy_kwargs={'activation_fn': torch.nn.RReLU}", 1000),
    ],
)
def test_resuming_in_new_process_matches_uninterrupted_run(settings, stop):
    # An episode takes 5 steps and has no randomness, so the reset after loading changes nothing.
    common = {
        "learning_rate": lambda progress_remaining: 1e-2 * progress_remaining,
        "exploration_fraction": 1,
        "target_update_interval": 300,
        "seed": 0,
    }
    uninterrupted, interrupted = (
        DQN("MlpPolicy", CounterEnv(5), **common, **eval(f"dict({settings})")) for _ in range(2)
    )
    uninterrupted.learn(2000)
    interrupted.learn(2000, AtStepCallback(stop)).save("half")
    run_python(
        f"import sys; sys.path.append({str(ROOT / 'tests' / 'support')!r}); import probes, rl_plugins\n"
        "rl_plugins.DQN.load('half', probes.CounterEnv(5)).learn().save('full')"
    )
    resumed = DQN.load("full")
    np.testing.assert_allclose(get_weights(resumed), get_weights(uninterrupted), atol=1e-6)
    np.testing.assert_array_equal(
        resumed._replay.get_loaded().state_dict()["rows"],
        uninterrupted._replay.get_loaded().state_dict()["rows"],
    )
    for name in ("num_timesteps", "_n_updates", "exploration_rate"):
        assert getattr(resumed, name) == getattr(uninterrupted, name)
    assert resumed._episode_num == 400


@pytest.mark.parametrize("options", [{}, {"reset_num_timesteps": False}])
def test_epsilon_keeps_its_schedule_when_run_is_extended(options):
    DQN("MlpPolicy", CounterEnv(), exploration_fraction=1, exploration_final_eps=0).learn(
        2000, AtStepCallback(1000)
    ).save("half")
    model = DQN.load("half", CounterEnv()).learn(50_000, AtStepCallback(1100), **options)
    assert (model.num_timesteps, model.exploration_rate) == (1100, pytest.approx(0.45))
    assert DQN.load("half", CounterEnv()).learn(8, reset_num_timesteps=True).num_timesteps == 8
    assert model.learn(8).num_timesteps == 8


def test_model_saved_without_replay_repeats_learning_starts(model):
    model.save("light", exclude=["replay_buffer"])
    loaded = DQN.load("light", "TravelTD-v0")
    assert loaded.learn(100)._n_updates == model._n_updates
    assert loaded.learn(8, reset_num_timesteps=False)._n_updates == model._n_updates + 2


@pytest.mark.parametrize(
    "space", [*SPACES.values(), spaces.Dict([("z", IMAGE), ("a", spaces.Discrete(3, start=4))])]
)
def test_model_round_trips_for_every_observation_space(space):
    model = DQN(get_policy_name(space), RandomEnv(space), buffer_size=50, seed=0).learn(108)
    model.save(file := io.BytesIO())
    loaded = DQN.load(file)
    np.testing.assert_array_equal(get_weights(loaded), get_weights(model))
    for obs in (space.sample() for _ in range(5)):
        assert loaded.predict(obs) == model.predict(obs)
    with pytest.raises(ValueError, match="no env"):
        loaded.learn(4)
    loaded.set_env(make_vec_env(RandomEnv, 2, env_kwargs={"space": space}))
    assert loaded.learn(8).num_timesteps == 116


@pytest.mark.parametrize("wrap", [VecNormalize, lambda env: env])
def test_vec_normalize_statistics_are_saved_with_model(wrap):
    trained_env = VecNormalize(make_vec_env("CartPole-v1"), clip_obs=10 if wrap is VecNormalize else 3)
    DQN("MlpPolicy", trained_env).learn(200).save("first")
    DQN.load("first").save("second")
    restored = DQN.load("second", wrap(make_vec_env("CartPole-v1"))).get_vec_normalize_env()
    np.testing.assert_equal(
        [vars(restored.obs_rms), vars(restored.ret_rms)],
        [vars(trained_env.obs_rms), vars(trained_env.ret_rms)],
    )
    assert restored.clip_obs == trained_env.clip_obs


def test_sb3_replay_buffer_is_saved_with_model():
    model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer).learn(120)
    model.save("model")
    assert Path("model.zip").stat().st_size < 300_000
    np.testing.assert_array_equal(
        DQN.load("model").replay_buffer.observations, model.replay_buffer.observations
    )
    with pytest.warns(UserWarning, match="left out"):
        assert DQN.load("model", buffer_size=1).replay_buffer.size() == 0


def test_numpy_scalar_settings_round_trip():
    settings = {"gamma": np.float32(0.5), "batch_size": np.int64(8), "double": np.True_, "seed": np.int32(3)}
    DQN("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [np.int64(8)]}, **settings).learn(
        np.int64(120)
    ).save("v0.5")
    loaded = DQN.load("v0.5")
    assert {name: getattr(loaded, name) for name in settings} == settings


def test_load_keywords_replace_saved_settings(model):
    loaded = DQN.load(
        "model", "TravelTD-v0", gamma=0.5, buffer_size=10, custom_objects={"learning_rate": 0.0}
    )
    assert (loaded.gamma, len(loaded.replay_buffer)) == (0.5, 10)
    np.testing.assert_array_equal(get_weights(loaded.learn(40)), get_weights(model))
    with pytest.raises(TypeError, match="gama"):
        DQN.load("model", gama=0.5)
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        DQN.load("model", "CartPole-v1")


def test_load_requests_setting_that_could_not_be_stored():
    options = {"activation_fn": lambda: nn.LeakyReLU(0.3)}
    model = DQN("MlpPolicy", "CartPole-v1", policy_kwargs=options)
    model.save("model")
    with pytest.raises(ModelFileError, match="Pass policy_kwargs= to load"):
        DQN.load("model")
    np.testing.assert_array_equal(get_weights(DQN.load("model", policy_kwargs=options)), get_weights(model))


def test_load_finds_user_class_that_is_defined():
    class Square(nn.Module):
        def forward(self, x):
            return x * x

    DQN("MlpPolicy", "CartPole-v1", policy_kwargs={"activation_fn": Square}).save("model")
    assert type(DQN.load("model").q_net.q_net[1]) is Square


@pytest.mark.parametrize("location", ["whole file", "extra member", "array", "sb3", "module", "class"])
def test_loading_never_runs_code(model, location, monkeypatch):
    if location == "whole file":
        Path("model.zip").write_bytes(pickle.dumps(MarkerPayload()))
    elif location == "extra member":
        write_members(read_members() | {"data.pkl": pickle.dumps(MarkerPayload())})
    elif location == "array":
        edit_document("replay.rows", lambda _: np.array([MarkerPayload()]))
    elif location == "sb3":
        sb3_model = model.to_sb3()
        sb3_model.payload = MarkerPayload()
        sb3_model.save("model")
    else:
        Path("marker_module.py").write_text("open('marker', 'w')")
        monkeypatch.syspath_prepend(Path.cwd())
        edit_document(
            "settings.policy_kwargs",
            {"activation_fn": {"$class": "marker_module.Net" if location == "module" else "pdb.Pdb"}},
        )
    for load in (DQN.load, model.load_replay_buffer):
        with pytest.raises(ModelFileError):
            load("model")
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("version", 5, "version is 5"),
        ("algorithm", "A2C", "A2C"),
        ("settings.gamma", "high", "gamma"),
        ("counters.num_timesteps", -1, "num_timesteps"),
        ("counters", {}, "num_timesteps"),
        ("policy", {}, 'field "policy"'),
        ("optimizer.state.$pairs.0.1.exp_avg", lambda moment: moment[:1], "exp_avg"),
        ("random.globals.torch", lambda state: state[:5], 'field "random"'),
        ("progress.exploration_rate", None, "exploration_rate"),
        ("replay.rows", lambda rows: rows + np.float32([9, 0, 0, 0, 0, 0]), "action"),
        ("replay.rows", lambda rows: rows + np.float32([0, 0, 0, 0, 99, 0]), "outside its space"),
        ("replay.ahead", lambda ahead: ahead + 500, "not stored"),
        ("replay.priorities", lambda priorities: -priorities, "priorities"),
    ],
)
def test_load_error_names_corrupt_field(model, path, change, message):
    edit_document(path, change)
    with pytest.raises(ModelFileError, match=message):
        DQN.load("model")


def test_corrupt_bytes_raise_model_file_error_or_load_same_weights(model):
    data, rng = Path("model.zip").read_bytes(), np.random.default_rng(0)
    error_count = 0
    for position in [*rng.integers(len(data), size=40), *range(len(data) - 100, len(data), 3)]:
        for corrupted in (
            data[:position],
            data[:position] + bytes([data[position] ^ 0x55]) + data[position + 1 :],
        ):
            Path("model.zip").write_bytes(corrupted)
            try:
                np.testing.assert_array_equal(get_weights(DQN.load("model")), get_weights(model))
            except ModelFileError:
                error_count += 1
    assert error_count > 100


def test_failed_save_keeps_previous_file(model, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError("no space left")

    before = Path("model.zip").read_bytes()
    monkeypatch.setattr("rl_plugins.storage.archive.write_array", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        model.learn(8).save("model")
    assert [path.name for path in Path().iterdir()] == ["model.zip"]
    assert Path("model.zip").read_bytes() == before


@pytest.mark.parametrize("source", ["dict", "file", "sb3"])
def test_set_parameters_copies_weights_and_optimizer_state(model, source, route):
    sb3.DQN.save(model.to_sb3(), "sb3_model")
    other, before = DQN("MlpPolicy", "TravelTD-v0", route=route), get_weights(model)
    moments = model.policy.optimizer.state_dict()["state"][0]["exp_avg"].clone()
    other.set_parameters({"dict": model.get_parameters(), "file": "model", "sb3": "sb3_model"}[source])
    np.testing.assert_array_equal(get_weights(other), before)
    assert other.learn(120).policy.optimizer.state_dict()["state"][0]["step"] == 30
    assert torch.equal(model.policy.optimizer.state_dict()["state"][0]["exp_avg"], moments)


def test_set_parameters_with_wrong_shapes_changes_nothing(model):
    before = get_weights(model)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.set_parameters(DQN("MlpPolicy", "CartPole-v1").get_parameters())
    np.testing.assert_array_equal(get_weights(model), before)


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.tuples(inner, inner)
            | st.dictionaries(st.sampled_from(["a", "$class", "$tuple", 1, (2, 3)]), inner, max_size=3)
        ),
        max_leaves=8,
    )
)
def test_encoded_values_decode_unchanged(value):
    assert repr(values.decode_value(json.loads(json.dumps(values.encode_value(value, {}))), None)) == repr(
        value
    )


def test_version_1_model_and_replay_fixtures_load():
    model = DQN.load(FIXTURES / "run-v1" / "model.zip", "TravelTD-v0")
    expected = json.loads((FIXTURES / "model-v1-values.json").read_text())
    np.testing.assert_allclose(compute_q_values(model, np.arange(7)), expected, rtol=1e-5)
    assert (model.num_timesteps, len(model.replay_buffer), model.prioritized) == (200, 64, True)
    model.replay_buffer.reset()
    model.load_replay_buffer(FIXTURES / "replay-v1.zip")
    assert len(model.replay_buffer) == 64
    assert model.learn(20).num_timesteps == 220


def test_version_3_model_and_replay_fixtures_load():
    model = Changed.load(FIXTURES / "changed-v3.zip", "CartPole-v1")
    expected = json.loads((FIXTURES / "changed-v3-values.json").read_text())
    np.testing.assert_allclose(
        model.policy.get_distribution(torch.eye(4)).distribution.probs.detach(), expected, rtol=1e-5
    )
    assert (model.alpha, model.notes, model.lr_schedule(0.75)) == (
        5,
        {"round": (1, 2.5)},
        pytest.approx(5.5e-3),
    )
    assert [state["step"] for state in model.learn(5).policy.optimizer.state.values()] == [15] * 9

    env = VecNormalize(
        make_vec_env(RandomEnv, env_kwargs={"space": spaces.Box(1.7e9, 1.8e9, (1,), np.float64)})
    )
    (model := DQN("MlpPolicy", env)).load_replay_buffer(FIXTURES / "replay-v3.pkl")
    assert set(model.replay_buffer.sample(99).observations.ravel().tolist()) == {1.7e9 + i for i in range(4)}


def test_version_3_ppo_fixture_loads():
    model = PPO.load(FIXTURES / "ppo-v3.zip", "CartPole-v1")
    assert (model.clip_range(0.5), model.clip_range_vf(0.5), model.target_kl) == pytest.approx((0.1, 3, 9))
    assert [state["step"] for state in model.learn(10).policy.optimizer.state.values()] == [12] * 8
