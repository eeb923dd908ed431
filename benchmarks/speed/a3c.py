"""Measure A3C's throughput on CartPole-v1: `python -m benchmarks.speed.a3c`.

All runs have SB3's A2C defaults and write a CSV log. Timing starts when the workers are ready.
"""

import multiprocessing
import statistics
import sys
import tempfile
import time

from stable_baselines3.common.logger import Logger, make_output_format

from benchmarks.harness import (
    Subject,
    Trial,
    check_target,
    compute_exit_status,
    compute_rate,
    load_targets,
    measure_throughput,
)
from rl_plugins import A3C

TARGETS = load_targets("speed.a3c")
STEPS_PER_WORKER, ROUND_COUNT = 500_000, 5
RAY_SETTINGS = [{"n_steps": 5}, {"n_steps": 100}, {"n_steps": 100, "policy_kwargs": {"net_arch": [512, 512]}}]


class A3CSubject(Subject):
    """A3C with `settings`. A trial trains a new model, from its workers' start to its last log row."""

    def __init__(self, trial_size, **settings):
        super().__init__(None, trial_size)
        self.settings = settings

    def run_trial(self, size=None):
        """Train `self.model`, and set `overhead_seconds` to the time of `learn` outside the trial."""
        self.model = model = A3C("MlpPolicy", "CartPole-v1", seed=0, **self.settings)
        with tempfile.TemporaryDirectory() as directory:
            model.set_logger(Logger(directory, [make_output_format("csv", directory)]))
            dumps, dump_row = [], model.logger.dump
            model.logger.dump = lambda step: dumps.append((step, time.time())) or dump_row(step)
            start = time.perf_counter()
            model.learn(size or self.trial_size, log_interval=500 // model.n_steps)
            learn_seconds = time.perf_counter() - start
            model.logger.close()
        last_step, last_time = dumps[-1]
        trial = Trial(last_step, last_time - model.start_time / 1e9)
        self.overhead_seconds = learn_seconds - trial.seconds
        return trial


def run_single_worker(barrier, rates):
    barrier.wait()
    rates.put(compute_rate([A3CSubject(STEPS_PER_WORKER, n_workers=1).run_trial()]))


def measure_independent_runs():
    """Return the total steps a second of two concurrent runs that have one worker each."""
    context = multiprocessing.get_context("spawn")
    barrier, rates = context.Barrier(2), context.Queue()
    processes = [context.Process(target=run_single_worker, args=(barrier, rates)) for _ in range(2)]
    for process in processes:
        process.start()
    total_rate = rates.get() + rates.get()
    for process in processes:
        process.join()
    return total_rate


def print_ray_rates():
    # Imported here: `benchmarks.speed.regression` imports this module with other releases' internals.
    from rl_plugins.parallel.cluster import connect_to_cluster

    with connect_to_cluster(2):
        for settings in RAY_SETTINGS:
            update_rates = {}
            for backend in ("local", "ray"):
                subject = A3CSubject(3000 * settings["n_steps"], backend=backend, **settings)
                update_rates[backend] = compute_rate([subject.run_trial()]) / settings["n_steps"]
            byte_count = sum(parameter.nbytes for parameter in subject.model.policy.parameters())
            print(
                f"{settings}: {byte_count:,} bytes each way; updates a second: "
                f"{update_rates['local']:,.0f} locally, {update_rates['ray']:,.0f} on Ray"
            )


def main():
    subject = A3CSubject(2 * STEPS_PER_WORKER)
    subject.run_trial(1000)
    rounds = [
        (compute_rate([subject.run_trial()]), subject.overhead_seconds, measure_independent_runs())
        for _ in range(ROUND_COUNT)
    ]
    columns = list(zip(*rounds, strict=True))
    for name, column in zip(("two workers", "start and end (s)", "two runs"), columns, strict=True):
        print(f"{name:18}", *(f"{value:10,.1f}" for value in column))
    rate, overhead_seconds, independent_rate = map(statistics.median, columns)
    [sb3] = measure_throughput("benchmarks.speed.training_worker", [("a2c-1", "sb3")], ROUND_COUNT).values()
    print(f"medians: {rate:,.0f} and {independent_rate:,.0f} steps/s; start and end {overhead_seconds:.1f} s")
    ratios = {
        "two workers against two independent runs": rate / independent_rate,
        "two workers against SB3's one-env A2C": rate / sb3.rate,
    }
    status = compute_exit_status(check_target(name, ratio, TARGETS[name]) for name, ratio in ratios.items())
    print_ray_rates()
    return status


if __name__ == "__main__":
    sys.exit(main())
