"""Train on three envs in raw units from the command line.

`python -m benchmarks.learning.own_envs [train|clone]`

train: `train ppo` with no options, beside SB3's PPO under VecNormalize, for the same 100,000 steps.
clone: `imitate bc` on a scripted rule, and then `train --resume`.
A score is the deterministic policy's mean over 100 episodes. SB3's runs are cached in benchmarks/.runs.
"""

import contextlib
import io
import re
import sys
import tempfile

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.harness import RUNS_DIRECTORY, check_target, compute_exit_status, load_targets
from rl_plugins import A2C, Demonstrations, diagnose_env
from rl_plugins.cli.main import main
from tests.support import raw_envs

ENV_NAMES, SEEDS, SB3_SEEDS = ("Inventory", "Boiler", "Loading"), range(5), range(2)
TARGETS = load_targets("learning.own_envs")


def run_command(line):
    """Run `rl-plugins` with the arguments in `line`, and return its output."""
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        status = main([*line.split(), "--import", raw_envs.__name__])
    assert status == 0, output.getvalue()
    return output.getvalue()


def get_env_id(env_name):
    return f"{raw_envs.__name__}:{env_name}-v0"


def evaluate_model(source, env_name):
    output = run_command(f"eval {source} --env {get_env_id(env_name)} --episodes 100")
    return float(re.search(r"mean return (\S+)", output)[1])


def compute_sb3_score(env_name, seed):
    path = RUNS_DIRECTORY / f"stock-{env_name}-{seed}"
    if not path.with_suffix(".pkl").exists():
        is_dict = env_name == "Loading"
        keys = ["kilograms", "fees", "room"] if is_dict else None
        env = VecNormalize(make_vec_env(f"{env_name}-v0"), norm_obs_keys=keys)
        algorithm, policy = (
            (sb3_contrib.MaskablePPO, "MultiInputPolicy") if is_dict else (sb3.PPO, "MlpPolicy")
        )
        RUNS_DIRECTORY.mkdir(exist_ok=True)
        algorithm(policy, env, seed=seed, device="cpu").learn(100_000).save(path)
        env.save(path.with_suffix(".pkl"))
    return evaluate_model(f"{path}.zip --vec-normalize {path}.pkl", env_name)


def check_worst_seed(env_name, target_name, values):
    return check_target(f"{env_name}: {target_name}", min(values), TARGETS[target_name], "{:.1%}")


def check_training(env_name):
    """Check our scores' lead over SB3's mean, as a share of that mean's distance from a random policy."""
    random_score = diagnose_env(f"{env_name}-v0").random_return
    sb3_scores = np.array([compute_sb3_score(env_name, seed) for seed in SB3_SEEDS])
    for seed in SEEDS:
        run_command(f"train ppo {get_env_id(env_name)} --seed {seed} --out {env_name}-{seed}")
    scores = np.array([evaluate_model(f"{env_name}-{seed}", env_name) for seed in SEEDS])
    print(f"{env_name}: random {random_score:.0f}, SB3 {sb3_scores.round()}, ours {scores.round()}")
    leads = (scores - sb3_scores.mean()) / abs(sb3_scores.mean() - random_score)
    yield check_worst_seed(env_name, "score against SB3's PPO", leads)


def check_cloning(env_name):
    rule, agreements, changes = getattr(raw_envs, env_name).select_expert_action, [], []
    train_set, test_set = (
        Demonstrations.record(rule, gym.make(f"{env_name}-v0"), 400, seed=seed) for seed in (0, 1)
    )
    train_set.save(env_name)
    print(f"{env_name}: the rule scores {train_set.returns.mean():.0f}")
    for seed in SEEDS:
        clone, baseline = f"{env_name}-clone-{seed}", f"{env_name}-start-{seed}"
        run_command(f"imitate bc {env_name}.zip {get_env_id(env_name)} --seed {seed} --out {clone}")
        actions = A2C.load(f"{clone}/model").predict(test_set.observations, deterministic=True)[0]
        # A continuous action agrees if it is within 2% of its upper bound.
        tolerance = 0.02 * getattr(train_set.action_space, "high", 0)
        is_close = np.abs(actions - test_set.actions) <= tolerance
        agreements.append(is_close.reshape(len(actions), -1).all(axis=1).mean())
        # Only masks keep a clone from an illegal action, so it is scored as the start of a masked run.
        run_command(f"train --resume {clone} --out {baseline} --steps 1 --set learning_rate=0")
        run_command(f"train --resume {clone}")
        score, tuned_score = evaluate_model(baseline, env_name), evaluate_model(f"{clone}-tuned", env_name)
        changes.append((tuned_score - score) / abs(score))
        print(
            f"    seed {seed}: agrees on {agreements[-1]:.1%},",
            f"scores {score:.0f}, fine-tuned {tuned_score:.0f}",
            flush=True,
        )
    yield check_worst_seed(env_name, "agreement with the rule", agreements)
    yield check_worst_seed(env_name, "change by fine-tuning", changes)


def check_parts(part_names):
    checks = {"train": check_training, "clone": check_cloning}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for part_name in part_names or checks:
            for env_name in ENV_NAMES:
                yield from checks[part_name](env_name)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(compute_exit_status(check_parts(sys.argv[1:])))
