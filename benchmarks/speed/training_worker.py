"""The worker process of `benchmarks.speed.training`: one library on one workload.

Each library is imported where it is used, because a peer's virtual environment has only that peer.
"""

import importlib
import os

from benchmarks.harness import ModelSubject, Subject, serve_subjects
from benchmarks.speed.workloads import WARM_UP_STEPS, WORKLOADS

# JAX compiles a second time when its state comes back with other types.
WARM_UP_SIZES = (WARM_UP_STEPS, 640)


def make_sb3_api_subject(library, workload, thread_count, log_directory):
    """Return the subject of a library with SB3's API. `library` is "sb3", "sbx" or one of our routes."""
    import gymnasium as gym
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.logger import Logger, make_output_format

    torch.set_num_threads(thread_count)
    settings, n_envs = workload.get("settings", {}), workload.get("n_envs", 1)
    package = {"sb3": "stable_baselines3", "sbx": "sbx"}.get(library, "rl_plugins")
    if package == "rl_plugins":
        settings = settings | {"route": library}
    algorithm = getattr(importlib.import_module(package), workload.get("algorithm", "DQN"))
    make_envs = gym.make_vec if workload.get("native") and package == "rl_plugins" else make_vec_env
    env_id = workload.get("env", "CartPole-v1")
    env = env_id if n_envs == 1 else make_envs(env_id, n_envs)
    model = algorithm("MlpPolicy", env, seed=0, device="cpu", **settings)
    model.set_logger(Logger(log_directory, [make_output_format("csv", log_directory)]))
    return ModelSubject(model, workload["trial_size"], WARM_UP_SIZES)


def make_rejax_dqn(workload):
    from rejax import DQN

    return DQN.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "relu"},
        num_envs=workload["n_envs"],
        batch_size=32,
        buffer_size=10_000,
        fill_buffer=100,
        learning_rate=1e-4,
        max_grad_norm=10,
        target_update_freq=10_000,
        polyak=0.0,
        ddqn=False,
        eps_start=0.05,
        eps_end=0.05,
    )


def make_rejax_a2c(workload):
    """Return PPO with one epoch and one minibatch, which makes the same passes as A2C. rejax has no A2C."""
    from rejax import PPO

    return PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh"},
        num_envs=workload["n_envs"],
        num_steps=5,
        num_epochs=1,
        num_minibatches=1,
        learning_rate=7e-4,
        gae_lambda=1.0,
        ent_coef=0.0,
    )


def make_rejax_ppo(workload):
    from rejax import PPO

    settings = {"n_steps": 2048, "n_epochs": 10, "batch_size": 64} | workload.get("settings", {})
    n_envs = workload.get("n_envs", 1)
    return PPO.create(
        env=workload.get("env", "CartPole-v1"),
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=n_envs,
        num_steps=settings["n_steps"],
        num_epochs=settings["n_epochs"],
        num_minibatches=n_envs * settings["n_steps"] // settings["batch_size"],
        ent_coef=0.0,
    )


def make_rejax_subject(workload):
    """Return rejax's subject. Its env runs inside XLA, and it logs no episodes."""
    import jax

    factories = {"DQN": make_rejax_dqn, "A2C": make_rejax_a2c, "PPO": make_rejax_ppo}
    algorithm = factories[workload.get("algorithm", "DQN")](workload)
    steps_per_iteration = algorithm.num_envs * getattr(algorithm, "num_steps", 1)
    state = algorithm.init_state(jax.random.PRNGKey(0))

    @jax.jit
    def run_iterations(state, iteration_count):
        return jax.lax.fori_loop(0, iteration_count, lambda _, state: algorithm.train_iteration(state), state)

    def train_steps(step_count):
        nonlocal state
        initial_step = state.global_step
        state = jax.block_until_ready(run_iterations(state, max(step_count // steps_per_iteration, 1)))
        return int(state.global_step - initial_step)

    return Subject(train_steps, workload["trial_size"], WARM_UP_SIZES)


def make_rltools_subject(workload):
    """Return RLtools' subject: it steps Gymnasium's env, takes only Box actions and logs no episodes."""
    import gymnasium as gym
    import rltools

    def make_env():
        env = gym.make(workload["env"], disable_env_checker=True)
        # RLtools requires these bounds. A wrapper that rescaled the actions would cost it time.
        env.action_space = gym.spaces.Box(-1, 1, env.action_space.shape)
        env.reset(seed=0)
        return env

    activations = {f"{network}_ACTIVATION_FUNCTION": "FAST_TANH" for network in ("ACTOR", "CRITIC")}
    sizes = {"N_ENVIRONMENTS": 1, "ON_POLICY_RUNNER_STEPS_PER_ENV": 2048, "TOTAL_STEP_LIMIT": 10**8}
    module = rltools.PPO(make_env, enable_evaluation=False, OPTIMIZER_ALPHA=3e-4, **activations, **sizes)
    state = module.State(0)

    def train_steps(step_count):
        for _ in range(rollout_count := max(step_count // 2048, 1)):
            state.step()
        return 2048 * rollout_count

    return Subject(train_steps, workload["trial_size"], WARM_UP_SIZES)


def make_subject(directory, workload_name, library, thread_count):
    # XLA and OpenBLAS start one thread for each core that the process may use.
    if library in ("sbx", "rejax", "rltools") and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:thread_count])
    workload = WORKLOADS[workload_name]
    if library == "rejax":
        return make_rejax_subject(workload)
    if library == "rltools":
        return make_rltools_subject(workload)
    return make_sb3_api_subject(library, workload, thread_count, str(directory))


if __name__ == "__main__":
    serve_subjects(make_subject)
