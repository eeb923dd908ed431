"""The worker process of `benchmarks.speed.atari`: one library on one workload.

Each library is imported where it is used, because a peer's virtual environment has only that peer.
"""

import numpy as np

from benchmarks.harness import ModelSubject, Subject, serve_subjects

WARM_UP_SIZES = (160,)
SINGLE_ENV_TRIAL_SIZE, VECTOR_ENV_TRIAL_SIZE = 1600, 3200


def make_sb3_vec_env(game, n_envs, class_name):
    import ale_py  # noqa: F401
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.env_util import make_atari_env

    vec_env_cls = getattr(vec_env, class_name)
    envs = make_atari_env(f"ale_py:{game}NoFrameskip-v4", n_envs, seed=0, vec_env_cls=vec_env_cls)
    return vec_env.VecFrameStack(envs, 4)


def make_single_env(library, game):
    import gymnasium as gym

    raw_env = gym.make(f"ale_py:{game}NoFrameskip-v4")
    if library == "sb3":
        from stable_baselines3.common.atari_wrappers import AtariWrapper

        return gym.wrappers.FrameStackObservation(AtariWrapper(raw_env), 4)
    if library == "gymnasium":
        return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(raw_env), 4)
    from stable_baselines3.common.monitor import Monitor

    import rl_plugins

    return rl_plugins.AtariWrapper(Monitor(raw_env)) if library == "ours-zoo" else rl_plugins.make_atari(game)


def make_vector_env(library, game, n_envs):
    if library == "envpool":
        import envpool

        return envpool.make_gymnasium(
            f"{game}-v5", num_envs=n_envs, episodic_life=True, reward_clip=True, seed=0
        )
    if library == "ale-py":
        from ale_py.vector_env import AtariVectorEnv

        # Without episodic life: ale-py restarts the game on a lost life, which would be extra work.
        return AtariVectorEnv(game.lower(), n_envs, autoreset_mode="SameStep")
    if library.startswith("sb3"):
        return make_sb3_vec_env(game, n_envs, "SubprocVecEnv" if library == "sb3-subproc" else "DummyVecEnv")
    import rl_plugins

    make_env = rl_plugins.AtariVectorEnv if library == "ours-vector" else rl_plugins.make_atari_vec
    return make_env(game, n_envs)


def make_emulator_subject(game):
    """Return the upper bound for any preprocessing: four frames a step and the resets, with no screen."""
    import gymnasium as gym

    ale, rng = gym.make(f"ale_py:{game}NoFrameskip-v4").unwrapped.ale, np.random.default_rng(0)

    def step_emulator(step_count):
        for action in rng.choice([button.value for button in ale.getMinimalActionSet()], step_count).tolist():
            for _ in range(4):
                ale.act(action)
            if ale.game_over():
                ale.reset_game()
        return step_count

    return Subject(step_emulator, SINGLE_ENV_TRIAL_SIZE, WARM_UP_SIZES)


def make_env_subject(library, game, n_envs):
    """Return a subject that takes random actions. A step that only resets an env is not counted."""
    rng = np.random.default_rng(0)
    env = make_single_env(library, game) if n_envs == 1 else make_vector_env(library, game, n_envs)
    env.reset()
    action_count = getattr(env, "single_action_space", env.action_space).n
    has_next_step_autoreset = library in ("envpool", "ours-vector")

    def step_single_env(step_count):
        for action in rng.integers(action_count, size=step_count):
            if any(env.step(action)[2:4]):
                env.reset()
        return step_count

    def step_vector_env(step_count):
        actual_count = 0
        for actions in rng.integers(action_count, size=(step_count // n_envs, n_envs)):
            result = env.step(actions)
            actual_count += n_envs - (int(sum(result[2] | result[3])) if has_next_step_autoreset else 0)
        return actual_count

    if n_envs == 1:
        return Subject(step_single_env, SINGLE_ENV_TRIAL_SIZE, WARM_UP_SIZES, env.close)
    return Subject(step_vector_env, VECTOR_ENV_TRIAL_SIZE, WARM_UP_SIZES, env.close)


def make_training_subject(library, algorithm_name, thread_count):
    import stable_baselines3
    import torch
    from stable_baselines3.common.logger import Logger

    import rl_plugins

    torch.set_num_threads(thread_count)
    n_envs = {"DQN": 1, "A2C": 16, "PPO": 8}[algorithm_name]
    # SB3's default buffer does not fit in memory. At its final ε, nearly every step runs the network.
    settings = {"buffer_size": 100_000, "exploration_initial_eps": 0.05} if algorithm_name == "DQN" else {}
    if algorithm_name == "PPO":  # RL Zoo's settings
        settings = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "clip_range": 0.1, "ent_coef": 0.01}
    package, _, variant = library.partition("-")
    if package == "ours":
        settings |= {"precision": "float32" if variant == "float32" else "auto"}
        settings |= {"replay_buffer_kwargs": {"compress": False}} if variant == "uncompressed" else {}
    if package == "ours" or variant == "ourenv":
        env = rl_plugins.make_atari_vec("Pong", n_envs)
    else:
        env = make_sb3_vec_env("Pong", n_envs, "SubprocVecEnv" if variant == "subproc" else "DummyVecEnv")
    algorithm = getattr(rl_plugins if package == "ours" else stable_baselines3, algorithm_name)
    model = algorithm("CnnPolicy", env, seed=0, device="cpu", **settings)
    model.set_logger(Logger(None, []))
    return ModelSubject(model, 200 if algorithm_name == "DQN" else 640, WARM_UP_SIZES)


def make_subject(directory, workload, library, thread_count):
    """Return the subject of `workload`, which is GAME-N_ENVS, atari-dqn, atari-a2c or atari-ppo."""
    prefix, suffix = workload.split("-")
    if prefix == "atari":
        return make_training_subject(library, suffix.upper(), thread_count)
    if library == "emulator":
        return make_emulator_subject(prefix)
    return make_env_subject(library, prefix, int(suffix))


if __name__ == "__main__":
    serve_subjects(make_subject)
