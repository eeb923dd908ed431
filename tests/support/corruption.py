"""A sample of every file format that the package loads, and functions that corrupt one."""

import base64
import copy
import io
import json
import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import configure
from stable_baselines3.common.utils import LinearSchedule, get_linear_fn, get_schedule_fn
from stable_baselines3.common.vec_env import VecNormalize

from probes import ROOT, SPACES, FrameStackEnv, RandomEnv, get_cartpole_expert_action
from rl_plugins import (
    A2C,
    A3C,
    DQN,
    PPO,
    REINFORCE,
    Demonstrations,
    LearnedReward,
    TDErrorCallback,
    find_faults,
)
from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.storage.model_file import open_model_file, read_sb3_policy
from small_models import make_small_model, save_to_buffer

CARTPOLE = "CartPole-v1"
SMALL_SETTINGS = {"policy_kwargs": {"net_arch": [4]}, "seed": 0}
DQN_SETTINGS = SMALL_SETTINGS | {"buffer_size": 50, "learning_starts": 20, "batch_size": 4}
INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    7,
    10**9,
    2**70,
    0.5,
    float("nan"),
    float("inf"),
    "",
    "x",
    [],
    [10**9] * 2,
    {},
]


def _make_model_case(algorithm, make_env, policy="MlpPolicy", steps=70, **settings):
    def write_sample(path):
        algorithm(policy, make_env(), **settings).learn(steps).save(path)

    def load_and_use(path):
        """Load the model and run it, since compiled code checks no index and so relies on `load`."""
        model = algorithm.load(path, make_env())
        model.predict(model.get_env().reset())
        if (
            algorithm is not A3C
            and getattr(model, "batch_size", 0) * model.n_steps * getattr(model, "n_epochs", 1) < 1000
        ):
            model.learn(8)

    return "model.zip", write_sample, load_and_use


