"""`train` leaves all preprocessing to the model, and runs of release 0.6.0 are upgraded to that."""

import csv
import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

import raw_envs  # noqa: F401
from commands import parse_returns, read_files, run_command
from probes import ROOT, get_stored_transitions, get_weights
from rl_plugins import A2C, DQN, PPO, REINFORCE, Demonstrations, MaskablePPO, export_onnx
from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.cli.scoring import read_best_score
from rl_plugins.storage import atomic

FIXTURES = ROOT / "tests" / "fixtures"


class Heater(gym.Env):
    """The best action, in [0, 100], is a tenth of the observation. That comes from the global generator."""

    observation_space = gym.spaces.Box(0, 1000, (1,))
    action_space = gym.spaces.Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([np.random.uniform(200, 800)])
        return self.obs, {}

    def step(self, action):
        reward = -abs(float(action[0] - self.obs[0] / 10))
        return self.reset()[0], reward, False, False, {}


gym.register("GlobalHeater-v0", Heater, max_episode_steps=20, disable_env_checker=True)


def run_graph(path, obs):
    return pytest.importorskip("onnxruntime").InferenceSession(path).run(None, {"obs": np.float32(obs)})[0]


def copy_fixture(name):
    """Copy a run to the directory "run", and return the actions that its release gave."""
    shutil.copytree(FIXTURES / name, "run")
    return json.loads(Path("run/expected-actions.json").read_text())


def test_copied_model_predicts_and_exports_actions_in_env_units():
    run_command("train ppo GlobalHeater-v0 --steps 16384 --no-check --out run --set gamma=0 n_steps=512")
    shutil.move("run/model.zip", "copy.zip")
    shutil.rmtree("run")
    obs, model = np.float32([[200], [500], [800]]), PPO.load("copy.zip")
    actions = model.predict(obs, deterministic=True)[0]
    np.testing.assert_allclose(actions, obs / 10, atol=8)
    assert parse_returns(run_command("eval copy.zip"))[0] > -8 * 20

    pytest.importorskip("onnxruntime")
    run_command("export copy.zip")
    export_onnx(model, "python.onnx")
    for path in ("copy.onnx", "python.onnx"):
        np.testing.assert_allclose(run_graph(path, obs), actions, rtol=1e-4)


@pytest.mark.parametrize(
    ("agent", "env_id", "env_count", "settings"),
    [
        (PPO, "Boiler-v0", 1, {"n_steps": 64, "gamma": 0.9}),
        (PPO, "Boiler-v0", 3, {"n_steps": 64}),
        (A2C, "GlobalHeater-v0", 4, {}),
        (REINFORCE, "Inventory-v0", 2, {}),
        (DQN, "Inventory-v0", 2, {"learning_starts": 50}),
        (MaskablePPO, "Loading-v0", 2, {"n_steps": 64}),
    ],
)
def test_train_gives_the_weights_of_python_from_the_same_seed(agent, env_id, env_count, settings):
    assignments = " ".join(f"{name}={value}" for name, value in ({"gamma": 0.95} | settings).items())
    run_command(
        f"train {agent.name} {env_id} --steps 768 --seed 7 --n-envs {env_count} --out run --no-check "
        f"--eval-every 200 --eval-episodes 1 --set {assignments}"
    )
    env = make_vec_env(lambda: gym.make(env_id), env_count)
    policy = "MultiInputPolicy" if agent is MaskablePPO else "MlpPolicy"
    model = agent(policy, env, normalize=True, seed=7, **{"gamma": 0.95} | settings)
    initial_weights, trained = get_weights(model), agent.load("run/model")
    np.testing.assert_array_equal(get_weights(trained), get_weights(model.learn(768)))
    np.testing.assert_equal(trained.normalizer.state_dict(), model.normalizer.state_dict())
    assert (get_weights(trained) != initial_weights).any()
    assert "td/error_mean" in Path("run/progress.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixture", "name"),
    [
        ("run-v2-bounds", "best_model.zip"),
        pytest.param("run-v2-bounds", "model.zip"),
        pytest.param("run-v2-replay", "model.zip"),
        pytest.param("run-v3", "model.zip"),
    ],
)
def test_stored_run_exports_and_records_the_actions_of_its_release(fixture, name):
    pytest.importorskip("onnxruntime")
    expected, source = copy_fixture(fixture), "run --best" if name == "best_model.zip" else "run"
    files = read_files("run")
    run_command(f"export {source} --out policy.onnx")
    np.testing.assert_allclose(run_graph("policy.onnx", expected["observations"]), expected[name], rtol=1e-4)
    run_command(f"record {source} --episodes 2")
    demonstrations = Demonstrations.load("demonstrations.zip")
    actions = run_graph("policy.onnx", demonstrations.observations)
    np.testing.assert_allclose(demonstrations.actions, actions, rtol=1e-3, atol=0.01)
    assert read_files("run") == files


@pytest.mark.parametrize(
    ("fixture", "source", "expected_return"),
    [
        ("run-v2-bounds", "run", 89993.08),
        ("run-v2-bounds", "run --best", 93155.30),
        ("run-v2-replay", "run", -153230.52),
    ],
)
def test_version_2_run_scores_what_its_release_printed(fixture, source, expected_return):
    copy_fixture(fixture)
    output = run_command(f"eval {source} --episodes 2")
    assert parse_returns(output) == [pytest.approx(expected_return, rel=1e-4)]


