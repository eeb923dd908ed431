"""Measure BC, GAIL and AIRL beside the `imitation` package: `python -m benchmarks.speed.imitation`.

The env is a fixed-horizon CartPole. Each run has one thread, and one run goes on each core, for both
libraries. A run that is unsolved at the time limit counts as infinite for us, and as its time for the peer.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import ROOT, check_target, compute_exit_status, load_targets, prepare_interpreter

TARGETS = load_targets("speed.imitation")


def run_worker(python, *arguments):
    """Run imitation_worker.py with `arguments`, and print and return its result."""
    command = [python, "-m", "benchmarks.speed.imitation_worker", *map(str, arguments)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    print(*arguments[:3], result := json.loads(process.stdout.splitlines()[-1]), flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-seeds", type=int, default=5, help="the peer's number of seeds; ours is 5")
    parser.add_argument("--limit", type=float, default=600, help="the time limit of a run, in seconds")
    arguments, bc_rates, futures = parser.parse_args(), {}, {}
    for library, seed_count in (("ours", 5), ("imitation", arguments.peer_seeds)):
        python = prepare_interpreter(library)
        bc_rates[library] = run_worker(python, library, "bc", 0, 0)["rate"]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for method in ("gail", "airl"):
                futures[library, method] = [
                    pool.submit(run_worker, python, library, method, seed, arguments.limit)
                    for seed in range(seed_count)
                ]
    ratios = {"bc: updates a second": bc_rates["ours"] / bc_rates["imitation"]}
    for method in ("gail", "airl"):
        our_runs, peer_runs = (
            [future.result() for future in futures[library, method]] for library in ("ours", "imitation")
        )
        our_seconds = statistics.median(run["seconds"] if run["solved"] else math.inf for run in our_runs)
        peer_seconds = statistics.median(run["seconds"] for run in peer_runs)
        ratios[f"{method}: median time to solve"] = peer_seconds / our_seconds
    return compute_exit_status(check_target(name, ratio, TARGETS[name]) for name, ratio in ratios.items())


if __name__ == "__main__":
    sys.exit(main())
