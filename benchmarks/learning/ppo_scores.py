"""Compare our PPO's scores with SB3's, at the defaults: `python -m benchmarks.learning.ppo_scores [FILE]`.

SB3's runs take about 25 minutes, so their scores are cached in FILE. The exit status is 1 if a Mann–Whitney
test finds a difference on any env.
"""

import json
import sys
from pathlib import Path

import numpy as np
import stable_baselines3
import torch
from scipy import stats

import rl_plugins
from benchmarks.harness import check_target, compute_exit_status, load_targets
from benchmarks.learning.preset_scores import compute_final_score

# Short enough that the scores have not yet reached their ceiling.
STEPS = {"CartPole-v1": 10_240, "Acrobot-v1": 40_960, "Pendulum-v1": 102_400}
SEEDS = range(10)
TARGETS = load_targets("learning.ppo_scores")


def train_and_score(library, env_id):
    models = (library.PPO("MlpPolicy", env_id, seed=seed, device="cpu") for seed in SEEDS)
    return [float(compute_final_score(model.learn(STEPS[env_id]), env_id)) for model in models]


def check_envs(cache_path):
    sb3_scores = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    for env_id in STEPS.keys() - sb3_scores.keys():
        sb3_scores[env_id] = train_and_score(stable_baselines3, env_id)
        cache_path.write_text(json.dumps(sb3_scores))
    for env_id in STEPS:
        samples = {"ours": train_and_score(rl_plugins, env_id), "SB3": sb3_scores[env_id]}
        for name, scores in samples.items():
            print(
                f"{env_id:12} {name:4} mean {np.mean(scores):7.1f}  ", np.round(scores).astype(int).tolist()
            )
        p_value = stats.mannwhitneyu(*samples.values()).pvalue
        yield check_target(f"{env_id:12} p", p_value, TARGETS["Mann–Whitney p"], "{:.2f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(compute_exit_status(check_envs(Path(sys.argv[1] if sys.argv[1:] else "sb3_ppo_scores.json"))))
