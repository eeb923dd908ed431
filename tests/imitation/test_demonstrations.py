import csv
import json
import warnings
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from probes import ACTIONS, ROOT, SPACES, CounterEnv, RandomEnv, require_feature
from rl_plugins import A2C, Demonstrations, ModelFileError
from rl_plugins.imitation import importers
from rl_plugins.storage import archive

SPACE_PAIR = spaces.Box(-9, 9, (2,)), spaces.Discrete(3, start=-1)
OBS = [[0.5, 1], [1.5, -2], [2.5, 3], [3.5, 4], [4.5, 5]]
STEP_ACTIONS = [-1, 0, 1, 1, 0]
VALID_CSV = """episode,obs_0,obs_1,action,reward,terminated
0,0.5,1,-1,1,0
0,1.5,-2,0,1,1
1,2.5,3,1,2,0
1,3.5,4,1,2,0
1,4.5,5,0,2,0
"""


def assert_same_demonstrations(actual, expected):
    np.testing.assert_equal(
        *({**vars(x), "observation_space": 0, "action_space": 0} for x in (actual, expected))
    )
    assert (actual.observation_space, actual.action_space) == (
        expected.observation_space,
        expected.action_space,
    )


def make_example():
    return Demonstrations(SPACE_PAIR, OBS, STEP_ACTIONS, terminated=[0, 1, 0, 0, 0], rewards=[1, 1, 2, 2, 2])


def load_csv_text(text, encoding="utf-8", **options):
    Path("steps.csv").write_text(text, encoding=encoding)
    return Demonstrations.load("steps.csv", SPACE_PAIR, **options)


def test_episode_lengths_terminations_and_returns_are_derived_from_steps():
    demos = make_example()
    assert (demos.lengths.tolist(), demos.terminated.tolist(), demos.returns.tolist()) == (
        [2, 3],
        [True, False],
        [2, 6],
    )
    assert demos.get_next_observations()[1].tolist() == [True, False, True, True, False]
    assert repr(demos) == "2 episodes of 5 steps in all, with a mean return of 4.00"
    assert Demonstrations(SPACE_PAIR, OBS, STEP_ACTIONS, episodes=list("aabbb")).terminated is None
    assert Demonstrations(SPACE_PAIR, OBS, STEP_ACTIONS, dones=[0, 1, 0, 0, 1]).terminated is None
    with_truncated = Demonstrations(
        SPACE_PAIR, OBS, STEP_ACTIONS, dones=[0, 1, 0, 0, 1], truncated=[0, 0, 0, 0, 1]
    )
    assert with_truncated.terminated.tolist() == [True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": OBS[:4]}, "4 observations and 5 actions"),
        ({"observations": [*OBS[:3], [1, 2, 3], OBS[4]]}, r"episode 1, step 1: the shape is \(3,\)"),
        ({"observations": np.zeros((5, 3))}, r"episode 0, step 0: the shape is \(3,\)"),
        ({"observations": [*OBS[:4], [0, np.nan]]}, "episode 1, step 2: nan is not a finite"),
        ({"observations": [*OBS[:4], [0, 1e300]]}, "episode 1, step 2: inf is not a finite"),
        ({"actions": [0, 2, 0, 0, 0]}, "episode 0, step 1: 2 is outside"),
        ({"actions": [0, 0, 0.5, 0, 0]}, "episode 1, step 0: 0.5 is not a whole"),
        ({"actions": [0, 0, "left", 0, 0]}, "episode 1, step 0: 'left' is not numeric"),
        ({"actions": []}, "no actions"),
        ({"rewards": [0, 0, 0, np.inf, 0]}, "rewards at episode 1, step 1"),
        ({"episodes": [0, 0, 1, 0, 0]}, "episode 0 reappears at step 3"),
        ({"terminated": [1, 0, 0, 0, 0]}, "marked as ended at step 0, but has later steps"),
        ({"env": (spaces.Box(0, 1, (2,)), spaces.Box(-1, 0.5, (1,)))}, "episode 1, step 0: 1 is outside"),
        ({"env": None}, "env must be"),
    ],
)
def test_invalid_array_error_names_episode_and_step(change, message):
    with pytest.raises(ValueError, match=message):
        Demonstrations(
            **{"env": SPACE_PAIR, "observations": OBS, "actions": STEP_ACTIONS, "episodes": [0, 0, 1, 1, 1]}
            | change
        )