class Changed(A2C):
    """A user's subclass with an added argument. The fixture changed-v3.zip refers to it by this name."""

    def __init__(self, *args, alpha=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.alpha = alpha


def make_modified_model():
    """Return a model with each kind of user modification: an argument, attribute, layer and optimiser."""
    model = Changed("MlpPolicy", CARTPOLE, LinearSchedule(1e-2, 1e-3, 0.5), alpha=5.0, **SMALL_SETTINGS)
    model.notes = {"round": (1, 2.5)}
    model.policy.mlp_extractor.policy_net[1] = torch.nn.PReLU()
    model.policy.optimizer = torch.optim.Adam(model.policy.parameters())
    return model.learn(70)


def _make_replay_case(make_env, **settings):
    def make_model():
        return DQN("MlpPolicy", make_env(), **DQN_SETTINGS | settings)

    def load_and_use(path):
        (loaded := make_model()).load_replay_buffer(path)
        loaded.learn(24)

    return "replay.zip", lambda path: make_model().learn(70).save_replay_buffer(path), load_and_use


def _record_demonstrations():
    return Demonstrations.record(
        get_cartpole_expert_action, gym.make(CARTPOLE, max_episode_steps=10), 2, seed=0
    )


def _write_npz(path):
    np.savez(
        path,
        obs=_record_demonstrations().observations,
        actions=_record_demonstrations().actions,
        dones=np.arange(20) % 10 == 9,
    )


def _write_csv(path):
    table = np.c_[_record_demonstrations().observations, _record_demonstrations().actions]
    np.savetxt(path, table, "%.3g", ",", header="obs0,obs1,obs2,obs3,action", comments="")


def _make_log_case(name, output):
    def write_sample(path):
        model = DQN("MlpPolicy", make_vec_env(CARTPOLE, monitor_dir="log"), **DQN_SETTINGS)
        model.set_logger(configure("log", [output]))
        model.learn(300, TDErrorCallback(30)).logger.close()
        model.get_env().close()
        next(Path("log").glob(f"*{name}*")).rename(path)

    return name, write_sample, find_faults


def _make_sb3_case(algorithm, make_env, policy, **settings):
    def write_sample(path):
        getattr(stable_baselines3, algorithm.name)(policy, make_env(), **SMALL_SETTINGS | settings).learn(
            10
        ).save(path)

    return "sb3_model.zip", write_sample, _make_model_case(algorithm, make_env)[2]


def _write_unusual_sb3_file(path):
    """Write a PPO with a subclassed, transposed Box, spaces with a start, wrapped schedules and a Path."""
    bounds = np.ones((2, 1, 3), np.float32).transpose(2, 0, 1)
    box = type("LocalBox", (gym.spaces.Box,), {})(-bounds, bounds)
    env = RandomEnv(
        gym.spaces.Dict(box=box, cell=gym.spaces.Discrete(3, start=1)), gym.spaces.Discrete(3, start=-1)
    )
    model = stable_baselines3.PPO("MultiInputPolicy", env, n_steps=10, batch_size=5, **SMALL_SETTINGS)
    model.clip_range = get_schedule_fn(get_schedule_fn(get_linear_fn(0.3, 0.1, 1)))
    model.tensorboard_log = Path("logs")
    model.save(path)


def _read_unusual_sb3_file(path):
    model = PPO.load(path)
    model.predict(model.observation_space.sample())
    model.clip_range(0.5)


def _read_with_overrides(path):
    supplied = {"observation_space": gym.make(CARTPOLE).observation_space, "lr_schedule": 1e-3, "n_envs": 1}
    supplied |= {"num_timesteps": 0, "n_steps": 8, "n_epochs": 1, "_last_obs": None}
    PPO.load(path, CARTPOLE, custom_objects=supplied).learn(8)


def _read_sb3_policy(path):
    with open_model_file(path) as file:
        read_sb3_policy(file, has_statistics=True)


def _make_normalized_writer(algorithm, env_id):
    def write_sample(path):
        settings = copy.deepcopy(DQN_SETTINGS)  # SB3 writes into policy_kwargs.
        algorithm("MlpPolicy", VecNormalize(make_vec_env(env_id)), **settings).learn(30).save(path)

    return write_sample


def _make_demonstrations_case(name, write_sample):
    return name, write_sample, lambda path: Demonstrations.load(path, CARTPOLE).get_next_observations()


# For each case: the file's name, a function that writes it, and a function that loads and uses it.
FILE_CASES = {
    "DQN": _make_model_case(
        DQN,
        lambda: RandomEnv(SPACES["dict"]),
        "MultiInputPolicy",
        prioritized=True,
        n_steps=2,
        **DQN_SETTINGS,
    ),
    "DQN with frames": _make_model_case(DQN, FrameStackEnv, **DQN_SETTINGS),
    "DQN with HER": _make_model_case(
        DQN,
        lambda: BitFlippingEnv(3),
        "MultiInputPolicy",
        replay_buffer_class=HerReplayBuffer,
        **DQN_SETTINGS,
    ),
    "A2C": _make_model_case(A2C, lambda: VecNormalize(make_vec_env("Pendulum-v1")), **SMALL_SETTINGS),
    "A2C with normalize": _make_model_case(
        A2C,
        lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), 0, 100),
        normalize=True,
        **SMALL_SETTINGS,
    ),
    "changed A2C": (
        "model.zip",
        lambda path: make_modified_model().save(path),
        _make_model_case(Changed, lambda: CARTPOLE)[2],
    ),
    "REINFORCE": _make_model_case(REINFORCE, lambda: "TravelTD-v0", **SMALL_SETTINGS),
    "PPO": _make_model_case(
        PPO, lambda: CARTPOLE, n_steps=10, batch_size=5, clip_range_vf=lambda left: left, **SMALL_SETTINGS
    ),
    "SB3's PPO": _make_sb3_case(
        PPO, lambda: RandomEnv(SPACES["dict"]), "MultiInputPolicy", n_steps=10, batch_size=5
    ),
    "SB3's DQN": _make_sb3_case(DQN, lambda: CARTPOLE, "MlpPolicy", buffer_size=50, learning_starts=0),
    "SB3's unusual PPO": ("sb3_model.zip", _write_unusual_sb3_file, _read_unusual_sb3_file),
    "SB3's PPO of 1.6 with overrides": (
        "sb3_model.zip",
        lambda path: shutil.copy(ROOT / "tests" / "fixtures" / "sb3-1.6" / "PPO.zip", path),
        _read_with_overrides,
    ),
    "SB3's normalised DQN": (
        "sb3_model.zip",
        _make_normalized_writer(stable_baselines3.DQN, CARTPOLE),
        DQN.load,
    ),
    "SB3's normalised SAC": (
        "sb3_model.zip",
        _make_normalized_writer(stable_baselines3.SAC, "Pendulum-v1"),
        _read_sb3_policy,
    ),
    "SB3's VecNormalize": (
        "statistics.pkl",
        lambda path: VecNormalize(make_vec_env(CARTPOLE)).save(path),
        lambda path: A2C.load(save_to_buffer(make_small_model(A2C)), CARTPOLE, vec_normalize=path).learn(5),
    ),
    "A3C": _make_model_case(A3C, lambda: CARTPOLE, steps=0, **SMALL_SETTINGS),
    "replay": _make_replay_case(lambda: "TravelTD-v0", n_steps=3, prioritized=True),
    "replay of frames": _make_replay_case(FrameStackEnv),
    "replay in SB3's buffer": _make_replay_case(
        lambda: CARTPOLE, replay_buffer_kwargs={"handle_timeout_termination": False}
    ),
    "SB3's weights": (
        "sb3_model.zip",
        lambda path: A2C("MlpPolicy", CARTPOLE, **SMALL_SETTINGS).learn(10).to_sb3().save(path),
        lambda path: A2C("MlpPolicy", CARTPOLE, **SMALL_SETTINGS).set_parameters(path),
    ),
    "demonstrations": _make_demonstrations_case(
        "demonstrations.zip", lambda path: _record_demonstrations().save(path)
    ),
    "demonstrations as .npz": _make_demonstrations_case("demonstrations.npz", _write_npz),
    "demonstrations as CSV": _make_demonstrations_case("demonstrations.csv", _write_csv),
    "reward": (
        "reward.zip",
        lambda path: LearnedReward(CARTPOLE, [4]).save(path),
        lambda path: LearnedReward.load(path)(np.zeros((2, 4)), [0, 1]),
    ),
    "run": (
        "run.json",
        lambda path: RunSpec("dqn", CARTPOLE).write(path.parent),
        lambda path: RunSpec.read(path.parent),
    ),
    "CSV log": _make_log_case("progress.csv", "csv"),
    "JSON log": _make_log_case("progress.json", "json"),
    "TensorBoard log": _make_log_case("events.out.tfevents.", "tensorboard"),
    "Monitor log": _make_log_case("monitor.csv", "csv"),
}


