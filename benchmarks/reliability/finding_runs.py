"""Training runs that test the report: healthy ones, and ones that are set up to have one fault.

Each factory takes a seed, and returns a model and its number of steps.
"""

import copy

import gymnasium as gym
import numpy as np
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

import rl_plugins
from rl_plugins import BaselinePolicy


class NoisyRewardEnv(gym.Env):
    """A chain of ten states. Every action's reward is N(−0.1, 1), so a maximum over estimates is biased."""

    observation_space = gym.spaces.Discrete(11)

    def __init__(self, continuous=False):
        self.action_space = gym.spaces.Box(-1, 1, (4,)) if continuous else gym.spaces.Discrete(20)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        self.position += 1
        return self.position, self.np_random.normal(-0.1, 1), self.position == 10, False, {}


def make_run_factory(algorithm, env, steps, policy="MlpPolicy", n_envs=1, normalize=False, **settings):
    def make_run(seed):
        envs = make_vec_env(env, n_envs, seed=seed)
        envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99)) if normalize else envs
        return algorithm(policy, envs, seed=seed, device="cpu", **copy.deepcopy(settings)), steps

    return make_run


def make_preset_factory(env, **arguments):
    def make_run(seed):
        model = rl_plugins.DQN.tuned(gym.make(env, **arguments), seed=seed)
        return model, model.budget

    return make_run


CARTPOLE, ACROBOT, PENDULUM, TRAVEL = "CartPole-v1", "Acrobot-v1", "Pendulum-v1", "TravelTD-v0"
PENDULUM_SETTINGS = {
    "learning_rate": 1e-3,
    "gamma": 0.98,
    "batch_size": 128,
    "policy_kwargs": {"net_arch": [64, 64]},
}
ACTION_NOISE = {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))}
ZOO_PPO = {"n_envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
WIDE_PPO = {"n_envs": 16, "n_steps": 256, "n_epochs": 4, "gae_lambda": 0.94, "normalize": True}
SDE_PPO = {"n_envs": 4, "n_steps": 1024, "gamma": 0.9, "use_sde": True, "sde_sample_freq": 4}
FAST_TARGET_UPDATES = {"learning_rate": 1e-3, "target_update_interval": 100, "train_freq": 1}

# A run counts as healthy if its greedy policy ends with at least this score.
HEALTHY = {
    "dqn-travel": (make_preset_factory(TRAVEL), -860),
    "dqn-cartpole": (make_preset_factory(CARTPOLE), 450),
    "dqn-acrobot": (make_preset_factory(ACROBOT), -110),
    "dqn-mountaincar": (make_preset_factory("MountainCar-v0"), -120),
    "ppo-cartpole": (make_run_factory(PPO, CARTPOLE, 50_000, learning_rate=1e-3, **ZOO_PPO), 450),
    "ppo-acrobot": (make_run_factory(PPO, ACROBOT, 120_000, **WIDE_PPO), -110),
    "a2c-cartpole": (make_run_factory(A2C, CARTPOLE, 150_000, n_envs=8), 450),
    "a2c-travel": (make_run_factory(A2C, TRAVEL, 40_000, BaselinePolicy, n_envs=8), -860),
    "trpo-cartpole": (make_run_factory(TRPO, CARTPOLE, 40_000, n_envs=4, n_steps=256, gamma=0.98), 450),
    "sac-pendulum": (make_run_factory(SAC, PENDULUM, 10_000, **PENDULUM_SETTINGS), -220),
    "td3-pendulum": (make_run_factory(TD3, PENDULUM, 14_000, **PENDULUM_SETTINGS, **ACTION_NOISE), -220),
}
# These runs were not used to choose the thresholds.
HEALTHY_HELD_OUT = {
    "dqn-traffic": (make_preset_factory(TRAVEL, traffic=0.3), -950),
    "dqn-lunarlander": (make_preset_factory("LunarLander-v3"), 180),
    "ppo-pendulum": (make_run_factory(PPO, PENDULUM, 80_000, learning_rate=1e-3, **SDE_PPO), -220),
    "a2c-acrobot": (make_run_factory(A2C, ACROBOT, 100_000, BaselinePolicy, n_envs=8), -110),
    "tqc-pendulum": (make_run_factory(TQC, PENDULUM, 10_000, **PENDULUM_SETTINGS), -220),
    "crossq-pendulum": (make_run_factory(CrossQ, PENDULUM, 8000, **PENDULUM_SETTINGS), -220),
}

OUR_DQN = rl_plugins.DQN
NO_TARGET_NETWORK = {"learning_rate": 3e-3, "gamma": 1.0, "target_update_interval": 1, "train_freq": 1}
OVERFITTING_SETTINGS = FAST_TARGET_UPDATES | {
    "buffer_size": 200,
    "learning_rate": 3e-3,
    "exploration_final_eps": 0.1,
}
LARGE_NOISE = NormalActionNoise(np.zeros(4), np.full(4, 0.3))
MONTE_CARLO = {"n_envs": 4, "n_steps": 256, "gae_lambda": 1.0, "policy": BaselinePolicy}
FAULTY = {
    "diverging": {
        "dqn-no-target": make_run_factory(OUR_DQN, CARTPOLE, 30_000, **NO_TARGET_NETWORK),
        "sb3-dqn-no-target": make_run_factory(DQN, CARTPOLE, 8000, **NO_TARGET_NETWORK),
        "ddpg-no-target": make_run_factory(
            DDPG, PENDULUM, 5000, **PENDULUM_SETTINGS | {"tau": 1, "gamma": 1, "learning_rate": 0.01}
        ),
    },
    "overestimation": {
        "dqn-casino": make_run_factory(OUR_DQN, NoisyRewardEnv, 30_000, **OVERFITTING_SETTINGS),
        "qrdqn-casino": make_run_factory(
            QRDQN, NoisyRewardEnv, 8000, policy_kwargs={"n_quantiles": 10}, **OVERFITTING_SETTINGS
        ),
        "ddpg-casino": make_run_factory(
            DDPG,
            lambda: NoisyRewardEnv(True),
            8000,
            buffer_size=500,
            action_noise=LARGE_NOISE,
            **PENDULUM_SETTINGS,
        ),
        "dqn-large-rate": make_run_factory(
            OUR_DQN, CARTPOLE, 30_000, **FAST_TARGET_UPDATES | {"learning_rate": 0.05}
        ),
    },
    "not learning": {
        "dqn-tiny-rate": make_run_factory(OUR_DQN, CARTPOLE, 30_000, learning_rate=1e-7),
        "dqn-stale-target": make_run_factory(OUR_DQN, ACROBOT, 30_000, target_update_interval=10**6),
        "ppo-no-value-loss": make_run_factory(PPO, CARTPOLE, 20_000, vf_coef=0, **ZOO_PPO),
        "ppo-large-rewards": make_run_factory(PPO, TRAVEL, 20_000, n_envs=4, n_steps=512),
    },
    "idle baseline": {
        "a2c-none": make_run_factory(
            A2C, CARTPOLE, 30_000, policy_kwargs={"baseline": "none"}, **MONTE_CARLO
        ),
        "ppo-mean": make_run_factory(
            PPO, CARTPOLE, 20_000, policy_kwargs={"baseline": "mean"}, **MONTE_CARLO
        ),
    },
}
