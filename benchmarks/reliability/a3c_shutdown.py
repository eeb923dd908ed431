"""Check that A3C leaves no process, shared memory or damaged file behind, however it stops.

`python -m benchmarks.reliability.a3c_shutdown`, on Linux.

It stops 100 scripts that save checkpoints at random times, start-up included. Then the Ray backend has to
solve CartPole with a worker killed halfway.
"""

import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium as gym
import psutil
import torch
from stable_baselines3.common.callbacks import CheckpointCallback

from benchmarks.harness import check_target, compute_exit_status, load_targets
from benchmarks.learning.preset_scores import compute_final_score
from rl_plugins import A3C, WorkerError
from rl_plugins.parallel.cluster import connect_to_cluster

RUN_COUNT, MAX_DELAY_SECONDS, TIMEOUT_SECONDS = 100, 4.0, 30
STOP_CAUSES = ("budget", "exception", "killed worker", "interrupt", "killed parent")
TARGETS = load_targets("reliability.a3c_shutdown")


def run_training_script(cause, steps):
    """Train and save as a user's script would, and print why `learn` stopped."""

    def make_env():
        remaining_steps = iter(range(steps if cause == "exception" else 10**12))
        return gym.wrappers.TransformReward(
            gym.make("CartPole-v1"), lambda reward: reward + 0 * next(remaining_steps)
        )

    model = A3C("MlpPolicy", make_env)
    try:
        print("ready", flush=True)
        model.learn(steps if cause == "budget" else 10**12, CheckpointCallback(5000, "."))
        print("budget" if steps <= model.num_timesteps < steps + 5 else "off budget")
    except KeyboardInterrupt:
        print("interrupt")
    except WorkerError as error:
        print(
            "exception"
            if "StopIteration" in str(error)
            else "killed worker"
            if "signal 9" in str(error)
            else error
        )
    model.save("last")


def list_group_processes(group_id):
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == group_id and process.status() != "zombie":
                processes.append(process)
    return processes


def run_shutdown_trial(cause, rng, directory):
    """Stop one run by `cause`. Return a list of its failures, and whether it had saved a checkpoint."""
    command = [sys.executable, "-m", __spec__.name, cause, str(rng.randrange(1, 100_000))]
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
        "text": True,
        "start_new_session": True,
    }
    initial_shared_memory, failures = set(Path("/dev/shm").iterdir()), []
    parent = subprocess.Popen(
        command, cwd=directory, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, **options
    )
    parent.stdout.readline()
    if cause in STOP_CAUSES[2:]:
        time.sleep(rng.uniform(0.01, MAX_DELAY_SECONDS))
    if cause == "killed worker":
        while not (
            workers := [
                process
                for process in list_group_processes(parent.pid)
                if "spawn_main" in str(process.cmdline())
            ]
        ):
            pass
        rng.choice(workers).kill()
    elif cause == "interrupt":
        os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
    elif cause == "killed parent":
        parent.kill()
    try:
        output = parent.communicate(timeout=TIMEOUT_SECONDS)[0].strip()
        failures += (
            [] if output == ("" if cause == "killed parent" else cause) else [f"unexpected output {output!r}"]
        )
    except subprocess.TimeoutExpired:
        failures.append("hang")
    for orphan in psutil.wait_procs(list_group_processes(parent.pid), timeout=0.2)[1]:
        if orphan.status() != "zombie":
            failures.append(f"orphan {orphan.cmdline()}")
            orphan.kill()
    failures += [f"leaked {path}" for path in set(Path("/dev/shm").iterdir()) - initial_shared_memory]
    for path in {*directory.glob("*.zip"), *([] if cause == "killed parent" else [directory / "last.zip"])}:
        try:
            if not all(tensor.isfinite().all() for tensor in A3C.load(path).policy.parameters()):
                failures.append(f"{path.name} is not finite")
        except (ValueError, OSError) as error:
            failures.append(str(error))
    return failures, any(directory.glob("rl_model_*"))


def solve_with_killed_ray_worker(seed):
    killed_workers = []

    def kill_worker_halfway(locals_, _):
        if not killed_workers and model.num_timesteps >= model.budget // 2:
            killed_workers.append(
                next(
                    process
                    for process in psutil.Process().children(recursive=True)
                    if "_WorkerActor" in process.name()
                )
            )
            killed_workers[0].kill()
        return True

    model = A3C.tuned("CartPole-v1", seed=seed, backend="ray")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(callback=kill_worker_halfway)
    lost_count = sum("carrying on" in str(warning.message) for warning in caught)
    score = compute_final_score(model, "CartPole-v1")
    print(
        f"Ray, seed {seed}: {lost_count} worker lost, {model.num_timesteps:,} steps, score {score:.1f}",
        flush=True,
    )
    return lost_count == 1 and score >= 475


def main():
    rng, counts = random.Random(0), collections.Counter()
    for run_index in range(RUN_COUNT):
        cause = STOP_CAUSES[run_index % len(STOP_CAUSES)]
        with tempfile.TemporaryDirectory() as directory:
            failures, has_checkpoint = run_shutdown_trial(cause, rng, Path(directory))
        counts[cause, "failed" if failures else "clean", "training" if has_checkpoint else "starting"] += 1
        for failure in failures:
            print(f"run {run_index}, {cause}: {failure}", flush=True)
    for case, count in sorted(counts.items()):
        print(count, *case, flush=True)
    with connect_to_cluster(2):
        solved_count = sum(map(solve_with_killed_ray_worker, range(5)))
    figures = {
        "runs with a failure": sum(count for case, count in counts.items() if case[1] == "failed"),
        "Ray runs solved after losing a worker": solved_count,
    }
    return compute_exit_status(
        check_target(name, value, TARGETS[name], "{}") for name, value in figures.items()
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(run_training_script(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main())
