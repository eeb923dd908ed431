"""Check what `diagnose_env` finds: `python -m benchmarks.reliability.env_check [planted|public]`.

planted: the envs with injected bugs, on which its thresholds were chosen.
public: prints its findings on public envs. It needs the box2d extra, mujoco, minigrid and highway-env.
"""

import sys
import time
import warnings

import gymnasium as gym

from benchmarks.harness import check_target, compute_exit_status, load_targets
from rl_plugins import diagnose_env
from tests.support.raw_envs import BUGS, ENVS, make_bug_free_env

TARGETS = load_targets("reliability.env_check")
GYMNASIUM_FAMILIES = ("classic_control", "toy_text", "box2d", "mujoco")
THIRD_PARTY_ENVS = [
    f"minigrid:MiniGrid-{name}-v0"
    for name in ("Empty-8x8", "DoorKey-8x8", "LavaGapS7", "Dynamic-Obstacles-6x6")
]
THIRD_PARTY_ENVS += [
    f"highway_env:{name}-v0" for name in ("highway-fast", "roundabout", "parking", "racetrack")
]


def time_diagnosis(env):
    start = time.perf_counter()
    return diagnose_env(env, seed=1), time.perf_counter() - start


def check_injected_bugs():
    """Return whether each floor holds."""
    is_named, false_positive_count, max_seconds = [], 0, 0
    for env_name in ENVS:
        false_positive_count += len(time_diagnosis(make_bug_free_env(env_name))[0])
        for bug_name, (expected_kind, inject_bug, env_names) in BUGS.items():
            if env_name in env_names:
                diagnosis, seconds = time_diagnosis(inject_bug(make_bug_free_env(env_name)))
                kinds, max_seconds = [finding.kind for finding in diagnosis], max(max_seconds, seconds)
                is_named.append(expected_kind in kinds)
                if kinds != [expected_kind]:
                    print(f"{env_name}, {bug_name}: {kinds}", flush=True)
    print(f"{sum(is_named)} of {len(is_named)} named")
    figures = [
        ("injected bugs named", sum(is_named) / len(is_named), "{:.0%}"),
        ("findings in envs without a bug", false_positive_count, "{}"),
        ("slowest check", max_seconds, "{:.1f} s"),
    ]
    return [check_target(name, value, TARGETS[name], value_format) for name, value, value_format in figures]


def print_public_findings():
    specs = [
        spec
        for spec in gym.registry.values()
        if any(f"envs.{family}." in str(spec.entry_point) for family in GYMNASIUM_FAMILIES)
    ]
    latest_ids = {spec.name: spec.id for spec in sorted(specs, key=lambda spec: spec.version)}
    for env_id in [*latest_ids.values(), *THIRD_PARTY_ENVS]:
        diagnosis, seconds = time_diagnosis(env_id)
        print(f"{env_id}: {diagnosis.steps:,} steps in {seconds:.1f} s", flush=True)
        for finding in diagnosis:
            print(f"    {finding.kind}: {finding.evidence}")


def main():
    parts, results = {"planted": check_injected_bugs, "public": print_public_findings}, []
    for name in sys.argv[1:] or parts:
        results += parts[name]() or []
    return compute_exit_status(results)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(main())
