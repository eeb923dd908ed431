"""Score BC, GAIL and AIRL: `python -m benchmarks.learning.imitation_scores [ENV ...]`.

A teacher, trained with a preset, gives 20 episodes. A score is the greedy policy's mean return over 100
episodes, on a scale from a random policy (0) to the teacher (1). All methods run with their defaults.
"""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import torch

import rl_plugins
from benchmarks.harness import Target, check_target, compute_exit_status, load_targets
from benchmarks.learning.preset_scores import compute_final_score
from rl_plugins import Demonstrations

SEEDS, TEACHER_SEED = range(5), 1
TARGETS = load_targets("learning.imitation_scores")


def record_teacher(env_id):
    """Return the teacher's demonstrations, a random policy's score and the teacher's score."""
    torch.set_num_threads(1)
    teacher = rl_plugins.A2C.tuned(env_id, seed=TEACHER_SEED).learn()
    space = gym.make(env_id).action_space
    space.seed(0)
    random_return = Demonstrations.record(lambda _: space.sample(), env_id, 100, seed=0).returns.mean()
    return (
        Demonstrations.record(teacher, env_id, 20, seed=0),
        random_return,
        compute_final_score(teacher, env_id),
    )


def train_and_score(method, demonstrations, env_id, seed):
    """Return the seconds of training and the final score."""
    torch.set_num_threads(1)
    start = time.perf_counter()
    env_arguments = () if method == "BC" else (env_id,)
    learner = getattr(rl_plugins, method)(demonstrations, *env_arguments, seed=seed).learn()
    return time.perf_counter() - start, compute_final_score(learner, env_id)


def check_envs(env_ids):
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        teachers = list(pool.map(record_teacher, env_ids))
        for env_id, (demonstrations, random_score, teacher_score) in zip(env_ids, teachers, strict=True):
            print(f"{env_id}: random {random_score:.1f}, teacher {teacher_score:.1f}")
            futures_by_method = {
                method: [pool.submit(train_and_score, method, demonstrations, env_id, seed) for seed in SEEDS]
                for method in ("BC", "GAIL", "AIRL")
            }
            for method, futures in futures_by_method.items():
                seconds, returns = zip(*(future.result() for future in futures), strict=True)
                scores = [(value - random_score) / (teacher_score - random_score) for value in returns]
                listed_scores = ", ".join(f"{score:.2f}" for score in scores)
                name = f"  {method:4} {listed_scores}   {statistics.median(seconds):.0f} s   median"
                yield check_target(name, statistics.median(scores), TARGETS.get(env_id, Target()), "{:.3f}")


if __name__ == "__main__":
    sys.exit(compute_exit_status(check_envs(sys.argv[1:] or list(TARGETS))))
