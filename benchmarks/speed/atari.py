"""Measure Atari's throughput beside the peers: `python -m benchmarks.speed.atari [FAMILY]`."""

import argparse
import sys

from benchmarks.harness import check_target, compute_exit_status, load_targets, measure_throughput

TARGETS = load_targets("speed.atari")
# For each family and workload: pairs of our library and a peer.
COMPARISONS = {
    "env": {
        "Breakout-1": [("ours", "sb3"), ("ours", "gymnasium"), ("ours-zoo", "sb3"), ("ours", "emulator")],
        "Breakout-8": [
            ("ours", "sb3-best"),
            ("ours", "ale-py"),
            ("ours", "envpool"),
            ("ours-vector", "ale-py"),
        ],
    },
    "wide": {
        workload: [("ours", peer) for peer in ("sb3-dummy", "ale-py", "envpool")]
        for workload in ("Seaquest-2", "Enduro-64")
    },
    "dqn": {
        "atari-dqn": [("ours", "sb3-dummy"), ("ours-float32", "sb3-dummy"), ("ours", "ours-uncompressed")]
    },
    "a2c": {"atari-a2c": [("ours", "sb3-best"), ("ours-float32", "sb3-best"), ("sb3-ourenv", "sb3-best")]},
    "ppo": {"atari-ppo": [("ours", "sb3-best")]},
}


def expand_library(library):
    """Return the libraries to time for `library`, of which the fastest counts."""
    return ["sb3-dummy", "sb3-subproc"] if library == "sb3-best" else [library]


def check_workload(workload, comparisons, round_count):
    """Yield whether the floor of each of `comparisons` holds."""
    names = [name for pair in comparisons for library in pair for name in expand_library(library)]
    pairs = [(workload, name) for name in dict.fromkeys(names)]
    torch_thread_counts = (1, 2) if workload.startswith("atari") else (1,)
    throughputs = measure_throughput("benchmarks.speed.atari_worker", pairs, round_count, torch_thread_counts)
    for library, peer in comparisons:
        peer_rate = max(throughputs[workload, name].rate for name in expand_library(peer))
        name = f"{workload}: {library} against {peer}"
        yield check_target(name, throughputs[workload, library].rate / peer_rate, TARGETS[name])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="?", choices=COMPARISONS, help="default: all")
    parser.add_argument("--rounds", type=int, default=6, help="trials for each subject")
    arguments, results = parser.parse_args(), []
    for family in [arguments.family] if arguments.family else COMPARISONS:
        for workload, comparisons in COMPARISONS[family].items():
            results += check_workload(workload, comparisons, arguments.rounds)
    return compute_exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
