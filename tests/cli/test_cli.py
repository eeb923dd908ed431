"""The commands of `rl-plugins`, end to end."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from PIL import Image
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from probes import ROOT, CounterEnv, get_cartpole_expert_action, get_weights, require_feature
from rl_plugins import A2C, DQN, PPO, Demonstrations, find_faults
from rl_plugins.cli.main import main
from rl_plugins.storage.model_file import read_model_summary


def run_main(line):
    return main(line.split())


def read_logged_steps(path):
    return [int(row["time/total_timesteps"]) for row in csv.DictReader(Path(path).read_text().splitlines())]


@pytest.mark.slow
def test_td_demo_prints_the_worked_example_and_saves_a_new_plot(capsys):
    Path("travel-td.png").write_text("mine")
    assert run_main("demo") == 0
    text = capsys.readouterr().out
    for line in (
        "Predicted +1000",
        "TD target +900",
        "TD error +100",
        "Actual +860",
        r"New York +860\.\d +860\.0 +860\.0",
    ):
        assert re.search(line, text)
    assert "New York -> Washington DC -> Atlanta: 860 minutes" in text
    assert Image.open("travel-td-2.png").size == (1400, 450)
    assert Path("travel-td.png").read_text() == "mine"


@pytest.mark.slow
def test_baseline_demo_shows_unbiased_gradients_and_lower_variance(capsys):
    assert run_main("demo baseline") == 0
    text = capsys.readouterr().out
    rows = re.findall(r"(\S+) +(\S+) +([\d,]+) +([\d.]+) \(by chance: ([\d.]+)\)", text)
    variances = {
        (weight, baseline): int(variance.replace(",", "")) for weight, baseline, variance, *_ in rows
    }
    assert len(rows) == 6 and min(variances, key=variances.get) == ("to_go", "value")
    assert all(float(error) < 3 * float(standard_error) for *_, error, standard_error in rows)
    assert re.findall(r"([+-])\d\.\d\d +([+-])", text) == [("+", "+"), ("-", "-"), ("-", "+")]
    assert Image.open("baseline.png").size == (1400, 450)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["reinforce", "a2c", "a3c"])
def test_each_policy_gradient_trains_resumes_and_is_scored(algorithm, capsys):
    assert run_main(f"train {algorithm} TravelTD-v0 --out run --n-envs 2 --set ent_coef=0.02") == 0
    assert run_main("train --resume run --steps 41000") == 0
    assert (
        41_000
        <= read_model_summary("run/model").steps
        == read_logged_steps("run/progress-2.csv")[-1]
        < 41_064
    )
    assert "calibration/bias" in Path("run/progress.csv").read_text()
    shutil.copy("run/model.zip", "alone.zip")
    assert run_main("eval run") == run_main("eval alone --env TravelTD-v0") == 0
    assert capsys.readouterr().out.count("mean return -860.00 ± 0.00") == 2


def test_parallel_seeds_match_single_seed_runs(capsys):
    assert run_main("train a2c CartPole-v1 --steps 3200 --seed 4 --seeds 3 --jobs 2 --out all") == 0
    assert run_main("train a2c CartPole-v1 --steps 3200 --seed 6 --out one") == 0
    assert [path.name for path in sorted(Path("all").glob("[!.]*"))] == ["seed-4", "seed-5", "seed-6"]
    single_run_weights, same_seed_weights, other_seed_weights = (
        get_weights(A2C.load(f"{run}/model")) for run in ("one", "all/seed-6", "all/seed-5")
    )
    np.testing.assert_allclose(same_seed_weights, single_run_weights, atol=1e-5)
    assert np.abs(other_seed_weights - single_run_weights).max() > 0.1
    assert run_main("report all") == 0 and "Runs 3, " in capsys.readouterr().out
    assert run_main("eval all --episodes 2") == 0 and "over 3 seeds, with a 95%" in capsys.readouterr().out
    assert run_main("export all") == 1 and "several seeds" in capsys.readouterr().err


@pytest.mark.slow
def test_failing_seed_does_not_stop_the_other_seeds(capsys):
    Path("failing_seed.py").write_text("""
