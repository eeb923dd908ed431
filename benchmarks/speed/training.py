"""Measure training throughput beside the peers: `python -m benchmarks.speed.training [FAMILY]`.

The first run installs each peer into its own virtual environment, under benchmarks/.peers.
"""

import argparse
import statistics
import sys
import tempfile
from typing import NamedTuple

from benchmarks.harness import Worker, check_target, compute_exit_status, load_targets, measure_throughput
from benchmarks.speed.time_to_solve import measure_seconds_to_solve
from rl_plugins import DQN

WORKER_MODULE = "benchmarks.speed.training_worker"
TARGETS = load_targets("speed.training")
SOLVE_SEEDS = range(5)


class Comparison(NamedTuple):
    """Our throughput on `workload` and `route`, over that of `peer` on `peer_workload`."""

    workload: str
    route: str
    peer_workload: str
    peer: str

    @property
    def name(self):
        suffix = "" if self.workload.startswith(self.peer_workload) else f" on {self.peer_workload}"
        return f"{self.workload}: {self.route} against {self.peer}{suffix}"


COMPARISONS = {
    "dqn": [
        Comparison("dqn-small", "compiled", "dqn-small", "sb3"),
        Comparison("dqn-small", "compiled", "dqn-small-4", "rejax"),
        Comparison("dqn-small-4", "compiled", "dqn-small-4", "rejax"),
        Comparison("dqn-small", "torch", "dqn-small", "sb3"),
        Comparison("dqn-wide", "compiled", "dqn-wide", "sb3"),
        Comparison("dqn-wide", "compiled", "dqn-wide", "sbx"),
        Comparison("dqn-wide", "torch", "dqn-wide", "sb3"),
    ],
    "a2c": [
        Comparison("a2c", "compiled", "a2c", "sb3"),
        Comparison("a2c", "torch", "a2c", "sb3"),
        Comparison("a2c", "compiled", "a2c", "rejax"),
        Comparison("a2c-64", "compiled", "a2c-64", "rejax"),
        Comparison("a2c-1", "compiled", "a2c-1", "sb3"),
        Comparison("reinforce", "compiled", "a2c-1", "sb3"),
    ],
    "ppo": [
        Comparison("ppo", "compiled", "ppo", "sb3"),
        Comparison("ppo", "compiled", "ppo", "rejax"),
        Comparison("ppo-pendulum", "compiled", "ppo-pendulum", "sbx"),
        Comparison("ppo-pendulum", "compiled", "ppo-pendulum", "rltools"),
        Comparison("ppo-64", "compiled", "ppo-64", "rejax"),
    ],
    "compiled-envs": [
        *(
            Comparison(f"{name}/compiled", "compiled", name, "rejax")
            for name in ("dqn-small-4", "a2c", "a2c-64", "ppo", "ppo-pendulum", "ppo-64")
        ),
        Comparison("ppo-pendulum/compiled", "compiled", "ppo-pendulum", "rltools"),
    ],
}


def check_time_to_solve(sb3_thread_count):
    DQN.tuned("CartPole-v1").learn(2000)
    medians = {}
    for library, thread_count in (("rl_plugins", 1), ("sb3", sb3_thread_count)):
        seconds = [measure_seconds_to_solve(library, seed, thread_count) for seed in SOLVE_SEEDS]
        medians[library] = statistics.median(seconds)
        print(f"seconds to solve CartPole, {library:10} by seed:", *(f"{value:.2f}" for value in seconds))
    name = "median time to solve against sb3"
    return check_target(name, medians["sb3"] / medians["rl_plugins"], TARGETS[name])


def print_compile_times(workload):
    """Print the warm-up time of `workload` with an empty numba cache, and then with the filled cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        for state in ("empty", "filled"):
            with Worker(WORKER_MODULE, NUMBA_CACHE_DIR=cache_directory) as worker:
                _, seconds = worker.open_subject(workload, "compiled", 1)
            print(f"first learn, compile cache {state}: {seconds:.1f} s")


def check_family(family, round_count):
    """Yield whether each floor of `family` holds."""
    comparisons = COMPARISONS[family]
    pairs = dict.fromkeys(pair for comparison in comparisons for pair in (comparison[:2], comparison[2:]))
    throughputs = measure_throughput(WORKER_MODULE, pairs, round_count)
    for comparison in comparisons:
        ratio = throughputs[comparison[:2]].rate / throughputs[comparison[2:]].rate
        yield check_target(comparison.name, ratio, TARGETS[comparison.name])
    if family == "dqn":
        yield check_time_to_solve(throughputs["dqn-wide", "sb3"].thread_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="?", choices=COMPARISONS, help="default: all")
    parser.add_argument("--rounds", type=int, default=10, help="trials for each subject")
    parser.add_argument("--compiling", action="store_true", help="also time a first learn")
    arguments, results = parser.parse_args(), []
    sys.stdout.reconfigure(line_buffering=True)
    for family in [arguments.family] if arguments.family else COMPARISONS:
        if arguments.compiling:
            print_compile_times(COMPARISONS[family][0].workload)
        results += check_family(family, arguments.rounds)
    return compute_exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
