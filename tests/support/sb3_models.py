"""Small models of every algorithm that has a critic, and an env that any of them can run on."""

import gymnasium as gym
import numpy as np
import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import rl_plugins
from rl_plugins import AdvantageCallback, CalibrationCallback, TDErrorCallback

DISCRETE = {"DQN": sb3.DQN, "QRDQN": contrib.QRDQN, "our DQN": rl_plugins.DQN}
CONTINUOUS = {"SAC": sb3.SAC, "TD3": sb3.TD3, "DDPG": sb3.DDPG, "TQC": contrib.TQC, "CrossQ": contrib.CrossQ}
OFF_POLICY = DISCRETE | CONTINUOUS
ON_POLICY = {
    "A2C": sb3.A2C,
    "PPO": sb3.PPO,
    "TRPO": contrib.TRPO,
    "RecurrentPPO": contrib.RecurrentPPO,
    "MaskablePPO": contrib.MaskablePPO,
}
ALGORITHMS = OFF_POLICY | ON_POLICY
VECTOR_SPACE = spaces.Box(-1, 1, (3,))
GOAL_SPACE = spaces.Dict(dict.fromkeys(("observation", "achieved_goal", "desired_goal"), VECTOR_SPACE))


class NoiseEnv(gym.Env):
    """An env with random observations and rewards.

    Each step terminates with probability `end_probability`, and is truncated with the same probability.
    """

    def __init__(self, is_continuous=False, space=VECTOR_SPACE, end_probability=0.1):
        self.observation_space, self.end_probability = space, end_probability
        self.action_space = spaces.Box(0, 4, (2,)) if is_continuous else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = (bool(x) for x in self.np_random.random(2) < self.end_probability)
        reward = float(self.np_random.normal() + np.sum(action))
        return self.observation_space.sample(), reward, terminated, truncated, {}

    def action_masks(self):
        return np.array([True, True, False])

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(axis=-1)


def make_noise_vec_env(name, n_envs=1, normalize=False, **env_kwargs):
    envs = make_vec_env(
        NoiseEnv, n_envs, seed=0, env_kwargs={"is_continuous": name in CONTINUOUS} | env_kwargs
    )
    return VecNormalize(envs) if normalize else envs


def make_small_sb3_model(name, env=None, policy_kwargs=None, cls=None, **settings):
    """Return a small model of ALGORITHMS[name], or of its subclass `cls`, with a fixed seed."""
    env = make_noise_vec_env(name) if env is None else env
    policy = "MultiInput" if isinstance(env.observation_space, spaces.Dict) else "Mlp"
    network = {"net_arch": [8]}
    if name in OFF_POLICY:
        defaults = {"learning_starts": 20, "batch_size": 16, "buffer_size": 1000, "train_freq": 10}
    else:
        defaults = {"n_steps": 20} | ({} if name == "A2C" else {"batch_size": 20})
        defaults |= {"n_epochs": 1} if "PPO" in name else {"n_critic_updates": 1} if name == "TRPO" else {}
    if name == "RecurrentPPO":
        policy, network = policy + "Lstm", network | {"lstm_hidden_size": 8}
    if name == "QRDQN":
        network["n_quantiles"] = 7
    defaults |= {"seed": 0, "device": "cpu", "policy_kwargs": network | (policy_kwargs or {})}
    return (cls or ALGORITHMS[name])(policy + "Policy", env, **defaults | settings)


def make_diagnostic_callbacks(log_freq=None):
    return [TDErrorCallback(log_freq), AdvantageCallback(log_freq), CalibrationCallback(log_freq)]


def make_exact_travel_model(algorithm, minutes=None, epsilon=0.0, env=None):
    """Return a TravelTD model with a learning rate of 0, whose critic has the exact values.

    `minutes` replaces the predicted remaining times for the two cities on the best route.
    """
    env = env or gym.make("TravelTD-v0")
    values, q = gym.make("TravelTD-v0").unwrapped.exact_values()
    if minutes:
        q[[0, 2]] += (-np.array(minutes) - values[[0, 2]])[:, None]
    settings = {"gamma": 1.0, "learning_rate": 0.0, "seed": 0, "policy_kwargs": {"net_arch": []}}
    if algorithm in (sb3.DQN, rl_plugins.DQN):
        settings |= {"exploration_initial_eps": epsilon, "exploration_final_eps": epsilon}
        model = algorithm("MlpPolicy", env, learning_starts=0, train_freq=1, gradient_steps=0, **settings)
        model.exploration_rate = epsilon
        layers = [(model.q_net.q_net[0], q), (model.q_net_target.q_net[0], q)]
    else:
        model = algorithm("MlpPolicy", env, n_steps=1, normalize_advantage=False, **settings)
        layers = [(model.policy.value_net, q.max(1, keepdims=True)), (model.policy.action_net, 100 * q)]
    with torch.no_grad():
        for layer, weights in layers:
            layer.weight[:], layer.bias[:] = torch.tensor(weights.T), 0
    return model
