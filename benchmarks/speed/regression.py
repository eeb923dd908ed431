"""Compare this checkout's speed with another's: `python -m benchmarks.speed.regression OTHER_CHECKOUT`.

Each checkout runs this checkout's workloads in one long-lived process, and the two alternate short trials. A
workload's ratio is the median over the rounds of this checkout's rate divided by the other's. The exit status
is 1 if a workload is more than 5% slower, or raises an exception.
"""

import argparse
import collections
import contextlib
import math
import os
import shutil
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from benchmarks.harness import (
    BENCHMARKS_DIRECTORY,
    ROOT,
    RUNS_DIRECTORY,
    SETTLE_SECONDS,
    Worker,
    WorkerFailedError,
    compute_exit_status,
    compute_rate,
)

MIN_RATIO = 0.95


class Schedule(NamedTuple):
    """The length of a measurement. Slow trials stop at `min_rounds` once `max_seconds` have passed."""

    trial_seconds: float
    min_rounds: int
    max_rounds: int
    max_seconds: float


class Measurement(NamedTuple):
    """The median ratio of a workload, each checkout's median rate, and the number of rounds."""

    ratio: float
    rate: float
    other_rate: float
    round_count: int


def make_schedules(trial_seconds, round_count):
    """Return the first schedule, and the longer ones for a workload that is still below MIN_RATIO."""
    round_seconds = 2 * (trial_seconds + SETTLE_SECONDS)
    return [
        Schedule(
            trial_seconds * trial_factor,
            min(min_rounds, round_count * round_factor),
            round_count * round_factor,
            2 * round_count * round_factor * round_seconds * trial_factor,
        )
        for trial_factor, round_factor, min_rounds in ((1, 1, 3), (1.5, 2, 5), (2, 5, 9))
    ]


def run_schedule(workers, size, schedule):
    """Return the rate of each of `workers` in each round. All get the same sizes, and so do equal work.

    `size` grows until a trial takes about `schedule.trial_seconds`. The rounds before that are discarded.
    """
    rounds, start = [], perf_counter()
    while len(rounds) < schedule.min_rounds or (
        len(rounds) < schedule.max_rounds and perf_counter() - start < schedule.max_seconds
    ):
        trials, wall_seconds = {}, []
        # Reversing the order in every other round cancels any advantage of running first.
        for worker in workers[:: -1 if len(rounds) % 2 else 1]:
            trial_start = perf_counter()
            trials[worker] = worker.run_trial(size)
            wall_seconds.append(max(perf_counter() - trial_start - SETTLE_SECONDS, 1e-6))
        if max(wall_seconds) < schedule.trial_seconds / 2:
            actual_size = max(size, *(trial.count for trial in trials.values()))
            size = math.ceil(actual_size * min(schedule.trial_seconds / max(wall_seconds), 100))
            rounds, start = [], perf_counter()
        else:
            rounds.append([compute_rate([trials[worker]]) for worker in workers])
    return rounds


def measure_workload(workers, name, min_size, thread_count, schedules):
    """Return the first `Measurement` that reaches MIN_RATIO, or else that of the last of `schedules`."""
    for schedule in schedules:
        # New subjects each time, because the alignment of a model's arrays can bias all its trials.
        for worker in workers:
            worker.open_subject(name, thread_count)
        rounds = run_schedule(workers, min_size, schedule)
        ratio = statistics.median(rate / other_rate for rate, other_rate in rounds)
        if ratio >= MIN_RATIO:
            break
    return Measurement(ratio, *map(statistics.median, zip(*rounds, strict=True)), len(rounds))


def compare_workloads(workers, min_sizes, thread_count, schedules):
    """Print a row for each workload in `min_sizes` and a summary, and return the exit status."""
    print(f"{'workload':68} {'this, a second':>14} {'other':>14} {'ratio':>6} {'rounds':>6}")
    failures, ratios_by_group = [], collections.defaultdict(list)
    for name, min_size in min_sizes.items():
        try:
            result = measure_workload(workers, name, min_size, thread_count, schedules)
        except WorkerFailedError as error:
            print(error, file=sys.stderr)
            row, has_passed = f"{name:68} ERROR", False
        else:
            ratios_by_group[name.split("/")[0]].append(result.ratio)
            has_passed = result.ratio >= MIN_RATIO
            row = f"{name:68} {result.rate:14,.2f} {result.other_rate:14,.2f} {result.ratio:6.3f}"
            row += f" {result.round_count:6}" + ("" if has_passed else "   SLOWER")
        print(row, flush=True)
        if not has_passed:
            failures.append(row)
    print()
    for group, ratios in ratios_by_group.items():
        print(f"{group:12} geometric mean of {len(ratios):3} ratios: {statistics.geometric_mean(ratios):.3f}")
    print(f"{len(failures)} of {len(min_sizes)} workloads failed", *failures, sep="\n")
    return compute_exit_status([not failures])