def test_from_episodes_accepts_dicts_and_objects_with_optional_final_observation():
    first = {"observations": OBS[:2], "actions": STEP_ACTIONS[:2], "rewards": [1, 1], "terminated": True}
    second = SimpleNamespace(obs=OBS[2:], acts=STEP_ACTIONS[2:], rews=[2, 2, 2], terminated=False, infos=None)
    assert_same_demonstrations(Demonstrations.from_episodes(SPACE_PAIR, [first, second]), make_example())
    with_final_obs = Demonstrations.from_episodes(SPACE_PAIR, [{"obs": OBS, "acts": STEP_ACTIONS[:4]}])
    assert with_final_obs.get_next_observations()[0].tolist() == OBS[1:]
    with pytest.raises(ValueError, match="episode 1: it has 2 actions and 5 observations"):
        Demonstrations.from_episodes(SPACE_PAIR, [first, first | {"observations": OBS}])
    with pytest.raises(ValueError, match=r"observations is \(3,\) in episode 1"):
        Demonstrations.from_episodes(SPACE_PAIR, [first, first | {"observations": np.zeros((2, 3))}])


@pytest.mark.parametrize(
    ("space", "actions"), list(zip(SPACES.values(), [*ACTIONS.values()] * 2, strict=False))
)
def test_recorded_demonstrations_round_trip_for_every_space(space, actions):
    demos = Demonstrations.record(lambda _: actions.sample(), RandomEnv(space, actions), 3, seed=0)
    assert len(demos.lengths) == 3
    demos.save("demos")
    assert_same_demonstrations(Demonstrations.load("demos"), demos)


def test_record_keeps_final_observations_and_splits_episodes_evenly_among_envs():
    envs = DummyVecEnv([lambda: CounterEnv(1), lambda: CounterEnv(4, truncate=True)])
    demos = Demonstrations.record(lambda obs: int(obs[0]) % 2, envs, 4)
    assert (demos.lengths.tolist(), demos.terminated.tolist()) == ([1, 1, 4, 4], [True, True, False, False])
    assert (
        demos.get_next_observations()[0].ravel().tolist()
        == demos.rewards.tolist()
        == [1, 1, 1, 2, 3, 4, 1, 2, 3, 4]
    )
    assert demos.actions.tolist() == [0, 0, 0, 1, 0, 1, 0, 1, 0, 1]
    with pytest.raises(ValueError, match="episode 0, step 2: 2 is outside"):
        Demonstrations.record(lambda obs: obs[0], CounterEnv(5), 1)


@pytest.mark.parametrize("algorithm", [sb3.A2C, A2C])
def test_record_normalizes_teacher_inputs_and_stores_raw_observations(algorithm):
    envs = VecNormalize(make_vec_env("Pendulum-v1"))
    teacher = algorithm("MlpPolicy", envs, seed=0).learn(50)
    demos = Demonstrations.record(teacher, "Pendulum-v1", 1, seed=0)
    np.testing.assert_allclose(np.hypot(*demos.observations[:, :2].T), 1, rtol=1e-5)
    expected = teacher.predict(envs.normalize_obs(demos.observations), deterministic=True)[0]
    np.testing.assert_allclose(demos.actions, expected, atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        VALID_CSV.rstrip(),
        "My trips\n\n" + VALID_CSV.upper().replace("\n1,", "\n\n,,,,,\n1,", 1),
        VALID_CSV.replace(",", ";").replace(".", ","),
        VALID_CSV.replace("obs_0,obs_1", "Observation 1,Observation 2").replace(",", "\t"),
        VALID_CSV.replace("obs_0,obs_1", "state[0],state[1]")
        .replace(",0\n", ",\n")
        .replace(",1\n", ",TRUE\n"),
        VALID_CSV.replace("\n1,2.5", "\n" + VALID_CSV.splitlines()[0] + "\n1,2.5"),
        VALID_CSV.replace("\n", ",note\n"),
    ],
)
def test_csv_loads_in_common_spreadsheet_dialects(text):
    assert_same_demonstrations(load_csv_text(text), make_example())
    assert_same_demonstrations(load_csv_text(text, "utf-16"), make_example())


