"""One run of `benchmarks.speed.imitation`. It takes LIBRARY METHOD SEED TIME_LIMIT, and prints JSON.

The peer's virtual environment has Gymnasium 0.29, so this module uses only what both versions have.
"""

import json
import sys
import time
import warnings

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.harness import Subject, compute_rate

ENV_ID, EPISODE_COUNT, SOLVED_RETURN, EVAL_INTERVAL = "FixedCartPole-v0", 20, 475, 16_384


class FixedCartPole(CartPoleEnv):
    """CartPole as in the seals package: it never terminates, and the reward is 1 while within bounds."""

    def __init__(self, render_mode=None):
        super().__init__()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)

    def step(self, action):
        self.steps_beyond_terminated = None
        is_out_of_bounds = super().step(action)[2]
        position, velocity, angle, angular_velocity = self.state
        self.state = position, velocity, (angle + np.pi) % (2 * np.pi) - np.pi, angular_velocity
        return np.array(self.state, np.float32), float(not is_out_of_bounds), False, False, {}


gym.register(ENV_ID, FixedCartPole, max_episode_steps=500)


class TrainingFinished(Exception):
    """The exception that stops training. Its argument is the run's result."""


class StopWhenSolvedCallback(BaseCallback):
    """A callback that stops training at SOLVED_RETURN or `time_limit`. `seconds` excludes its evaluations."""

    passive = True

    def __init__(self, time_limit):
        super().__init__()
        self.time_limit, self.next_eval_step = time_limit, EVAL_INTERVAL
        self.eval_envs = make_vec_env(ENV_ID, 10, seed=10_000)
        self.seconds, self.resume_time = 0.0, time.perf_counter()

    def _on_step(self):
        if self.num_timesteps >= self.next_eval_step:
            self.seconds += time.perf_counter() - self.resume_time
            self.next_eval_step += EVAL_INTERVAL
            is_solved = bool(evaluate_policy(self.model, self.eval_envs, 10)[0] >= SOLVED_RETURN)
            if is_solved or self.seconds > self.time_limit:
                raise TrainingFinished(self.get_result(is_solved))
            self.resume_time = time.perf_counter()
        return True

    def get_result(self, is_solved):
        return {"seconds": self.seconds, "steps": self.num_timesteps, "solved": is_solved}


def record_expert_episodes():
    env, episodes = gym.make(ENV_ID), []
    for seed in range(EPISODE_COUNT):
        observations, actions = [env.reset(seed=seed)[0]], []
        for _ in range(500):
            actions.append(int(observations[-1] @ [0.1, 0.5, 5, 1] > 0))
            observations.append(env.step(actions[-1])[0])
        episodes.append({"obs": np.array(observations), "acts": np.array(actions)})
    return episodes


def make_learner_subject(learn, trial_size):
    """Return a subject for `learn(count)`, which makes `count` updates or steps."""

    def run_learner(count):
        learn(count)
        return count

    return Subject(run_learner, trial_size, warm_up_sizes=(50,))


def measure_update_rate(learn, update_count):
    subject = make_learner_subject(learn, update_count)
    subject.warm_up()
    return {"rate": compute_rate([subject.run_trial()])}


def make_our_learner(method, seed):
    import rl_plugins

    episodes = [episode | {"terminated": False} for episode in record_expert_episodes()]
    demonstrations = rl_plugins.Demonstrations.from_episodes(ENV_ID, episodes)
    if method == "bc":
        settings = {"batch_size": 32, "ent_coef": 1e-3, "policy_kwargs": {"net_arch": [32, 32]}}
        return rl_plugins.BC(demonstrations, seed=seed, **settings)
    return getattr(rl_plugins, method.upper())(demonstrations, ENV_ID, seed=seed)


def run_our_method(method, seed, time_limit):
    if method == "bc":
        return measure_update_rate(make_our_learner(method, seed).learn, 100_000)
    make_our_learner(method, None).learn(2048)  # Compile outside the timed run.
    make_our_learner(method, seed).learn(callback=(callback := StopWhenSolvedCallback(time_limit)))
    return callback.get_result(is_solved=False)


def run_peer_method(method, seed, time_limit):
    """Run the `imitation` package, with the settings of its tutorials for this env."""
    from imitation.algorithms.adversarial import airl, gail
    from imitation.algorithms.bc import BC
    from imitation.data.types import Trajectory
    from imitation.rewards.reward_nets import BasicRewardNet, BasicShapedRewardNet
    from imitation.util.logger import configure
    from imitation.util.networks import RunningNorm

    envs = make_vec_env(ENV_ID, 8, seed=seed)
    trajectories = [Trajectory(**episode, infos=None, terminal=True) for episode in record_expert_episodes()]
    spaces = {"observation_space": envs.observation_space, "action_space": envs.action_space}
    common_arguments = {"demonstrations": trajectories, "custom_logger": configure(format_strs=[])}
    if method == "bc":
        bc = BC(**spaces, rng=np.random.default_rng(seed), **common_arguments)
        return measure_update_rate(lambda count: bc.train(n_batches=count, progress_bar=False), 2000)
    trainer_class, network_class, batch_size, update_count, ppo_settings = {
        "gail": (gail.GAIL, BasicRewardNet, 1024, 8, {"learning_rate": 4e-4}),
        "airl": (
            airl.AIRL,
            BasicShapedRewardNet,
            2048,
            16,
            {"learning_rate": 5e-4, "clip_range": 0.1, "vf_coef": 0.1},
        ),
    }[method]
    trainer = trainer_class(
        demo_batch_size=batch_size,
        gen_replay_buffer_capacity=512,
        n_disc_updates_per_round=update_count,
        venv=envs,
        gen_algo=PPO("MlpPolicy", envs, gamma=0.95, n_epochs=5, seed=seed, **ppo_settings),
        reward_net=network_class(*spaces.values(), normalize_input_layer=RunningNorm),
        **common_arguments,
    )
    trainer.gen_callback = [trainer.gen_callback, StopWhenSolvedCallback(time_limit)]
    return trainer.train(10**8)


def main(library, method, seed, time_limit):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    run_method = run_peer_method if library == "imitation" else run_our_method
    try:
        result = run_method(method, int(seed), float(time_limit))
    except TrainingFinished as exception:
        result = exception.args[0]
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
