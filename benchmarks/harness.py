"""Timed trials, worker processes and target checks for all benchmarks.

The peers' virtual environments import this module, so it uses only the standard library.
"""

import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
import tomllib
import traceback
import venv
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
ROOT = BENCHMARKS_DIRECTORY.parent
RUNS_DIRECTORY = BENCHMARKS_DIRECTORY / ".runs"
TARGETS_PATH = BENCHMARKS_DIRECTORY / "targets.toml"
# The previous subject's threads may spin for this long after its trial.
SETTLE_SECONDS = 0.02
# For each peer, the arguments of each `pip install`. {torch} is the version of torch that is installed here.
PEER_REQUIREMENTS = {
    "sbx": ["sbx-rl==0.28.0 torch=={torch}"],
    "rejax": ["rejax==0.1.3 gymnax==0.0.9"],
    # RLtools compiles with g++, and uses the system's OpenBLAS if there is one.
    "rltools": ["rltools==2.2.1 gymnasium"],
    "envpool": ["envpool==1.2.5"],
    # imitation requires pygame, which it does not use here, and which has no build for Python 3.14.
    "imitation": [
        "stable-baselines3==2.2.1 torch=={torch} tqdm rich scikit-learn seals tensorboard datasets",
        "--no-deps imitation==1.0.1",
    ],
}


class Trial(NamedTuple):
    """The number of steps or calls that one trial made, and its duration."""

    count: int
    seconds: float


class Subject:
    """Code to be timed. `run(size)` makes about `size` steps, and returns the actual number."""

    def __init__(self, run, trial_size, warm_up_sizes=(), close=lambda: None):
        self.run, self.trial_size, self.warm_up_sizes, self.close = run, trial_size, warm_up_sizes, close

    def run_trial(self, size=None):
        """Time `size` steps, or `trial_size` by default."""
        start = time.perf_counter()
        count = self.run(size or self.trial_size)
        return Trial(count, time.perf_counter() - start)

    def warm_up(self):
        """Run a trial for each of `warm_up_sizes`, and return their total seconds."""
        return sum(self.run_trial(size).seconds for size in self.warm_up_sizes)


class ModelSubject(Subject):
    """A model whose trials continue its training."""

    def __init__(self, model, trial_size, warm_up_sizes=(), callback=None):
        super().__init__(self.train_model, trial_size, warm_up_sizes, model.get_env().close)
        self.model, self.callback = model, callback

    def train_model(self, step_count):
        """Return the number of steps trained, which `learn` rounds up to whole rollouts."""
        initial_timesteps = self.model.num_timesteps
        self.model.learn(step_count, self.callback, reset_num_timesteps=False)
        return self.model.num_timesteps - initial_timesteps


class CallSubject(Subject):
    """A function without arguments, whose trials call it repeatedly with garbage collection disabled."""

    def __init__(self, function, trial_size=1, warm_up_sizes=()):
        super().__init__(self.repeat_call, trial_size, warm_up_sizes)
        self.timer = timeit.Timer(function)

    def repeat_call(self, call_count):
        self.timer.timeit(call_count)
        return call_count


def run_rounds(subjects, round_count):
    """Return a list of `round_count` trials for each subject. Subjects alternate, which cancels drift."""
    rounds = [[subject.run_trial() for subject in subjects] for _ in range(round_count)]
    return [list(trials) for trials in zip(*rounds, strict=True)]


def compute_rate(trials):
    """Return the steps a second over all `trials`."""
    count, seconds = map(sum, zip(*trials, strict=True))
    return count / seconds


class WorkerFailedError(RuntimeError):
    """A worker process raised an exception or exited."""