@pytest.mark.parametrize(
    "format_obs",
    [str, repr, lambda obs: obs.tolist(), lambda obs: [*obs], lambda obs: str(obs).replace(" ", "\n ")],
)
def test_csv_loads_text_labels_and_array_cells(format_obs):
    labels = ["b7e3-41f0"] * 2 + ["red"] * 3
    with Path("steps.csv").open("w", newline="") as file:
        rows = zip(labels, map(format_obs, np.float32(OBS)), STEP_ACTIONS, strict=True)
        csv.writer(file).writerows([("episode", "observation", "action"), *rows])
    demos = Demonstrations.load("steps.csv", SPACE_PAIR)
    assert (demos.observations.tolist(), demos.lengths.tolist()) == (OBS, [2, 3])
    with pytest.raises(ValueError, match=r"line 2 .* has 2 observations, and this env needs 4"):
        Demonstrations.load("steps.csv", "CartPole-v1")


def test_final_observations_are_dropped_unless_all_episodes_have_them():
    episodes = [{"observations": np.zeros((n, 2)), "actions": np.zeros(5, int)} for n in (6, 5, 6)]
    demos = Demonstrations.from_episodes(SPACE_PAIR, episodes)
    assert demos.lengths.tolist() == [5, 5, 5] and demos.final_observations is None
    with pytest.raises(ValueError, match="episode 0 has rewards, and episode 1 has none"):
        Demonstrations.from_episodes(SPACE_PAIR, [episodes[0] | {"rewards": np.ones(5)}, episodes[1]])


def test_csv_loads_custom_headers_and_step_numbers():
    text = "step,Speed,Place,push\n" + "".join(
        f"{t},{o[1]},{o[0]},{a}\n" for t, o, a in zip([1, 2, 1, 2, 3], OBS, STEP_ACTIONS, strict=True)
    )
    demos = load_csv_text(text, columns={"observations": ["place", "speed"], "actions": "push"})
    assert (demos.observations.tolist(), demos.actions.tolist(), demos.lengths.tolist()) == (
        OBS,
        STEP_ACTIONS,
        [2, 3],
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3.5,4,1", "3.5,4,", "line 5 of steps.csv has no value for actions"),
        ("3.5,4,1", "3.5,4,7", "line 5 of steps.csv: 7 is outside"),
        ("3.5,4,1", "nan,4,1", "line 5 of steps.csv: nan is not a finite"),
        ("3.5,4,1", "3.5,4,left", "'left' in line 5"),
        ("4.5,5,0,2,0\n", "4.5", "line 6 of steps.csv has no value"),
        ("reward", "obs_2", "3 columns of observations, and this env needs 2"),
        ("action", "push", "columns seem to be: episode, obs_0, obs_1, push.*columns="),
        ("reward", "step", "does not increase at line 3"),
    ],
)
def test_invalid_csv_error_names_line(old, new, message):
    with pytest.raises(ValueError, match=message):
        load_csv_text(VALID_CSV.replace(old, new))


