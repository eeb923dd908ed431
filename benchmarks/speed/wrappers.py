"""Measure the share of its speed that each agent keeps under SB3's wrappers, and with normalize=True.

`python -m benchmarks.speed.wrappers [wrappers|normalize]`
"""

import sys

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import rl_plugins
from benchmarks.harness import (
    ModelSubject,
    check_target,
    compute_exit_status,
    compute_rate,
    load_targets,
    run_rounds,
)

TARGETS = load_targets("speed.wrappers")
WRAPPERS = {"VecNormalize": VecNormalize, "VecFrameStack": lambda venv: VecFrameStack(venv, 4)}
WRAPPER_ENV_COUNTS = (1, 16)
AGENTS = {"DQN": {"exploration_initial_eps": 0.05}, "A2C": {}, "PPO": {"n_steps": 512}, "REINFORCE": {}}
TRIAL_SIZE, ROUND_COUNT = 8192, 5


def reset_wide_env(state, params, rng):
    state[0] = rng.random()


def step_wide_env(state, action, params, rng):
    state[action] = rng.random()
    return state[0], rng.random() < 0.02


def make_wide_env(env_count):
    """Return a compiled env whose cost is almost all in its observation of 400 floats."""
    spaces = gym.spaces.Box(0, 1, (400,)), gym.spaces.Discrete(2)
    dynamics = rl_plugins.Dynamics(reset_wide_env, step_wide_env, *spaces)
    return rl_plugins.CompiledVectorEnv(dynamics, env_count, max_episode_steps=100)


def make_python_env(env_count):
    return make_vec_env("CartPole-v1", env_count)


# For each type of env: its factory, the numbers of envs, and the steps of a trial.
NORMALIZE_CASES = {
    "Python": (make_python_env, (1, 16), TRIAL_SIZE),
    "compiled": (lambda count: gym.make_vec("rl_plugins/CartPole-v1", count), (1, 64), 4 * TRIAL_SIZE),
    "wide": (make_wide_env, (1, 64), 2 * TRIAL_SIZE),
}


def make_subject(agent_name, env, trial_size=TRIAL_SIZE, **options):
    """Return a warmed-up subject. Its learning rate is tiny, so that its episodes keep their length."""
    model = getattr(rl_plugins, agent_name)("MlpPolicy", env, 1e-6, seed=0, **AGENTS[agent_name], **options)
    return ModelSubject(model.learn(TRIAL_SIZE), trial_size)


def measure_shares(subjects):
    """Return the best rate of each later subject, as a share of the first subject's best rate."""
    results = run_rounds(subjects, ROUND_COUNT)
    base_rate, *rates = (max(compute_rate([trial]) for trial in trials) for trials in results)
    return [rate / base_rate for rate in rates]


def check_share(name, share):
    return check_target(name, share, TARGETS[name], "{:.0%}")


def check_wrappers(agent_name):
    for env_count in WRAPPER_ENV_COUNTS:
        envs = [make_python_env(env_count), *(wrap(make_python_env(env_count)) for wrap in WRAPPERS.values())]
        shares = measure_shares([make_subject(agent_name, env) for env in envs])
        for wrapper_name, share in zip(WRAPPERS, shares, strict=True):
            yield check_share(f"{wrapper_name} of {env_count}: {agent_name}", share)


def check_normalize(agent_name):
    for env_name, (make_env, env_counts, trial_size) in NORMALIZE_CASES.items():
        for env_count in env_counts:
            subjects = [
                make_subject(agent_name, make_env(env_count), trial_size, normalize=normalize)
                for normalize in (False, True)
            ]
            [share] = measure_shares(subjects)
            yield check_share(f"normalize, {env_name} env of {env_count}: {agent_name}", share)


def main():
    checks = {"wrappers": check_wrappers, "normalize": check_normalize}
    return compute_exit_status(
        result for part in sys.argv[1:] or checks for name in AGENTS for result in checks[part](name)
    )


if __name__ == "__main__":
    sys.exit(main())
