"""The environments of rl_plugins. Importing this package registers them, and imports no agent or torch."""

import gymnasium as gym

from rl_plugins_envs.classic import acrobot, cart_pole, mountain_car, pendulum
from rl_plugins_envs.compiled.dynamics import Dynamics
from rl_plugins_envs.compiled.registration import register_compiled
from rl_plugins_envs.compiled.single import CompiledEnv
from rl_plugins_envs.compiled.vector import CompiledVectorEnv
from rl_plugins_envs.maps import random_map
from rl_plugins_envs.travel import TravelEnv
from rl_plugins_envs.travel_vector import TravelVectorEnv

__all__ = [
    "CompiledEnv",
    "CompiledVectorEnv",
    "Dynamics",
    "TravelEnv",
    "TravelVectorEnv",
    "random_map",
    "register_compiled",
]

# A reload would otherwise warn about registering twice.
if "TravelTD-v0" not in gym.registry:
    gym.register(
        "TravelTD-v0",
        entry_point="rl_plugins_envs:TravelEnv",
        vector_entry_point="rl_plugins_envs:TravelVectorEnv",
        max_episode_steps=1000,
    )
    register_compiled("rl_plugins/CartPole-v1", cart_pole.DYNAMICS, 500, reward_threshold=475.0)
    register_compiled("rl_plugins/Pendulum-v1", pendulum.DYNAMICS, 200)
    register_compiled("rl_plugins/Acrobot-v1", acrobot.DYNAMICS, 500, reward_threshold=-100.0)
    register_compiled("rl_plugins/MountainCar-v0", mountain_car.DYNAMICS, 200, reward_threshold=-110.0)