@given(
    st.lists(
        st.tuples(
            *[st.floats(width=32, allow_nan=False, allow_infinity=False)] * 2,
            st.integers(-1, 1),
            st.booleans(),
        ),
        min_size=1,
    )
)
def test_steps_round_trip_through_csv_and_npz(tmp_path_factory, steps):
    directory, (x, y, actions, terminated) = tmp_path_factory.mktemp("steps"), zip(*steps, strict=True)
    expected = Demonstrations(SPACE_PAIR, np.c_[x, y], actions, terminated=terminated)
    rows = "".join(",".join(map(repr, step)) + "\n" for step in steps)
    (directory / "a.csv").write_text("obs0,obs1,action,terminated\n" + rows)
    np.savez(
        directory / "a.npz", obs=np.c_[x, y], actions=np.c_[list(actions)], terminals=terminated, infos=[{}]
    )
    for name in ("a.csv", "a.npz"):
        assert_same_demonstrations(Demonstrations.load(directory / name, SPACE_PAIR), expected)


def test_invalid_npz_is_rejected(monkeypatch):
    for arrays, message in [
        ({"obs": np.array([{}]), "actions": [0]}, "holds a pickle"),
        ({"obs": OBS, "states": OBS, "actions": STEP_ACTIONS}, "both 'obs' and 'states'"),
        ({"x": OBS}, "no actions and no observations, only x"),
    ]:
        np.savez("bad.npz", **arrays)
        with pytest.raises(ValueError, match=message):
            Demonstrations.load("bad.npz", SPACE_PAIR)
    with pytest.raises(ValueError, match="pass env="):
        Demonstrations.load("bad.npz")
    monkeypatch.setattr(importers, "MAX_NPZ_EXPANSION", 10)
    np.savez_compressed("bad.npz", obs=np.zeros(1000))
    with pytest.raises(ValueError, match="grow by more than 10 bytes"):
        Demonstrations.load("bad.npz", SPACE_PAIR)


def test_demonstrations_fixture_loads_and_corrupt_file_is_rejected():
    assert_same_demonstrations(
        Demonstrations.load(ROOT / "tests" / "fixtures" / "demonstrations-v1.zip"), make_example()
    )
    for corruption in ({"lengths": np.array([2, 4])}, {"actions": np.full(5, 9)}, {"terminated": np.ones(3)}):
        archive.write_archive(
            "bad", "rl_plugins demonstrations", 1, {"demonstrations": vars(make_example()) | corruption}
        )
        with pytest.raises(ModelFileError, match="demonstrations"):
            Demonstrations.load("bad")
    with pytest.raises(ValueError, match="the env has"):
        Demonstrations.load(ROOT / "tests" / "fixtures" / "demonstrations-v1.zip", "CartPole-v1")


def test_from_minari_loads_local_dataset(monkeypatch, tmp_path):
    require_feature("Minari")
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make("CartPole-v1", max_episode_steps=9)
    expected = Demonstrations.record(lambda obs: 1, env, 4, seed=0)
    episodes = []
    for i, (start, n) in enumerate(zip(expected.starts, expected.lengths, strict=True)):
        steps, last = slice(start, start + n), np.arange(n) == n - 1
        episodes.append(
            minari.data_collector.EpisodeBuffer(
                observations=np.vstack([expected.observations[steps], expected.final_observations[i]]),
                actions=expected.actions[steps],
                rewards=expected.rewards[steps],
                terminations=last & expected.terminated[i],
                truncations=last & ~expected.terminated[i],
            )
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It asks for an author, and the like.
        minari.create_dataset_from_buffers("mine-v0", episodes, env)
    assert_same_demonstrations(Demonstrations.from_minari("mine-v0"), expected)

    with pytest.raises(FileNotFoundError, match="download it first"):
        Demonstrations.from_minari("other-v0")
    description = tmp_path / "mine-v0" / "data" / "metadata.json"
    description.write_text(
        json.dumps({k: v for k, v in json.loads(description.read_text()).items() if k != "action_space"})
    )
    with pytest.raises(ValueError, match="does not state its spaces"):
        Demonstrations.from_minari("mine-v0")