class Worker:
    """A process that runs `module`, which calls `serve_subjects`. It holds one subject at a time."""

    def __init__(self, module, python=sys.executable, directory=ROOT, **environment):
        self.process = subprocess.Popen(
            [python, "-m", module],
            cwd=directory,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.process.communicate()

    def open_subject(self, *arguments):
        """Create and warm up a subject. Return its `trial_size` and the seconds of the warm-up."""
        return self._send_request("open", *arguments)

    def run_trial(self, size=None):
        time.sleep(SETTLE_SECONDS)
        return Trial(*self._send_request("run", size))

    def _send_request(self, *request):
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise WorkerFailedError(f"the worker exited with status {self.process.wait()} during {request}")
        response = json.loads(line)
        if "error" in response:
            raise WorkerFailedError(response["error"])
        return response["result"]


def serve_subjects(make_subject):
    """Answer a `Worker`'s requests until stdin closes.

    `make_subject(directory, *arguments)` gets a temporary directory and the arguments of `open_subject`.
    """
    # Redirect the file descriptor, so that no library can print into the responses, even from C++.
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with contextlib.ExitStack() as resources:
        for line in sys.stdin:
            command, *arguments = json.loads(line)
            try:
                if command == "open":
                    resources.close()
                    subject = None  # Release it before the next one is made.
                    directory = resources.enter_context(
                        tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                    )
                    subject = make_subject(Path(directory), *arguments)
                    resources.callback(subject.close)
                    response = {"result": [subject.trial_size, subject.warm_up()]}
                else:
                    response = {"result": subject.run_trial(*arguments)}
            except Exception:
                response = {"error": traceback.format_exc()}
            print(json.dumps(response), file=responses, flush=True)


def prepare_interpreter(library):
    """Return the Python that runs `library`. Install a peer into its own virtual environment on first use."""
    if library not in PEER_REQUIREMENTS:
        return sys.executable
    directory = BENCHMARKS_DIRECTORY / ".peers" / library
    python = directory / "bin" / "python"
    if not (directory / "installed").exists():
        venv.create(directory, with_pip=True)
        torch_version = importlib.metadata.version("torch").split("+")[0]
        for requirements in PEER_REQUIREMENTS[library]:
            arguments = requirements.format(torch=torch_version).split()
            subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)
        (directory / "installed").touch()
    return python


class Throughput(NamedTuple):
    """The best steps a second of a subject, and the thread count that gave it."""

    rate: float
    thread_count: int


def measure_throughput(module, pairs, round_count, thread_counts=(1, 2)):
    """Return the `Throughput` of each (workload, library) in `pairs`, timed in workers that run `module`."""
    workers, warm_up_seconds, best = {}, {}, {}
    with contextlib.ExitStack() as stack:
        for workload, library in pairs:
            for thread_count in thread_counts:
                key = workload, library, thread_count
                workers[key] = stack.enter_context(Worker(module, prepare_interpreter(library)))
                warm_up_seconds[key] = workers[key].open_subject(*key)[1]
        results = run_rounds(workers.values(), round_count)
    for key, trials in zip(workers, results, strict=True):
        (workload, library, thread_count), rate = key, compute_rate(trials)
        print(
            f"{workload:21} {library:17} {thread_count} threads {rate:9,.0f} steps/s",
            f"  warm-up {warm_up_seconds[key]:4.1f} s",
            flush=True,
        )
        best[key[:2]] = max(best.get(key[:2], Throughput(0, 0)), Throughput(rate, thread_count))
    return best


@dataclass(frozen=True)
class Target:
    """The bounds of one figure. Only `floor` decides the exit status. With `at_most`, lower is better."""

    floor: float | None = None
    goal: float | None = None
    at_most: bool = False

    def holds_floor(self, value):
        return self._is_within(value, self.floor)

    def meets_goal(self, value):
        return self._is_within(value, self.goal)

    def _is_within(self, value, bound):
        return bound is None or bool(value <= bound if self.at_most else value >= bound)


def load_targets(benchmark, path=TARGETS_PATH):
    """Return the `Target`s of `benchmark`, such as "speed.training", by name. targets.toml has the format."""
    document = tomllib.loads(path.read_text(encoding="utf-8"))

    def make_target(recorded=None, floor=None, goal=None, at_most=False):
        if recorded is not None:
            factor = 1 - document["noise_margin"]
            floor = recorded / factor if at_most else recorded * factor
        return Target(floor, goal, at_most)

    group, module = benchmark.split(".")
    targets = {}
    for name, entry in document[group][module].items():
        if isinstance(entry.get("recorded"), dict):
            for column, recorded in entry["recorded"].items():
                targets[f"{name}: {column}"] = make_target(**entry | {"recorded": recorded})
        else:
            targets[name] = make_target(**entry)
    return targets


def check_target(name, value, target, value_format="{:.2f}x"):
    """Print `value` beside the floor and the goal of `target`, and return whether the floor holds."""
    columns = [f"{name:56} {value_format.format(value):>8}"]
    limit = "at most " if target.at_most else ""
    if target.floor is not None:
        status = "held" if target.holds_floor(value) else "FAILED"
        columns.append(f"floor {limit}{value_format.format(target.floor)} {status}")
    if target.goal is not None:
        status = "met" if target.meets_goal(value) else "missed"
        columns.append(f"goal {limit}{value_format.format(target.goal)} {status}")
    print(*columns, sep="   ", flush=True)
    return target.holds_floor(value)


def compute_exit_status(results):
    """Return 1 if any of `results`, from `check_target`, is false, else 0. An iterator is exhausted."""
    return 0 if all(list(results)) else 1
