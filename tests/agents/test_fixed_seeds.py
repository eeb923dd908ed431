"""Training with a fixed seed reproduces the recorded weights on every route.

`python tests/agents/test_fixed_seeds.py` regenerates the fixture after an intended change.
The names in `CASES` are its keys.
"""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from probes import ACTIONS, IMAGE, ROOT, SPACES, MaskedRandomEnv, RandomEnv, get_weights, require_feature
from rl_plugins import (
    A2C,
    A3C,
    BC,
    DQN,
    GAIL,
    PPO,
    REINFORCE,
    BaselinePolicy,
    Demonstrations,
    MaskablePPO,
    SmallCNN,
)
from small_models import make_small_model

FIXTURE_PATH = ROOT / "tests" / "fixtures" / "fixed-seed-weights.npz"
# With a larger ε, Adam and RMSprop do not amplify the rounding error of a gradient near 0.
STABLE_POLICY_KWARGS = {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-3}}
LINEAR_DECAY = LinearSchedule(3e-3, 1e-3, 1.0)
CNN_KWARGS = {"features_extractor_class": SmallCNN, "features_extractor_kwargs": {"features_dim": 4}}


def make_random_vec_env(n_envs=1, observations=SPACES["box"], actions="discrete"):
    return make_vec_env(lambda: RandomEnv(observations, ACTIONS[actions]), n_envs)


def make_trainer(agent, make_env=make_random_vec_env, steps=160, policy_kwargs=None, **settings):
    def train_model(route):
        env = make_env if agent is A3C else make_env()
        options = {
            "policy_kwargs": STABLE_POLICY_KWARGS | (policy_kwargs or {}),
            "precision": "float32",
            "device": "cpu",
        }
        return make_small_model(
            agent, env, route=route, **{"learning_rate": 3e-3} | options | settings
        ).learn(steps)

    return train_model


def make_masked_env(actions="discrete"):
    return make_vec_env(lambda: MaskedRandomEnv(SPACES["box"], ACTIONS[actions]), 2)


def make_compiled_env():
    return gym.make_vec("rl_plugins/CartPole-v1", 4)


def record_demonstrations():
    return Demonstrations.record(lambda obs: int(obs[0] > 0), RandomEnv(SPACES["box"]), 20, seed=0)


MLP_TRAINERS = {
    "DQN": make_trainer(DQN),
    "DQN with every option": make_trainer(
        DQN,
        lambda: make_random_vec_env(3),
        policy="DuelingPolicy",
        double=True,
        prioritized=True,
        n_steps=3,
        tau=0.5,
    ),
    "DQN under VecNormalize": make_trainer(DQN, lambda: VecNormalize(make_random_vec_env(2))),
    "DQN with a Dict": make_trainer(
        DQN, lambda: make_random_vec_env(1, SPACES["dict"]), policy="MultiInputPolicy"
    ),
    "A2C": make_trainer(A2C),
    "A2C with 16 envs": make_trainer(
        A2C, lambda: make_random_vec_env(16), 800, gae_lambda=0.9, normalize_advantage=True
    ),
    "A2C with a Box": make_trainer(A2C, lambda: make_random_vec_env(2, actions="box"), ent_coef=0.1),
    "A2C with gSDE": make_trainer(A2C, lambda: make_random_vec_env(2, actions="box"), use_sde=True),
    "A2C with BaselinePolicy": make_trainer(A2C, policy=BaselinePolicy),
    "REINFORCE": make_trainer(REINFORCE, lambda: make_random_vec_env(2), n_episodes=3),
    "REINFORCE with the mean": make_trainer(REINFORCE, baseline="mean", weight="episode"),
    "A3C": make_trainer(A3C),
    "PPO": make_trainer(PPO),
    "PPO with every option": make_trainer(
        PPO,
        lambda: make_random_vec_env(3),
        clip_range=LINEAR_DECAY,
        clip_range_vf=0.1,
        target_kl=1e-4,
        ent_coef=0.1,
        n_epochs=4,
    ),
    "PPO with a Box and normalize": make_trainer(
        PPO, lambda: make_random_vec_env(2, actions="box"), normalize=True
    ),
    "PPO with gSDE": make_trainer(
        PPO, lambda: make_random_vec_env(2, actions="box"), use_sde=True, sde_sample_freq=4
    ),
    "PPO with BaselinePolicy": make_trainer(PPO, policy=BaselinePolicy),
    "MaskablePPO": make_trainer(MaskablePPO, make_masked_env),
    "MaskablePPO with one minibatch": make_trainer(MaskablePPO, make_masked_env, batch_size=None),
    "DQN with masks": make_trainer(DQN, make_masked_env, masked=True),
    **{
        f"{agent.name} with a compiled env": make_trainer(
            agent, make_compiled_env, 800, learning_rate=LINEAR_DECAY
        )
        for agent in (DQN, A2C, PPO, REINFORCE)
    },
    "BC": lambda route: (
        BC(
            record_demonstrations(),
            seed=0,
            route=route,
            policy_kwargs=STABLE_POLICY_KWARGS,
            scale_inputs=False,
        )
        .learn(20)
        .actor
    ),
    "GAIL": lambda route: (
        GAIL(record_demonstrations(), actor=make_trainer(A2C, steps=0)(route), round_steps=20, seed=0)
        .learn(100)
        .actor
    ),
}
CNN_TRAINERS = {
    f"{agent.name} with a CNN": make_trainer(
        agent, lambda: make_random_vec_env(2, IMAGE), 40, CNN_KWARGS, policy="CnnPolicy"
    )
    for agent in (DQN, A2C, PPO, REINFORCE)
} | {
    "MaskablePPO with a CNN": make_trainer(
        MaskablePPO, lambda: MaskedRandomEnv(IMAGE, ACTIONS["discrete"]), 40, CNN_KWARGS, policy="CnnPolicy"
    )
}
CASES = {
    f"{name}, {route}": (train_model, route)
    for trainers, fast_route in ((MLP_TRAINERS, "compiled"), (CNN_TRAINERS, "image"))
    for name, train_model in trainers.items()
    for route in (fast_route, "torch")
}


def train_and_sample_weights(case):
    train_model, route = CASES[case]
    weights = get_weights(train_model(route))
    return weights[:: len(weights) // 200 + 1]


@pytest.mark.parametrize("case", CASES)
def test_fixed_seed_reproduces_recorded_weights(case):
    if case.startswith("DQN with a CNN"):
        require_feature("Frame storage")
    with np.load(FIXTURE_PATH) as recorded:
        np.testing.assert_allclose(train_and_sample_weights(case), recorded[case], rtol=1e-5, atol=1e-5)


if __name__ == "__main__":
    np.savez_compressed(FIXTURE_PATH, **{case: train_and_sample_weights(case) for case in CASES})