def assert_expected_actions(path, expected, name):
    """Assert that a copy of `path`, without run.json, predicts the actions `expected[name]`."""
    model = PPO.load(shutil.copy(path, "copy.zip"))
    actions = model.predict(np.float32(expected["observations"]), deterministic=True)[0]
    np.testing.assert_allclose(actions, expected[name], rtol=1e-4)


@pytest.mark.parametrize("completed_write_count", range(4))
def test_interrupted_upgrade_of_a_version_2_run_loses_nothing(completed_write_count, monkeypatch):
    """The upgrade writes best_model.zip, model.zip and run.json. The fourth write belongs to training."""

    class SimulatedKill(BaseException):
        pass

    def fsync_or_kill(_):
        if next(writes, None) is None:
            raise SimulatedKill

    expected, writes = copy_fixture("run-v2-bounds"), iter(range(completed_write_count))
    scores = [run_command(f"eval run --episodes 1 {option}") for option in ("", "--best")]
    best_score = read_best_score(Path("run"))
    with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(atomic.os, "fsync", fsync_or_kill)
        run_command("train --resume run --steps 1025")
    assert [run_command(f"eval run --episodes 1 {option}") for option in ("", "--best")] == scores
    assert RunSpec.read(Path("run")).version == (3 if completed_write_count == 3 else 2)

    # Without an update or a new best score, the upgraded files must act as the original ones.
    with monkeypatch.context() as patch:
        patch.setattr(PPO, "learn", lambda model, *_, **__: model)
        run_command("train --resume run --steps 1025", expected_status=1)
    for name in ("model.zip", "best_model.zip"):
        assert_expected_actions(Path("run", name), expected, name)
    assert read_best_score(Path("run")) == best_score
    assert (
        json.loads(Path("run/run.json").read_text()).keys()
        == json.loads((FIXTURES / "run-v3/run.json").read_text()).keys()
    )


def test_version_2_run_is_fine_tuned_with_its_bounds_and_stays_unchanged():
    copy_fixture("run-v2-bounds")
    files = read_files("run")
    run_command("train --resume run --out tuned --steps 1152")
    assert read_files("run") == files and PPO.load("tuned/model").num_timesteps == 1152
    assert PPO.load("tuned/model").normalizer.action_bounds.tolist() == [[0, 0], [5000, 100]]
    output = Path("tuned/progress.csv").read_text().splitlines()
    initial_score = float(output[1].split(",")[output[0].split(",").index("eval/mean_reward")])
    source_score = parse_returns(run_command(f"eval run --episodes 2 --seed {2**31}"))[0]
    # The first reset has added its observations to the statistics by then.
    assert initial_score == pytest.approx(source_score, rel=1e-3)


def test_version_2_dqn_resumes_with_its_replay_and_statistics():
    copy_fixture("run-v2-replay")
    old_model = DQN.load("run/model")
    run_command("train --resume run --steps 180")
    model = DQN.load("run/model")
    assert (model.num_timesteps, len(model.replay_buffer)) == (180, 180)
    np.testing.assert_array_equal(
        [row[0] for row in get_stored_transitions(model)[:160]],
        [row[0] for row in get_stored_transitions(old_model)],
    )
    old_count = old_model.get_vec_normalize_env().obs_rms.count
    assert old_count + 20 <= model.normalizer.obs_moments.sample_count[0] <= old_count + 22


@pytest.mark.slow
def test_version_2_seeds_are_all_upgraded_and_scored():
    for seed in (0, 1):
        shutil.copytree(FIXTURES / "run-v2-bounds", f"all/seed-{seed}")
    run_command("train --resume all/seed-1 --steps 1152")
    Path("all/run.json").touch()  # Release 0.6.0 left it if it was killed during the set-up.
    assert "is in use" in run_command("train ppo Boiler-v0 --no-check --out all", expected_status=1)
    output = run_command("train --resume all --steps 1152 --import raw_envs")
    assert "Score of seed-0" in output and "Score of seed-1" in output
    np.testing.assert_array_equal(*(get_weights(PPO.load(f"all/seed-{seed}/model")) for seed in (0, 1)))


def test_version_3_run_resumes_and_repeats_from_its_run_json():
    expected = copy_fixture("run-v3")
    assert_expected_actions("run/best_model.zip", expected, "best_model.zip")
    assert "with max_episode_steps=10" in run_command("train --resume run --steps 320")
    run_command("train --config run/run.json --no-check --out repeated")
    assert Path("repeated/run.json").read_text() == Path("run/run.json").read_text()


def test_fine_tune_of_a_finished_run_gets_a_whole_learning_rate_schedule():
    run_command("train a2c CartPole-v1 --steps 200 --set learning_rate=[1e-3,0] n_steps=5 --out run")
    run_command("train --resume run --steps 220 --out tuned")
    with Path("tuned/progress.csv").open() as log:
        rates = [float(rate) for row in csv.DictReader(log) if (rate := row["train/learning_rate"])]
    assert max(rates) == pytest.approx(7.5e-4)
