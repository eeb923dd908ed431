"""The training rows of `benchmarks.speed.interfaces`. Each changes an agent's defaults on CartPole-v1."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import gymnasium as gym
import sb3_contrib
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)
from torch import nn, optim

import rl_plugins
from benchmarks.harness import ModelSubject, Trial
from rl_plugins import BaselinePolicy, DuelingPolicy, random_map

ENV_ID = "CartPole-v1"
ALL_AGENTS = ("DQN", "PPO", "A2C", "REINFORCE", "A3C")
SINGLE_PROCESS_AGENTS, POLICY_GRADIENT_AGENTS = ALL_AGENTS[:-1], ALL_AGENTS[1:]
DQN_ONLY, ACTOR_CRITIC_AGENTS = ("DQN",), ("A2C", "A3C")
IMAGE_BUFFER_SIZE = 10_000
# Summed over all envs. With 2,048 for each env, an SB3 trial could take minutes. A step's work is the same.
PPO_ROLLOUT_STEPS = 512


@dataclass
class Case:
    """One row of the table. `agents` are its columns."""

    agents: tuple = ALL_AGENTS
    make_env: Callable = lambda: ENV_ID
    make_sb3_env: Callable | None = None  # where SB3 does not accept the result of `make_env`
    policy: object = "MlpPolicy"
    make_callback: Callable = lambda: None
    settings: dict = field(default_factory=dict)
    our_settings: dict = field(default_factory=dict)  # arguments that SB3 lacks
    buffer_size: int = 10**6  # for DQN
    masked: bool = False  # whether MaskablePPO replaces PPO


class CaseSubject(ModelSubject):
    """The algorithm `agent_name` of `library` (rl_plugins or stable_baselines3), set up as in `case`."""

    def __init__(self, library, agent_name, case):
        is_ours = library is rl_plugins
        settings = case.settings | (case.our_settings if is_ours else {})
        if agent_name == "DQN":
            # At ε's final value, nearly every step runs the network.
            settings |= {"exploration_initial_eps": 0.05, "buffer_size": case.buffer_size}
        make_env = case.make_env if is_ours else case.make_sb3_env or case.make_env
        env = make_env if agent_name == "A3C" else make_env()
        algorithm = getattr(library, agent_name)
        if agent_name == "PPO":
            settings |= {"n_steps": PPO_ROLLOUT_STEPS // getattr(env, "num_envs", 1)}
            if case.masked:
                algorithm = (rl_plugins if is_ours else sb3_contrib).MaskablePPO
        model = algorithm(case.policy, env, seed=0, device="cpu", **settings)
        model.set_logger(Logger(None, []))
        super().__init__(model, trial_size=16, warm_up_sizes=(120,), callback=case.make_callback())


class LastStepTimeCallback(BaseCallback):
    passive = True

    def _on_step(self):
        self.last_step_time = time.time()
        return True


class A3CCaseSubject(CaseSubject):
    """A3C, set up as in `case`. A trial lasts from when its two workers are ready until its last step."""

    def __init__(self, case, trial_size):
        super().__init__(rl_plugins, "A3C", case)
        self.trial_size, self.warm_up_sizes = trial_size, ()

    def run_trial(self, size=None):
        callbacks = self.callback if isinstance(self.callback, list) else [self.callback]
        self.model.learn(size or self.trial_size, [*callbacks, timer := LastStepTimeCallback()])
        return Trial(self.model.num_timesteps, timer.last_step_time - self.model.start_time / 1e9)


def make_vec_factory(env_count, **options):
    return lambda: make_vec_env(ENV_ID, env_count, **options)


def make_subproc_factory(env_count):
    return make_vec_factory(env_count, vec_env_cls=SubprocVecEnv)


def make_policy_settings(**policy_kwargs):
    return {"policy_kwargs": policy_kwargs}


def make_width_settings(width):
    return make_policy_settings(net_arch=[width, width])


def make_diagnostics():
    return [rl_plugins.TDErrorCallback(), rl_plugins.AdvantageCallback(), rl_plugins.CalibrationCallback()]


def make_user_callback():
    return lambda locals_, globals_: True


def make_dict_env():
    env = gym.make(ENV_ID)
    entry_space = gym.spaces.Box(-1e6, 1e6, (2,))
    space = gym.spaces.Dict(cart=entry_space, pole=entry_space)
    return gym.wrappers.TransformObservation(env, lambda obs: {"cart": obs[:2], "pole": obs[2:]}, space)


def make_bit_flipping_env():
    return BitFlippingEnv(10)


class GridCNN(BaseFeaturesExtractor):
    """A features extractor of the size that is usual for MiniGrid."""

    def __init__(self, space):
        super().__init__(space, 128)
        convolutions = [nn.Conv2d(*sizes, 2) for sizes in ((3, 16), (16, 32), (32, 64))]
        self.cnn = nn.Sequential(
            *(module for layer in convolutions for module in (layer, nn.ReLU())), nn.Flatten()
        )
        self.linear = nn.Sequential(nn.Linear(64 * 4 * 4, 128), nn.ReLU())

    def forward(self, images):
        return self.linear(self.cnn(images))


CASES = {
    "Env id": Case(),
    "Env object": Case(make_env=lambda: gym.make(ENV_ID)),
    "DummyVecEnv of 1": Case(make_env=make_vec_factory(1)),
    "DummyVecEnv of 16": Case(make_env=make_vec_factory(16)),
    "DummyVecEnv of 256": Case(make_env=make_vec_factory(256)),
    "SubprocVecEnv of 2": Case(SINGLE_PROCESS_AGENTS, make_subproc_factory(2)),
    "SubprocVecEnv of 8": Case(SINGLE_PROCESS_AGENTS, make_subproc_factory(8)),
    "VecNormalize of 1": Case(SINGLE_PROCESS_AGENTS, lambda: VecNormalize(make_vec_env(ENV_ID, 1))),
    "VecNormalize of 16": Case(SINGLE_PROCESS_AGENTS, lambda: VecNormalize(make_vec_env(ENV_ID, 16))),
    "VecNormalize of 1, a Dict": Case(
        SINGLE_PROCESS_AGENTS, lambda: VecNormalize(make_vec_env(make_dict_env, 1)), policy="MultiInputPolicy"
    ),
    "VecFrameStack of 1": Case(SINGLE_PROCESS_AGENTS, lambda: VecFrameStack(make_vec_env(ENV_ID, 1), 4)),
    "VecMonitor of 1": Case(
        SINGLE_PROCESS_AGENTS, lambda: VecMonitor(DummyVecEnv([lambda: gym.make(ENV_ID)]))
    ),
    "Compiled env": Case(
        SINGLE_PROCESS_AGENTS, make_env=lambda: f"rl_plugins/{ENV_ID}", make_sb3_env=make_vec_factory(1)
    ),
    "SyncVectorEnv of 16": Case(
        make_env=lambda: gym.make_vec(ENV_ID, 16, "sync"), make_sb3_env=make_vec_factory(16)
    ),
    "AsyncVectorEnv of 2": Case(
        SINGLE_PROCESS_AGENTS, lambda: gym.make_vec(ENV_ID, 2, "async"), make_subproc_factory(2)
    ),
    "Native vector env of 1": Case(
        make_env=lambda: gym.make_vec(ENV_ID, 1), make_sb3_env=make_vec_factory(1)
    ),
    "Native vector env of 256": Case(
        make_env=lambda: gym.make_vec(ENV_ID, 256), make_sb3_env=make_vec_factory(256)
    ),
    "CheckpointCallback": Case(make_callback=lambda: CheckpointCallback(10**12, None)),
    "EvalCallback, every 1,000 steps": Case(
        make_callback=lambda: EvalCallback(make_vec_env(ENV_ID, 1), eval_freq=1000, verbose=0)
    ),
    "The three diagnostics": Case(make_callback=make_diagnostics),
    "The three diagnostics, 256 envs": Case(make_env=make_vec_factory(256), make_callback=make_diagnostics),
    "Your own callback": Case(make_callback=make_user_callback),
    "Your own callback, 256 envs": Case(make_env=make_vec_factory(256), make_callback=make_user_callback),
    "Width 16": Case(settings=make_width_settings(16)),
    "Width 256": Case(settings=make_width_settings(256)),
    "Width 256, 16 envs": Case(make_env=make_vec_factory(16), settings=make_width_settings(256)),
    "Width 256, 256 envs": Case(make_env=make_vec_factory(256), settings=make_width_settings(256)),
    "Width 1,024": Case(settings=make_width_settings(1024)),
    "Width 1,024, 16 envs": Case(make_env=make_vec_factory(16), settings=make_width_settings(1024)),
    "Layers of 50, 100 and 30": Case(settings=make_policy_settings(net_arch=[50, 100, 30])),
    "ELU": Case(settings=make_policy_settings(activation_fn=nn.ELU)),
    "SiLU": Case(settings=make_policy_settings(activation_fn=nn.SiLU)),
    "GELU": Case(settings=make_policy_settings(activation_fn=nn.GELU)),
    "AdamW": Case(settings=make_policy_settings(optimizer_class=optim.AdamW)),
    "Learning-rate schedule": Case(settings={"learning_rate": lambda progress_remaining: 1e-4}),
    '`route="torch"`': Case(our_settings={"route": "torch"}),
    "FrozenLake8x8": Case(make_env=lambda: "FrozenLake8x8-v1"),
    "MountainCarContinuous": Case(POLICY_GRADIENT_AGENTS, lambda: "MountainCarContinuous-v0"),
    "BitFlippingEnv, a Dict": Case(make_env=make_bit_flipping_env, policy="MultiInputPolicy"),
    "TravelTD": Case(make_env=lambda: "TravelTD-v0"),
    "TravelTD, 10,000 cities": Case(make_env=lambda: gym.make("TravelTD-v0", **random_map(10_000, 0))),
    "Dict with a 64×64 image": Case(
        make_env=SimpleMultiObsEnv, policy="MultiInputPolicy", buffer_size=IMAGE_BUFFER_SIZE
    ),
    "84×84 images": Case(make_env=FakeImageEnv, policy="CnnPolicy", buffer_size=IMAGE_BUFFER_SIZE),
    "Your own CNN, on 7×7 images": Case(
        make_env=lambda: FakeImageEnv(screen_height=7, screen_width=7, n_channels=3),
        policy="CnnPolicy",
        settings=make_policy_settings(features_extractor_class=GridCNN, net_arch=[]),
        buffer_size=IMAGE_BUFFER_SIZE,
    ),
    "`double`": Case(DQN_ONLY, our_settings={"double": True}),
    "`n_steps=3`": Case(DQN_ONLY, settings={"n_steps": 3}),
    "`prioritized`": Case(DQN_ONLY, our_settings={"prioritized": True}),
    "`tau=0.01` at every step": Case(DQN_ONLY, settings={"tau": 0.01, "target_update_interval": 1}),
    "`batch_size=256`": Case(DQN_ONLY, settings={"batch_size": 256}),
    "An update for each step, by episodes": Case(
        DQN_ONLY, settings={"train_freq": (1, "episode"), "gradient_steps": -1}
    ),
    "SB3's ReplayBuffer": Case(
        DQN_ONLY, settings={"replay_buffer_kwargs": {"handle_timeout_termination": False}}
    ),
    "HerReplayBuffer": Case(
        DQN_ONLY,
        make_bit_flipping_env,
        policy="MultiInputPolicy",
        settings={"replay_buffer_class": HerReplayBuffer},
    ),
    "DuelingPolicy with layer norm": Case(
        DQN_ONLY, policy=DuelingPolicy, settings=make_policy_settings(layer_norm=True)
    ),
    "`n_steps=500`": Case(ACTOR_CRITIC_AGENTS, settings={"n_steps": 500}),
    "GAE, normalised": Case(ACTOR_CRITIC_AGENTS, settings={"gae_lambda": 0.9, "normalize_advantage": True}),
    "gSDE, on Pendulum": Case(
        ("PPO", *ACTOR_CRITIC_AGENTS), lambda: "Pendulum-v1", settings={"use_sde": True}
    ),
    "BaselinePolicy": Case(("PPO", "A2C"), policy=BaselinePolicy),
    "`target_kl`, `clip_range_vf`": Case(("PPO",), settings={"target_kl": 1.0, "clip_range_vf": 1.0}),
    "Action masks, on TravelTD": Case(("PPO",), lambda: "TravelTD-v0", masked=True),
    '`baseline="mean"`, `weight="episode"`': Case(
        ("REINFORCE",), our_settings={"baseline": "mean", "weight": "episode"}
    ),
}
