"""`train` and `imitate` keep their work through signals, closed output and a full disk."""

import errno
import io
import os
import signal
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import pytest

from commands import read_files, run_command
from probes import get_cartpole_expert_action
from rl_plugins import A2C, DQN, Demonstrations
from rl_plugins.cli import multi_seed, scoring, signals, trainer
from rl_plugins.cli.main import main
from rl_plugins.cli.run_directories import claim_directory
from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.storage import atomic
from rl_plugins.storage.model_file import read_model_summary

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and terminals")
SMALL_DQN = "train dqn CartPole-v1 --out run --set policy_kwargs=dict(net_arch=[8]) gradient_steps=1"


@pytest.fixture
def call_at_step(monkeypatch):
    """Register Hooked-v0, a CartPole that calls the given function at its 100th step in this process."""

    def register_env(function):
        steps = iter(range(1, 2**62))

        def make_env():
            env = gym.envs.classic_control.CartPoleEnv()
            step = env.step
            env.step = lambda action: (next(steps) == 100 and function(), step(action))[1]
            return env

        spec = gym.envs.registration.EnvSpec("Hooked-v0", make_env, max_episode_steps=50)
        monkeypatch.setitem(gym.registry, "Hooked-v0", spec)

    return register_env


@pytest.fixture
def set_sighup_handler():
    previous_handler = signal.signal(
        signal.SIGHUP, lambda *_: pytest.fail("the command left SIGHUP unhandled")
    )
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, previous_handler)


@pytest.fixture
def limit_file_size(monkeypatch):
    """Make atomic writes under the current directory fail as on a full disk, above a size in bytes."""

    def set_limit(byte_count):
        def fsync(descriptor):
            is_here = any(Path().rglob(atomic.TEMP_FILE_PATTERN.format("*")))
            if is_here and os.fstat(descriptor).st_size > byte_count:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(atomic.os, "fsync", fsync)

    return set_limit


def test_resume_from_an_earlier_checkpoint_keeps_the_best_model(monkeypatch):
    """A kill leaves model.zip as it was last saved, which may be before the best score."""
    scores = iter([1, 500, 2, 3, 114, 115, 116])
    monkeypatch.setattr(scoring, "compute_score", lambda *_: next(scores))
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "save_model", lambda *_: None)
        run_command("train a2c CartPole-v1 --steps 160 --eval-every 80 --out run", expected_status=1)
    best_model = Path("run/best_model.zip").read_bytes()
    assert "scored 500.00" in run_command("train --resume run")
    assert Path("run/best_model.zip").read_bytes() == best_model and next(scores, None) is None


@on_posix
@pytest.mark.parametrize("command", ["train a2c Hooked-v0 --no-check", "imitate gail demos.zip Hooked-v0"])
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_stop_signal_saves_the_run(command, name, call_at_step, set_sighup_handler):
    Demonstrations.record(get_cartpole_expert_action, "CartPole-v1", 1, seed=0).save("demos")
    number = getattr(signal, name)
    # A closing terminal sends SIGHUP more than once.
    call_at_step(lambda: [signal.raise_signal(signal_number) for signal_number in (number, signal.SIGHUP)])
    run_command(f"{command} --steps 1e6 --out run", expected_status=128 + number)
    assert 50 < read_model_summary("run/model").steps <= 100 and RunSpec.read(Path("run")).env == "Hooked-v0"


@on_posix
def test_train_continues_through_sighup_under_nohup(call_at_step, set_sighup_handler):
    set_sighup_handler(signal.SIG_IGN)
    call_at_step(lambda: signal.raise_signal(signal.SIGHUP))
    run_command("train a2c Hooked-v0 --no-check --steps 200 --out run")
    assert read_model_summary("run/model").steps == 200


def test_stop_signals_include_those_of_this_system():
    name = "SIGBREAK" if sys.platform == "win32" else "SIGHUP"
    with signals.handle_stop_signals() as received:
        signal.raise_signal(getattr(signal, name))
    assert received == [getattr(signal, name)]


@pytest.mark.parametrize("open_channel", ["pipe", pytest.param("openpty", marks=on_posix)])
def test_train_finishes_after_its_output_is_closed(open_channel, call_at_step, monkeypatch):
    def close_reader():
        os.close(reader)
        print("a line from the env", flush=True)

    reader, writer = getattr(os, open_channel)()
    call_at_step(close_reader)
    with open(writer, "w") as output, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stdout", output)
        patch.setattr(sys, "stderr", output)
        status = main(["train", "a2c", "Hooked-v0", "--no-check", "--steps", "200", "--out", "run"])
    assert (status, read_model_summary("run/model").steps) == (0, 200) and not Path("run/error.txt").exists()