def corrupt_file(data, rng):
    """Return a description of a random corruption of `data`, and the corrupted bytes.

    A corrupted zip member gets a valid checksum, since the checksum would otherwise reject every case.
    """
    if not zipfile.is_zipfile(io.BytesIO(data)) or rng.random() < 0.2:
        return _corrupt_member(data, rng)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = "data" if "data" in members else "contents.json"
    name = document if document in members and rng.random() < 0.6 else rng.choice(list(members))
    description, members[name] = _corrupt_member(members[name], rng)
    with zipfile.ZipFile(result := io.BytesIO(), "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    return f"{name}: {description}", result.getvalue()


def _corrupt_member(data, rng):
    if rng.random() < 0.85:
        if data.startswith(b"\x93NUMPY"):
            return _corrupt_array(np.load(io.BytesIO(data)), rng)
        if data.startswith(b"{") and b'"format"' in data[:20]:
            return _corrupt_document(json.loads(data), rng)
        if data.startswith(b"{") and b'":serialized:"' in data:
            corrupt = _corrupt_pickled_entry if rng.random() < 0.6 else _corrupt_document
            return corrupt(json.loads(data), rng)
    offset, random_bytes = rng.integers(len(data) + 1), rng.bytes(rng.choice([1, 1, 8]))
    method, corrupted = choose_item(
        rng,
        {
            "truncated": data[:offset],
            "overwritten": data[:offset] + random_bytes + data[offset + len(random_bytes) :],
            "zeroed": data[:offset] + bytes(len(data) - offset),
            "inserted": data[:offset] + random_bytes + data[offset:],
        },
    )
    return f"{method} at {offset}", corrupted


def _corrupt_pickled_entry(document, rng):
    """Corrupt one of SB3's pickles inside its base64 encoding, so that the encoding stays valid."""
    entries = {
        name: entry for name, entry in document.items() if isinstance(entry, dict) and ":serialized:" in entry
    }
    name, entry = choose_item(rng, entries)
    content = bytearray(base64.b64decode(entry[":serialized:"]))
    index = rng.integers(len(content))
    content[index] = rng.integers(256)
    entry[":serialized:"] = base64.b64encode(content).decode()
    return f"byte {index} of {name} = {content[index]}", json.dumps(document).encode()


def _corrupt_array(array, rng):
    with_invalid_values = array.copy()
    with np.errstate(all="ignore"):
        with_invalid_values.flat[rng.integers(with_invalid_values.size or 1) :: 5] = np.array(
            rng.choice([-1, 1e9, np.nan, 200])
        ).astype(with_invalid_values.dtype)
        choices = {
            "invalid values": with_invalid_values,
            "flat": array.ravel(),
            "short": np.atleast_1d(array)[:-1],
            "deep": array[None],
        }
        choices |= {f"as {dtype}": array.astype(dtype) for dtype in ("f8", "i1", "U2", ">f4", "c8")}
    method, corrupted = choose_item(rng, choices)
    np.save(result := io.BytesIO(), corrupted)
    return method, result.getvalue()


def _corrupt_document(document, rng):
    """Replace or delete one value. It descends level by level, so that long lists are not favoured."""
    node, path = document, []
    while True:
        key = list(node)[rng.integers(len(node))] if isinstance(node, dict) else rng.integers(len(node))
        path.append(str(key))
        if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.1:
            break
        node = node[key]
    if (choice := rng.integers(len(INVALID_VALUES) + 1)) == len(INVALID_VALUES):
        del node[key]
    else:
        node[key] = INVALID_VALUES[choice]
    return f"{'.'.join(path)} = {[*INVALID_VALUES, 'nothing'][choice]!r}", json.dumps(document).encode()


def choose_item(rng, choices):
    return list(choices.items())[rng.integers(len(choices))]
