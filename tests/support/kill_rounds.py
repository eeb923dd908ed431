"""Kill `train` at seeded random times, and check its directory each time: `python kill_rounds.py COUNT`.

Each command is a fork of this process, which has imported torch and loaded the kernels. A command is killed
either after a random delay from its start, or just after a random one of its file operations, so that many
kills fall within the set-up and the saves.
"""

import collections
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch

from commands import run_command
from rl_plugins.cli import trainer
from rl_plugins.cli.model_files import read_attribute
from rl_plugins.cli.paths import BEST_MODEL_FILE, MODEL_FILE
from rl_plugins.cli.run_spec import RunSpec
from rl_plugins.cli.scoring import BEST_SCORE
from rl_plugins.parallel import processes
from rl_plugins.storage.model_file import read_model_summary

STEPS, SEED_COUNT, KILLS_PER_DIRECTORY = 640, 3, 4
OPTIONS = f"--steps {STEPS} --n-envs 1 --eval-every 64 --eval-episodes 1 --normalize --set learning_rate=0.03"
COMMANDS = [
    f"train a2c CartPole-v1 {OPTIONS}",
    f"train a2c CartPole-v1 {OPTIONS} --seeds {SEED_COUNT} --jobs 2",
    f"train dqn CartPole-v1 {OPTIONS} learning_starts=32 train_freq=8 gradient_steps=1 "
    "policy_kwargs=dict(net_arch=[16])",
]
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.chmod"}
CONTEXT = processes.CONTEXT = multiprocessing.get_context("fork")


def run_in_fork(line, kill_at_event=None, delay=None):
    """Return the exit code, the seconds taken, and the number of file operations of the process group."""
    event_count = CONTEXT.RawValue("i")

    def kill_after_delay():
        threading.Timer(delay, os.killpg, (0, signal.SIGKILL)).start()

    def observe_event(event, arguments):
        is_write = event in FILE_EVENTS and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if not is_write or "killed-" not in str(arguments[0]):
            return
        if (
            event == "os.rename"
            and (target := Path(arguments[1])).name == BEST_MODEL_FILE
            and target.exists()
        ):
            old_score, new_score = (read_attribute(Path(path), BEST_SCORE) for path in (target, arguments[0]))
            if new_score < old_score:
                Path("violation.txt").write_text(f"{target}: {new_score} replaces {old_score}")
        event_count.value += 1
        if event_count.value == kill_at_event:
            kill_after_delay() if delay else os.killpg(0, signal.SIGKILL)

    def run_child():
        os.setsid()
        sys.addaudithook(observe_event)
        if delay is not None and kill_at_event is None:
            kill_after_delay()
        run_command(line)
        os._exit(0)

    start = time.monotonic()
    (process := CONTEXT.Process(target=run_child)).start()
    process.join()
    return process.exitcode, time.monotonic() - start, event_count.value


def inspect_directory(directory, is_group, best_scores):
    """Check the directory, update `best_scores`, and return "unused", "resumable" or "finished"."""
    assert not Path("violation.txt").exists(), Path("violation.txt").read_text()
    spec_path = directory / "run.json"
    is_committed = spec_path.stat().st_size if spec_path.exists() else any(directory.glob("seed-*"))
    if not is_committed:
        assert not best_scores and not any(directory.rglob("progress*"))
        return "unused"
    runs = [directory / f"seed-{seed}" for seed in range(SEED_COUNT)] if is_group else [directory]
    for seed, run in enumerate(runs):
        spec = RunSpec.read(run)
        assert spec.seed == spec.agent_class.load(run / MODEL_FILE).seed == seed
        if run in best_scores or (run / BEST_MODEL_FILE).exists():
            score = getattr(spec.agent_class.load(run / BEST_MODEL_FILE), BEST_SCORE)
            assert score >= best_scores.get(run, score)
            best_scores[run] = score
    return (
        "finished"
        if all(read_model_summary(run / MODEL_FILE).steps >= STEPS for run in runs)
        else "resumable"
    )


def run_rounds(kill_count):
    rng, outcomes, profiles = np.random.default_rng(23), collections.Counter(), {}
    trainer.LOG_ROW_COUNT = 10
    for index, command in enumerate(COMMANDS[::2]):  # The forks inherit the loaded kernels.
        run_command(f"{command} --out warm-up-{index}")
    for index in range(10 * kill_count):
        if outcomes["kills"] >= kill_count:
            return outcomes
        # Every second directory is for several seeds. Half have frequent checkpoints, and half have none.
        command, trainer.CHECKPOINT_INTERVAL_SECONDS = COMMANDS[[0, 1, 2, 1][index % 4]], rng.choice([0, 300])
        key, is_group = (command, trainer.CHECKPOINT_INTERVAL_SECONDS), "--seeds" in command
        if key not in profiles:
            exit_code, *profiles[key] = run_in_fork(f"{command} --out killed-profile-{index}")
            assert exit_code == 0
        (seconds, event_count), state, best_scores = profiles[key], "unused", {}
        directory = Path(f"killed-{index}")
        lines = {"unused": f"{command} --out {directory}", "resumable": f"train --resume {directory}"}
        for _ in range(min(KILLS_PER_DIRECTORY, kill_count - outcomes["kills"])):
            # Both distributions favour the start, where the set-up is.
            if rng.random() < 0.25:
                kill_point = None, seconds * rng.random() ** 2
            else:
                kill_point = 1 + int(event_count * rng.random() ** 2), rng.choice([0, rng.uniform(0, 0.003)])
            old_temp_files = {*directory.rglob("*.part")}
            exit_code, *_ = run_in_fork(lines[state], *kill_point)
            assert exit_code in (0, -signal.SIGKILL), (lines[state], kill_point, exit_code)
            state = inspect_directory(directory, is_group, best_scores)
            if exit_code:
                outcomes.update(["kills", state, "several seeds" if is_group else "one seed"])
                outcomes["within a save"] += bool({*directory.rglob("*.part")} - old_temp_files)
            if state == "finished":
                break
        else:
            assert run_in_fork(lines[state])[0] == 0, lines[state]
        assert inspect_directory(directory, is_group, best_scores) == "finished"
    raise AssertionError(f"most commands finished before their kill: {outcomes}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(dict(run_rounds(int(sys.argv[1]))))
