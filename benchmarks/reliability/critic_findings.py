"""Check the report's findings on the critic: `python -m benchmarks.reliability.critic_findings [tuning]`.

The thresholds were chosen on the tuning runs. The default runs have other seeds, and more set-ups.
Logs are cached in benchmarks/.runs.
"""

import collections
import contextlib
import multiprocessing
import sys

import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure

import rl_plugins
from benchmarks.harness import RUNS_DIRECTORY, check_target, compute_exit_status, load_targets
from benchmarks.reliability.finding_runs import FAULTY, HEALTHY, HEALTHY_HELD_OUT

TARGETS = load_targets("reliability.critic_findings")
FACTORIES = {name: make_run for name, (make_run, _) in (HEALTHY | HEALTHY_HELD_OUT).items()}
FACTORIES |= {name: make_run for runs in FAULTY.values() for name, make_run in runs.items()}
CALLBACK_CLASSES = rl_plugins.TDErrorCallback, rl_plugins.AdvantageCallback, rl_plugins.CalibrationCallback


def train_and_score(name, seed):
    """Return the run's log directory and its score, training it unless it is cached."""
    directory = RUNS_DIRECTORY / f"{name}-{seed}"
    if not (directory / "score").exists():
        torch.set_num_threads(1)
        model, steps = FACTORIES[name](seed)
        model.set_logger(configure(str(directory), ["csv"]))
        with contextlib.suppress(rl_plugins.NonFiniteError):
            model.learn(steps, [cls(min(steps // 16, 2500)) for cls in CALLBACK_CLASSES])
        (directory / "score").write_text(str(evaluate_policy(model, model.get_env(), 20)[0]))
    return directory, float((directory / "score").read_text())


def main(is_tuning):
    seeds = (100, 101) if is_tuning else (2, 3)
    healthy_runs = HEALTHY if is_tuning else HEALTHY | HEALTHY_HELD_OUT
    expected_kinds = {name: kind for kind, runs in FAULTY.items() for name in runs}
    label_counts, error_counts = collections.Counter(), collections.Counter()
    with multiprocessing.get_context("spawn").Pool() as pool:
        jobs = [
            (name, pool.apply_async(train_and_score, (name, seed)))
            for name in [*healthy_runs, *expected_kinds]
            for seed in seeds
        ]
        for name, job in jobs:
            directory, score = job.get()
            kinds = [finding.kind for finding in rl_plugins.find_faults(directory) if finding.kind in FAULTY]
            if name in expected_kinds:
                label, error = "faulty", "" if expected_kinds[name] in kinds else "false negative"
            elif score >= healthy_runs[name][1]:
                label, error = "healthy", "false positive" if kinds else ""
            else:
                label, error = "low score", ""
            label_counts[label] += 1
            error_counts[f"{error}s"] += 1
            print(f"{directory.name:24} {label:10} {score:8.1f}   {', '.join(kinds):30} {error}", flush=True)
    print(dict(label_counts))
    return compute_exit_status(
        check_target(name, error_counts[name], target, "{}") for name, target in TARGETS.items()
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] == ["tuning"]))
