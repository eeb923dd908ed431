"""The standard training workloads, as SB3's arguments. The peers' virtual environments import this module.

`trial_size` is the number of steps in a trial. With `native`, our side uses a Gymnasium vector env.
"""

# RL Zoo's settings for CartPole-v1, from hyperparams/dqn.yml in rl-zoo3 2.9.2.
ZOO_CARTPOLE = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
ZOO_CARTPOLE_STEPS = 50_000

# ε is at its final value throughout, so nearly every step runs the network.
WORKLOADS = {
    "dqn-small": {
        "settings": {
            "exploration_initial_eps": 0.05,
            # SB3's defaults, spelt out because SBX's differ.
            "target_update_interval": 10_000,
            "policy_kwargs": {"net_arch": [64, 64]},
        },
        "trial_size": 10_000,
    },
    "dqn-wide": {"settings": ZOO_CARTPOLE | {"exploration_initial_eps": 0.04}, "trial_size": 1536},
}
# rejax updates after every step of its envs, so it needs four of them to make one update in four steps.
# Its buffer is small because rejax slows down as the buffer grows.
WORKLOADS["dqn-small-4"] = {
    "settings": WORKLOADS["dqn-small"]["settings"] | {"train_freq": 1, "buffer_size": 10_000},
    "n_envs": 4,
    "trial_size": 10_000,
}
# SB3's defaults: 5 steps, and two 64×64 tanh networks.
WORKLOADS["a2c"] = {"algorithm": "A2C", "n_envs": 8, "trial_size": 20_000}
WORKLOADS["a2c-1"] = {"algorithm": "A2C", "trial_size": 4000}
WORKLOADS["a2c-64"] = {"algorithm": "A2C", "n_envs": 64, "native": True, "trial_size": 160_000}
WORKLOADS["reinforce"] = {"algorithm": "REINFORCE", "trial_size": 40_000}
# SB3's defaults: 2,048 steps, 10 epochs and minibatches of 64.
WORKLOADS["ppo"] = {"algorithm": "PPO", "trial_size": 2048}
WORKLOADS["ppo-pendulum"] = WORKLOADS["ppo"] | {"env": "Pendulum-v1"}
WORKLOADS["ppo-64"] = {
    "algorithm": "PPO",
    "settings": {"n_steps": 128, "n_epochs": 4, "batch_size": 2048},
    "n_envs": 64,
    "native": True,
    "trial_size": 32_768,
}
# The same workloads on our compiled envs, because rejax compiles its own.
for name in ("dqn-small-4", "a2c", "a2c-64", "ppo", "ppo-pendulum", "ppo-64"):
    env = f"rl_plugins/{WORKLOADS[name].get('env', 'CartPole-v1')}"
    trial_size = 4 * WORKLOADS[name]["trial_size"]
    WORKLOADS[f"{name}/compiled"] = WORKLOADS[name] | {"env": env, "native": True, "trial_size": trial_size}
WARM_UP_STEPS = 1536