@pytest.mark.parametrize("seconds_between_saves", [300, 0])
def test_weights_are_saved_when_the_replay_does_not_fit(seconds_between_saves, limit_file_size, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", seconds_between_saves)
    monkeypatch.setattr(trainer, "LOG_ROW_COUNT", 5)
    limit_file_size(100_000)
    assert "Cannot save the replay buffer" in run_command(f"{SMALL_DQN} --steps 4096")
    model = DQN.load("run/model")
    assert (model.num_timesteps, len(model.replay_buffer)) == (4096, 0)


def test_weights_from_a_remote_worker_are_saved_when_its_replay_does_not_fit(limit_file_size):
    model, file = (
        DQN("MlpPolicy", "CartPole-v1", learning_starts=9999, policy_kwargs={"net_arch": [8]}),
        io.BytesIO(),
    )
    model.learn(4096).save(file)
    limit_file_size(100_000)
    multi_seed._write_worker_files(Path("run"), RunSpec("dqn", "CartPole-v1"), {"model.zip": file.getvalue()})
    assert read_model_summary("run/model").steps == 4096


def test_model_is_saved_in_the_temporary_directory_when_the_disk_is_full(
    call_at_step, limit_file_size, monkeypatch, tmp_path_factory
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("other-disk")))
    call_at_step(lambda: limit_file_size(0))
    message = run_command("train a2c Hooked-v0 --no-check --steps 200 --out run", expected_status=1)
    [path] = Path(tempfile.tempdir).glob("*.zip")
    assert f"saved as {path}" in message and A2C.load(path).num_timesteps == 200


@pytest.mark.parametrize(
    ("line", "write_count"),
    [
        ("train a2c CartPole-v1 --steps 40", 2),
        ("train a2c CartPole-v1 --steps 40 --seeds 2 --jobs 1", 4),
        ("train --resume source --steps 80", 2),
        ("imitate bc demos.zip CartPole-v1 --steps 5", 2),
    ],
)
def test_directory_is_unused_after_any_write_of_the_set_up_fails(line, write_count, monkeypatch):
    def fsync_or_fail(_):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Demonstrations.record(get_cartpole_expert_action, "CartPole-v1", 2, seed=0).save("demos")
    run_command("train a2c CartPole-v1 --steps 40 --out source")
    for completed_count in range(write_count):
        writes = iter(range(completed_count))
        with monkeypatch.context() as patch:
            patch.setattr(atomic.os, "fsync", fsync_or_fail)
            assert os.strerror(errno.ENOSPC) in run_command(f"{line} --out run", expected_status=1)
        assert "set-up did not finish" in run_command("train --resume run", expected_status=1)
    run_command(f"{line} --out run")
    assert "mean return" in run_command("eval run --episodes 1")


@pytest.mark.parametrize(
    "names",
    [
        [],
        [".lock", "model.zip"],
        ["progress.csv"],
        ["seed-0/model.zip", "seed-0/run.json", "seed-1/model.zip"],
    ],
)
def test_empty_run_json_of_release_0_6_does_not_block_the_directory(names):
    directory = Path("runs/a2c-CartPole-v1")
    for path in (directory / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("left by a set-up")
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "run.json").touch()
    run_command("train a2c CartPole-v1 --steps 64")
    assert {path.name for path in read_files("runs")} == {"run.json", "model.zip", "progress.csv"}
    assert read_model_summary(directory / "model").steps == 64


@pytest.mark.parametrize(
    "names", [["model.zip"], ["run.json", "notes.txt"], ["run.json", "seed-0/notes.txt"]]
)
def test_directory_with_other_files_is_never_cleared(names):
    for path in (Path("run", name) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    files = read_files("run")
    assert "is in use" in run_command("train a2c CartPole-v1 --steps 40 --out run", expected_status=1)
    assert read_files("run") == files and not Path("run/.lock").exists()


def test_trained_model_beside_an_empty_run_json_is_kept():
    run_command("train a2c CartPole-v1 --steps 128 --out run")
    for name in ("orphaned-model.zip", "orphaned-model-2.zip"):
        Path("run/run.json").write_text("")
        trained_model = Path("run/model.zip").read_bytes()
        run_command("train a2c CartPole-v1 --steps 64 --out run")
        assert Path("run", name).read_bytes() == trained_model
    assert read_model_summary("run/orphaned-model").steps == 128


def test_reward_beside_an_orphaned_model_is_kept():
    run_command("train a2c CartPole-v1 --steps 64 --out run")
    Path("run/run.json").write_text("")
    Path("run/reward.zip").write_text("reward")
    run_command("train a2c CartPole-v1 --steps 64 --out run")
    assert Path("run/orphaned-model-reward.zip").read_text() == "reward"


def test_set_up_in_progress_is_not_claimed_by_another_command():
    with claim_directory(None, Path("run")) as first, claim_directory(None, Path("run")) as second:
        assert (first, second) == (Path("run"), Path("run-2"))