def warm_caches(workers, min_sizes, thread_count, trial_seconds):
    """Run each workload in all `workers` concurrently, so that numba compiles it. Return the exit status."""

    def warm_worker(index):
        for name, min_size in min_sizes.items():
            try:
                workers[index].open_subject(name, thread_count)
                run_schedule([workers[index]], min_size, Schedule(trial_seconds, 1, 1, 0))
            except WorkerFailedError as error:
                print(f"{('this', 'other')[index]:5} {name} ERROR\n{error}", flush=True)
                yield False
            else:
                print(f"{('this', 'other')[index]:5} {name}", flush=True)

    with ThreadPoolExecutor() as pool:
        failures = pool.map(list, map(warm_worker, range(len(workers))))
        return compute_exit_status(not worker_failures for worker_failures in failures)


@contextlib.contextmanager
def start_workers(checkouts, cache_directory):
    """Yield a `Worker` for each of `checkouts`. They write their caches only under `cache_directory`."""
    # The workers start in a directory that has this checkout's benchmarks, and no rl_plugins.
    directory = cache_directory / "workloads"
    ignored = shutil.ignore_patterns(".*", "__pycache__")
    shutil.copytree(BENCHMARKS_DIRECTORY, directory / "benchmarks", ignore=ignored, dirs_exist_ok=True)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Worker(
                    "benchmarks.speed.regression_worker",
                    directory=directory,
                    PYTHONPATH=os.pathsep.join([str(checkout), str(checkout / "envs")]),
                    PYTHONDONTWRITEBYTECODE="",
                    PYTHONPYCACHEPREFIX=str(cache_directory / "bytecode"),
                    NUMBA_CACHE_DIR=str(cache_directory / f"numba-{index}"),
                )
            )
            for index, checkout in enumerate(checkouts)
        ]


def parse_checkout(text):
    """Return the path `text`. Without this check, a worker would import the installed package instead."""
    path = Path(text).resolve()
    for package in ("rl_plugins", "envs/rl_plugins_envs"):
        if not (path / package / "__init__.py").is_file():
            raise argparse.ArgumentTypeError(f"{text} has no {package}/__init__.py; expected a checkout")
    return path


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_checkout", type=parse_checkout)
    parser.add_argument("filters", nargs="*", help="run every workload whose name contains one of these")
    parser.add_argument("--all", action="store_true", help="include the slow workloads")
    parser.add_argument("--list", action="store_true", help="only print the selected workloads' names")
    parser.add_argument("--warm-only", action="store_true", help="only fill both checkouts' numba caches")
    parser.add_argument("--threads", type=int, default=2, help="torch's thread count (default: 2)")
    parser.add_argument("--rounds", type=int, default=7, help="of a first measurement (default: 7)")
    parser.add_argument("--trial-seconds", type=float, default=0.04, help="default: 0.04")
    parser.add_argument("--cache-directory", type=Path, default=RUNS_DIRECTORY / "regression")
    return parser


def main():
    parser = make_parser()
    arguments = parser.parse_intermixed_args()
    for option in ("threads", "rounds", "trial_seconds"):
        if not (value := getattr(arguments, option)) > 0:
            parser.error(f"--{option.replace('_', '-')} is {value}; expected a positive number")
    # Imported here, because it takes seconds to import torch.
    from benchmarks.speed.regression_worker import WORKLOADS

    names = [name for name, workload in WORKLOADS.items() if workload.is_default or arguments.all]
    if arguments.filters:
        names = [name for name in WORKLOADS if any(text in name for text in arguments.filters)]
    for text in arguments.filters:
        if not any(text in name for name in names):
            parser.error(f"no workload's name contains {text!r}; --all --list prints the names")
    if arguments.list:
        print(*names, sep="\n")
        return 0
    min_sizes = {name: WORKLOADS[name].min_size for name in names}
    with start_workers([ROOT, arguments.other_checkout], arguments.cache_directory.resolve()) as workers:
        if arguments.warm_only:
            return warm_caches(workers, min_sizes, arguments.threads, arguments.trial_seconds)
        schedules = make_schedules(arguments.trial_seconds, arguments.rounds)
        return compare_workloads(workers, min_sizes, arguments.threads, schedules)


if __name__ == "__main__":
    sys.exit(main())