import gymnasium as gym
class FailingSeed(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        assert seed != 0, "injected failure"
        return self.env.reset(seed=seed)
gym.register("FailingSeed-v0", lambda: FailingSeed(gym.make("TravelTD-v0")))
""")
    assert (
        run_main("train dqn failing_seed:FailingSeed-v0 --no-check --steps 200 --seeds 2 --jobs 1 --out all")
        == 1
    )
    assert re.search(r"(?s)seed-0 failed.*injected failure", capsys.readouterr().err)
    assert [read_model_summary(f"all/seed-{seed}/model").steps for seed in (0, 1)] == [0, 200]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize(
    ("line", "run", "signal_number"),
    [
        ("a3c CartPole-v1", "run", signal.SIGTERM),
        ("a2c CartPole-v1 --seeds 2 --jobs 1", "run/seed-0", signal.SIGINT),
        *(
            pytest.param(line, run, getattr(signal, "SIGHUP", None))
            for line, run in (
                ("a3c CartPole-v1", "run"),
                ("a2c CartPole-v1 --seeds 2 --jobs 1", "run/seed-0"),
            )
        ),
        pytest.param(
            "a2c CartPole-v1 --seeds 2 --jobs 1 --ray",
            "run/seed-0",
            signal.SIGINT,
        ),
    ],
)
def test_signal_to_the_process_group_saves_the_run(line, run, signal_number):
    if "--ray" in line:
        require_feature("Ray")
    arguments = [sys.executable, "-m", "rl_plugins", "train", *line.split(), "--steps", "1e9", "--out", "run"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, start_new_session=True, **pipes) as process:
        # The bar is redrawn, and ends a line, once there is progress.
        assert any(re.search(r"\| [1-9]\d*/", bar) for bar in process.stderr)
        os.killpg(process.pid, signal_number)
        out, errors = process.communicate(timeout=60)
    assert "--resume run" in out and "Traceback" not in errors and process.returncode == 128 + signal_number
    assert read_model_summary(f"{run}/model").steps >= read_logged_steps(f"{run}/progress.csv")[-1] > 0


def test_eval_records_a_trained_run_as_gif_and_mp4(capsys):
    assert run_main("train DQN TravelTD-v0 --tensorboard") == 0
    assert list(Path("runs/dqn-TravelTD-v0").glob("events.*"))
    assert read_logged_steps("runs/dqn-TravelTD-v0/progress.csv") == list(range(100, 20_001, 100))
    assert run_main("eval runs/dqn-TravelTD-v0 --video trip.gif") == 0
    assert run_main("eval runs/dqn-TravelTD-v0/model --video trip.mp4 --episodes 2") == 0
    assert capsys.readouterr().out.count("mean return -860.00 ± 0.00") == 2
    assert Image.open("trip.gif").n_frames == imageio.get_reader("trip.mp4").count_frames() == 3
    assert run_main("eval runs/dqn-TravelTD-v0 --video trip.gif") == 1


def test_arguments_reach_the_model_and_the_env(capsys):
    line = "train dqn TravelTD-v0 --steps 4e2 --n-envs 2 --out run --set gamma=0.5 double=TRUE"
    assert run_main(f"{line} policy=DuelingPolicy --env-arg start=Raleigh --seed 3") == 0
    model = DQN.load("run/model")
    assert (model.gamma, model.double, model.n_envs, model.seed, model.num_timesteps) == (
        0.5,
        True,
        2,
        3,
        400,
    )
    assert run_main("eval run") == 0
    assert "mean length 1.0" in capsys.readouterr().out


def test_run_directory_is_never_overwritten(capsys):
    for _ in range(2):
        assert run_main("train dqn FrozenLake-v1 --steps 200") == 0
    assert sorted(path.name for path in Path("runs").iterdir()) == [
        "dqn-FrozenLake-v1",
        "dqn-FrozenLake-v1-2",
    ]
    original_bytes = Path("runs/dqn-FrozenLake-v1/model.zip").read_bytes()
    assert run_main("train dqn CartPole-v1 --steps 8 --out runs/dqn-FrozenLake-v1") == 1
    assert "--resume" in capsys.readouterr().err
    assert Path("runs/dqn-FrozenLake-v1/model.zip").read_bytes() == original_bytes


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_saves_and_the_run_resumes_only_after_it_exits(signal_number, capsys):
    arguments = ["train", "dqn", "CartPole-v1", "--steps", "1e7", "--out", "run"]
    with subprocess.Popen(
        [sys.executable, "-m", "rl_plugins", *arguments], stdout=subprocess.PIPE, text=True
    ) as process:
        log, deadline = Path("run/progress.csv"), time.monotonic() + 120
        while (
            not (log.exists() and log.stat().st_size)
            and time.monotonic() < deadline
            and process.poll() is None
        ):
            time.sleep(0.05)
        second_status = run_main("train --resume run --steps 100")
        process.send_signal(signal_number)
        assert second_status == 1 and "another command is training in run" in capsys.readouterr().err
        assert "rl-plugins train --resume run" in process.communicate(timeout=60)[0]
    assert process.returncode == 128 + signal_number
    stopped_model, first_log = DQN.load("run/model"), log.read_bytes()
    assert len(stopped_model.replay_buffer) == stopped_model.num_timesteps == read_logged_steps(log)[-1]

    assert run_main(f"train --resume run --steps {stopped_model.num_timesteps + 1000}") == 0
    resumed_model = DQN.load("run/model")
    assert 1000 <= resumed_model.num_timesteps - stopped_model.num_timesteps < 1004
    assert resumed_model.exploration_rate < stopped_model.exploration_rate
    assert read_logged_steps("run/progress-2.csv")[0] > stopped_model.num_timesteps
    assert log.read_bytes() == first_log


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_fine_tuning_keeps_its_source_and_takes_new_settings(capsys):
    Demonstrations.record(get_cartpole_expert_action, "CartPole-v1", 2, seed=0).save("demos")
    assert run_main("imitate bc demos.zip CartPole-v1 --steps 50 --out clone") == 0
    clone = read_directory("clone")
    assert run_main("train --resume clone --steps 400 --set learning_rate=0 gamma=0.5 n_steps=100") == 0
    tuned = PPO.load("clone-tuned/model")
    assert (tuned.gamma, tuned.num_timesteps, read_directory("clone")) == (0.5, 400, clone)
    assert tuned.policy.action_net.weight.equal(A2C.load("clone/model").policy.action_net.weight)

    assert run_main("train --resume clone-tuned --steps 800") == 0
    source = read_directory("clone-tuned")
    assert run_main("train --resume clone-tuned --out again --steps 1200 --set learning_rate=0.01") == 0
    assert [read_model_summary(f"{run}/model").steps for run in ("clone-tuned", "again")] == [800, 1200]
    assert (get_weights(PPO.load("again/model")) != get_weights(tuned)).any() and read_directory(
        "clone-tuned"
    ) == source
    assert run_main("train --resume clone --out again") == 1 and "is in use" in capsys.readouterr().err


def test_nan_reward_ends_the_run_with_finite_weights(capsys, monkeypatch):
    def make_env():
        return gym.wrappers.TransformReward(
            CounterEnv(1000), lambda reward: np.nan if reward == 150 else reward
        )

    monkeypatch.setitem(gym.registry, "Broken-v0", gym.envs.registration.EnvSpec("Broken-v0", make_env))
    assert run_main("train dqn Broken-v0 --out run") == 1
    assert "non-finite reward at step 150" in capsys.readouterr().err
    model = DQN.load("run/model")
    assert model.num_timesteps == 149
    assert np.isfinite(get_weights(model)).all()
    [finding, *_] = find_faults("run")
    assert finding.kind == "crashed" and "NonFiniteError: non-finite reward at step 150" in finding.evidence


def test_eval_applies_the_saved_normalisation(capsys):
    model = DQN.tuned(VecNormalize(make_vec_env("CartPole-v1")), seed=0).learn(3000)
    model.save("model")
    model.get_env().training = False
    model.get_env().seed(0)
    expected, _ = evaluate_policy(model, model.get_env(), 3)
    assert run_main("eval model") == 1
    assert run_main("eval model --env CartPole-v1 --episodes 3") == 0
    assert f"mean return {expected:.2f}" in capsys.readouterr().out


@pytest.fixture
def version_1_run():
    return Path(shutil.copytree(ROOT / "tests" / "fixtures" / "run-v1", "old"))


def test_version_1_run_resumes(version_1_run):
    assert run_main("train --resume old --steps 300") == 0
    assert DQN.load(version_1_run / "model").num_timesteps == 300
    assert json.loads((version_1_run / "run.json").read_text())["version"] == 1


def test_version_2_run_resumes_with_its_action_bounds():
    shutil.copytree(ROOT / "tests" / "fixtures" / "run-v2", "old")
    assert run_main("train --resume old --steps 64") == run_main("eval old --best --episodes 1") == 0
    model = PPO.load("old/model")
    assert (model.num_timesteps, model.action_space.high[0], model.policy.action_space.high[0]) == (64, 20, 1)
    assert (model.normalizer.obs_moments.sample_count > 64).all()


def test_run_json_with_a_missing_key_is_refused(version_1_run, capsys):
    spec_fields = json.loads((version_1_run / "run.json").read_text())
    del spec_fields["env_arguments"]
    (version_1_run / "run.json").write_text(json.dumps(spec_fields))
    assert run_main("eval old") == 1
    assert "env_arguments is missing" in capsys.readouterr().err


def test_run_json_cannot_import_a_module(version_1_run, capsys, monkeypatch):
    Path("untrusted.py").write_text("open('marker', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    spec_fields = json.loads((version_1_run / "run.json").read_text())
    (version_1_run / "run.json").write_text(json.dumps(spec_fields | {"env": "untrusted:TravelTD-v0"}))
    assert run_main("eval old") == run_main("train --resume old --steps 300") == 1
    assert capsys.readouterr().err.count("would import a module") == 2
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train dqn CartPol-v1", "CartPole"),
        ("train dqn Pendulum-v1", "Discrete"),
        ("train dqn", "give an algorithm and an env"),
        ("train dqn CartPole-v1 --set gama=1", "does not take gama"),
        ("train dqn CartPole-v1 --set gamma=high", "gamma"),
        ("train dqn CartPole-v1 --set policy_kwargs={'depth':3}", "depth"),
        ("train dqn CartPole-v1 --device abacus", "abacus"),
        ("train dqn TravelTD-v0 --env-arg trafic=1", "trafic"),
        ("train --resume nowhere", "not a run directory"),
        ("train --resume old", "already taken"),
        ("train --resume old --seed 1", "keeps its settings"),
        ("train a2c CartPole-v1 --set double=true", "does not take double"),
        ("train a3c CartPole-v1 --set n_workers=0 --seeds 2", "n_workers"),
        ("train a2c CartPole-v1 --seeds 2 --device abacus", "abacus"),
        ("train a2c CartPole-v1 --ray", "for several --seeds"),
        ("train a3c CartPole-v1 --seeds 2 --ray --set backend=ray", "not both"),
        ("train a3c CartPole-v1 --normalize", "cannot share"),
        ("train ppo CartPole-v1 --wrapper Nothing", "no such class as Nothing"),
        ("train ppo CartPole-v1 --wrapper RecordVideo('x')", "not for training"),
        ("train ppo CartPole-v1 --set policy_kwargs=dict(activation_fn=os.system)", "os:system"),
        ("train --config old/model.zip", "cannot read"),
        ("eval old --best", "--eval-every"),
        ("eval nowhere", "no file"),
        ("eval old --env CartPole-v1", "do not match"),
        ("eval old --video a.avi", ".gif or .mp4"),
        ("demo --out picture.txt", ".png"),
    ],
)
def test_invalid_command_prints_its_error_and_creates_no_file(line, message, capsys, version_1_run):
    if "backend=ray" in line:
        require_feature("Ray")
    assert run_main(line) == 1
    assert message in capsys.readouterr().err
    assert list(Path().iterdir()) == [version_1_run]
