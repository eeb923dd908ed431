"""Check the report's findings on the policy, and its comparison of groups of seeds.

`python -m benchmarks.reliability.policy_findings [fresh|groups|tuning]`

The thresholds were chosen on the tuning runs. A run is labelled by its deterministic policy's score, which
the report does not see. Logs are cached in benchmarks/.runs.
"""

import contextlib
import sys

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure

import rl_plugins
from benchmarks.harness import RUNS_DIRECTORY, check_target, compute_exit_status, load_targets
from benchmarks.reliability.finding_runs import ACROBOT, CARTPOLE, PENDULUM, TRAVEL, ZOO_PPO, make_run_factory
from rl_plugins.report.groups import estimate_mean, group_logs
from rl_plugins.report.outputs import load_logs
from tests.support import raw_envs  # noqa: F401

TARGETS = load_targets("reliability.policy_findings")
POLICY_KINDS = {"return fell", "policy collapsed", "no progress"}
INVENTORY = "Inventory-v0"
# (a random policy's score, a good score). A run is dead in the lowest quarter, and healthy above the range.
SCORE_RANGES = {CARTPOLE: (22, 450), ACROBOT: (-500, -110), PENDULUM: (-1230, -220), TRAVEL: (-970, -860)}
SCORE_RANGES[INVENTORY] = (-75_000, 58_000)


def make_preset_case(algorithm, env):
    def make_run(seed):
        model = algorithm.tuned(env, seed=seed)
        return model, model.budget

    return env, make_run


def make_custom_case(algorithm, env, steps, **settings):
    return env, make_run_factory(algorithm, env, steps, **settings)


RUNS = {
    **{
        f"{algorithm.name}-{env}": make_preset_case(algorithm, env)
        for algorithm in (rl_plugins.DQN, rl_plugins.A2C, rl_plugins.PPO)
        for env in (TRAVEL, CARTPOLE, ACROBOT)
    },
    "REINFORCE-cartpole": make_preset_case(rl_plugins.REINFORCE, CARTPOLE),
    "PPO-pendulum": make_preset_case(rl_plugins.PPO, PENDULUM),
    "PPO-inventory": make_custom_case(rl_plugins.PPO, INVENTORY, 100_000, normalize=True),
    "sb3-PPO-cartpole": make_custom_case(sb3.PPO, CARTPOLE, 30_000, learning_rate=1e-3, **ZOO_PPO),
    "sb3-A2C-travel": make_custom_case(sb3.A2C, TRAVEL, 40_000, policy=rl_plugins.BaselinePolicy, n_envs=8),
    # These are set up to fail.
    "A2C-large-rate": make_custom_case(rl_plugins.A2C, CARTPOLE, 30_000, learning_rate=0.05),
    "A2C-tiny-rate": make_custom_case(rl_plugins.A2C, CARTPOLE, 30_000, learning_rate=1e-8),
    "A2C-raw": make_custom_case(rl_plugins.A2C, INVENTORY, 50_000),
    "A2C-pendulum": make_custom_case(rl_plugins.A2C, PENDULUM, 50_000, learning_rate=0.02),
    "PPO-large-rate": make_custom_case(rl_plugins.PPO, CARTPOLE, 50_000, learning_rate=0.1),
    "PPO-tiny-rate": make_custom_case(rl_plugins.PPO, PENDULUM, 50_000, learning_rate=1e-8),
    "PPO-acrobot": make_custom_case(rl_plugins.PPO, ACROBOT, 50_000, learning_rate=0.1),
    "DQN-tiny-rate": make_custom_case(rl_plugins.DQN, CARTPOLE, 30_000, learning_rate=1e-8),
    "DQN-defaults": make_custom_case(rl_plugins.DQN, CARTPOLE, 30_000),
    "DQN-no-target": make_custom_case(
        rl_plugins.DQN, CARTPOLE, 30_000, learning_rate=3e-3, gamma=1, target_update_interval=1
    ),
    "REINFORCE-large-rate": make_custom_case(rl_plugins.REINFORCE, CARTPOLE, 30_000, learning_rate=0.5),
    "sb3-A2C-large-rate": make_custom_case(sb3.A2C, CARTPOLE, 24_000, n_envs=8, learning_rate=0.1),
    "sb3-PPO-tiny-rate": make_custom_case(
        sb3.PPO, PENDULUM, 16_000, n_envs=8, n_steps=128, batch_size=512, learning_rate=1e-8
    ),
    "sb3-PPO-large-rate": make_custom_case(sb3.PPO, CARTPOLE, 12_000, learning_rate=0.2, **ZOO_PPO),
    "sb3-DQN-defaults": make_custom_case(sb3.DQN, CARTPOLE, 16_000, n_envs=4),
}


def train_and_score(name, seed):
    """Return the run's log directory and its score, training it unless it is cached."""
    directory = RUNS_DIRECTORY / f"policy-{name}-{seed}"
    if not (directory / "score").exists():
        model, steps = RUNS[name][1](seed)
        model.set_logger(configure(str(directory), ["csv"]))
        with contextlib.suppress(rl_plugins.NonFiniteError):
            model.learn(steps, rl_plugins.AdvantageCallback(min(steps // 16, 2500)))
        (directory / "score").write_text(str(evaluate_policy(model, model.get_env(), 20)[0]))
    return directory, float((directory / "score").read_text())


def check_findings(seeds, names):
    """Yield whether each floor holds on the runs of `names`."""
    has_finding = {"healthy": [], "dead": [], "neither": []}
    for name in names:
        low, high = SCORE_RANGES[RUNS[name][0]]
        for directory, score in (train_and_score(name, seed) for seed in seeds):
            kinds = POLICY_KINDS & {finding.kind for finding in rl_plugins.find_faults(directory)}
            label = "healthy" if score >= high else "dead" if score < low + (high - low) / 4 else "neither"
            has_finding[label].append(bool(kinds))
            print(f"{directory.name:36} {label:8} {score:9.1f}   {', '.join(sorted(kinds))}", flush=True)
    print({label: f"found in {sum(flags)} of {len(flags)}" for label, flags in has_finding.items()})
    for name, value, value_format in (
        ("dead runs with a finding", np.mean(has_finding["dead"]), "{:.0%}"),
        ("healthy runs with a finding", sum(has_finding["healthy"]), "{}"),
    ):
        yield check_target(name, value, TARGETS[name], value_format)


def compute_group_scores(seeds):
    runs = [[rl_plugins.AdvantageCallback(200)] for _ in seeds]
    for seed, callbacks in zip(seeds, runs, strict=True):
        rl_plugins.A2C("MlpPolicy", CARTPOLE, seed=seed).learn(3000, callbacks)
    return group_logs(load_logs([{"same": runs}]))[0].scores


def check_equal_groups(trial_count=100):
    """Check how often two groups of five seeds with the same settings are called different."""
    differences = [
        estimate_mean(
            compute_group_scores(range(seed, seed + 5)), compute_group_scores(range(seed + 5, seed + 10))
        )
        for seed in range(0, 10 * trial_count, 10)
    ]
    name = "equal groups called different"
    share = np.mean([difference.low > 0 or difference.high < 0 for difference in differences])
    yield check_target(name, share, TARGETS[name], "{:.0%}")


def main():
    parts = {
        "tuning": lambda: check_findings([100], [name for name in RUNS if not name.startswith("sb3")]),
        "fresh": lambda: check_findings([2, 3, 4], RUNS),
        "groups": check_equal_groups,
    }
    return compute_exit_status(
        result for name in sys.argv[1:] or ("fresh", "groups") for result in parts[name]()
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main())
