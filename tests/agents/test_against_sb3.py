"""Given the same weights and batches, DQN's updates match SB3's, or autograd's for options that SB3 lacks."""

import copy
import inspect

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from probes import IMAGE, SPACES, CounterEnv, RandomEnv, get_policy_name, get_weights, record_batches
from rl_plugins import DQN, DuelingPolicy

NO_TRAINING_SETTINGS = {
    "learning_starts": 10**6,
    "buffer_size": 1000,
    "learning_rate": 1e-3,
    "seed": 0,
    "device": "cpu",
}


def make_model_pair(policy, make_env, route="auto", **settings):
    """Return our DQN and SB3's, with equal weights and equal replay buffer contents."""
    dqn = DQN(policy, make_env(), precision="float32", route=route, **NO_TRAINING_SETTINGS | settings)
    sb3_model = sb3.DQN(policy, make_env(), **NO_TRAINING_SETTINGS | settings)
    sb3_model.set_logger(Logger(None, []))
    np.testing.assert_array_equal(get_weights(dqn), get_weights(sb3_model))

    def copy_step(locals_, _):
        step, unpack = dqn._collector.transitions, dqn._layout.unpack_rows
        sb3_model.replay_buffer.add(
            unpack(step.obs),
            unpack(step.next_obs),
            locals_["actions"],
            step.reward,
            locals_["dones"],
            locals_["infos"],
        )
        return True

    return dqn.learn(200, copy_step), sb3_model


def assert_updates_match(dqn, sb3_model, update_count):
    """Train both models and compare them. SB3 builds each batch from its own buffer, at our indices."""
    batches = record_batches(dqn)
    normalize = dqn.get_vec_normalize_env()
    sb3_model.replay_buffer.sample = lambda size, env: sb3_model.replay_buffer._get_samples(
        batches[-1].slot.copy(), normalize
    )
    initial_weights = get_weights(dqn)
    for update in range(update_count):
        for model in (dqn, sb3_model):
            model.train(1, 32)
        losses = [model.logger.name_to_value["train/loss"] for model in (dqn, sb3_model)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)
        if update % 25 == 10:
            dqn._route.polyak_update(0.3)
            sb3_model.tau, sb3_model.target_update_interval = 0.3, 1
            sb3_model._on_step()
    assert np.abs(get_weights(dqn) - initial_weights).max() > 1e-4 * update_count
    np.testing.assert_allclose(get_weights(dqn), get_weights(sb3_model), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"n_steps": 3, "gamma": 0.9},
        {"max_grad_norm": 0.05},
        {"policy_kwargs": {"net_arch": [256, 256]}, "learning_rate": 3e-4},
        {"policy_kwargs": {"activation_fn": nn.Tanh, "optimizer_kwargs": {"betas": (0.5, 0.9), "eps": 1e-4}}},
    ],
)
def test_dqn_updates_match_sb3_on_cartpole(route, settings):
    assert_updates_match(*make_model_pair("MlpPolicy", lambda: "CartPole-v1", route, **settings), 100)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPACES)
def test_dqn_updates_match_sb3_for_each_observation_space(route, name):
    options = {"activation_fn": nn.Tanh}
    assert_updates_match(
        *make_model_pair(
            get_policy_name(SPACES[name]), lambda: RandomEnv(SPACES[name]), route, policy_kwargs=options
        ),
        100,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer_kwargs": {"weight_decay": 0.01}},
        {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": {"weight_decay": 1.0}},
        {"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": {"eps": 1e-3}},
        {"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": {"eps": 1e-3, "weight_decay": 0.01}},
        {"optimizer_kwargs": {"amsgrad": True}},
    ],
)
def test_dqn_updates_match_sb3_with_other_optimizers(options):
    assert_updates_match(
        *make_model_pair("MlpPolicy", lambda: "CartPole-v1", policy_kwargs=options, max_grad_norm=0.05), 100
    )


def test_dqn_updates_match_sb3_with_conditionally_used_parameters():
    class ConditionalShiftExtractor(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.shift = nn.Parameter(torch.ones(4))

        def forward(self, obs):
            return obs + self.shift if obs[0, 0] > 0 else obs

    assert_updates_match(
        *make_model_pair(
            "MlpPolicy",
            lambda: "CartPole-v1",
            policy_kwargs={"features_extractor_class": ConditionalShiftExtractor},
        ),
        100,
    )


def test_dqn_updates_match_sb3_with_dueling_policy(route):
    assert_updates_match(*make_model_pair(DuelingPolicy, lambda: "CartPole-v1", route), 100)


@pytest.mark.parametrize("n_steps", [1, 3])
def test_dqn_updates_match_sb3_under_vec_normalize(route, n_steps):
    def make_env():
        return VecNormalize(
            make_vec_env(RandomEnv, env_kwargs={"space": SPACES["box"]}), clip_reward=0.5, clip_obs=1.2
        )

    assert_updates_match(*make_model_pair("MlpPolicy", make_env, route, n_steps=n_steps), 100)


@pytest.mark.parametrize(
    ("policy", "space"),
    [("CnnPolicy", IMAGE), ("MultiInputPolicy", spaces.Dict(see=IMAGE, feel=SPACES["box"]))],
)
def test_dqn_updates_match_sb3_with_cnn(policy, space):
    assert_updates_match(
        *make_model_pair(policy, lambda: RandomEnv(space), policy_kwargs={"optimizer_kwargs": {"eps": 1e-4}}),
        5,
    )


def test_dqn_updates_match_sb3_with_batch_norm():
    class BatchNormExtractor(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.norm = nn.BatchNorm1d(4)

        def forward(self, obs):
            return self.norm(obs)

    assert_updates_match(
        *make_model_pair(
            "MlpPolicy", lambda: "CartPole-v1", policy_kwargs={"features_extractor_class": BatchNormExtractor}
        ),
        40,
    )


def test_double_prioritized_n_step_dueling_updates_match_autograd(route):
    model = DQN(
        DuelingPolicy,
        RandomEnv(SPACES["box"]),
        double=True,
        prioritized=True,
        n_steps=2,
        route=route,
        **NO_TRAINING_SETTINGS,
    ).learn(200)
    batches = record_batches(model)
    online, target = copy.deepcopy(model.q_net), copy.deepcopy(model.q_net_target)
    optimizer, disagreements = torch.optim.Adam(online.parameters(), 1e-3), 0
    for _ in range(100):
        model.train(1, 32)
        obs, action, rewards, discounts, next_obs, weight, _, _, error = map(torch.tensor, batches[-1])
        with torch.no_grad():
            best_actions = online(next_obs).argmax(1)
            disagreements += (best_actions != target(next_obs).argmax(1)).sum()
            targets = (
                rewards[:, 0]
                + discounts[:, 0] * rewards[:, 1]
                + discounts.prod(1) * target(next_obs)[range(32), best_actions]
            )
        q = online(obs)[range(32), action]
        optimizer.zero_grad()
        (weight * nn.functional.smooth_l1_loss(q, targets, reduction="none")).mean().backward()
        nn.utils.clip_grad_norm_(online.parameters(), 10)
        optimizer.step()
        torch.testing.assert_close(error, (targets - q).detach(), atol=1e-4, rtol=1e-4)
    assert disagreements > 100
    assert weight.min() < 0.8
    torch.testing.assert_close(model.q_net.state_dict(), online.state_dict(), atol=1e-5, rtol=1e-5)


def test_dqn_signature_matches_sb3():
    def get_parameter_defaults(agent_class):
        return [
            (name, parameter.default)
            for name, parameter in inspect.signature(agent_class).parameters.items()
            if name[0] != "_"
        ]

    assert get_parameter_defaults(DQN)[: len(get_parameter_defaults(sb3.DQN))] == get_parameter_defaults(
        sb3.DQN
    )


class RecordingWriter(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, values, excluded, step=0):
        self.rows.append((step, dict(values), dict(excluded)))


@pytest.mark.parametrize("has_callback", [False, True])
@pytest.mark.parametrize(
    ("n_envs", "settings"),
    [
        (1, {}),
        (1, {"train_freq": (2, "episode"), "gradient_steps": -1}),
        (
            3,
            {
                "train_freq": 5,
                "gradient_steps": -1,
                "learning_rate": lambda progress_remaining: 1e-3 * max(progress_remaining, 0),
            },
        ),
        (2, {"gradient_steps": 0, "exploration_fraction": 0.7}),
    ],
)
def test_dqn_log_and_update_schedule_match_sb3(n_envs, settings, has_callback):
    logs, models = [], []
    for agent_class in (DQN, sb3.DQN):
        lengths = iter([7, 11, 13])
        env = make_vec_env(lambda lengths=lengths: CounterEnv(next(lengths)), n_envs)
        model, writer = agent_class("MlpPolicy", env, learning_starts=50, **settings), RecordingWriter()
        model.set_logger(Logger(None, [writer]))
        models.append(model.learn(301, (lambda *_: True) if has_callback else None, log_interval=3))
        logs.append(writer.rows)
    assert (models[0].num_timesteps, models[0]._n_updates) == (models[1].num_timesteps, models[1]._n_updates)
    assert len(logs[0]) > 5
    for (step, actual, excluded), (sb3_step, expected, sb3_excluded) in zip(*logs, strict=True):
        assert (step, excluded) == (sb3_step, sb3_excluded)
        # When episodes end in the same step, SB3 logs before it has counted all of them.
        for key in expected.keys() - {
            "time/fps",
            "time/time_elapsed",
            "train/loss",
            "time/episodes" * (n_envs > 1),
        }:
            assert actual[key] == pytest.approx(expected[key]), key


@pytest.mark.parametrize("n_envs", [1, 3])
def test_target_network_update_steps_match_sb3(n_envs):
    update_steps = []
    for agent_class in (DQN, sb3.DQN):
        model = agent_class(
            "MlpPolicy",
            make_vec_env(CounterEnv, n_envs),
            target_update_interval=20,
            learning_starts=0,
            train_freq=1,
            tau=0.5,
        )
        first_steps = {}

        class TargetBiasRecorder(sb3.common.callbacks.BaseCallback):
            def _on_step(self):
                return True

            def _on_rollout_end(self, first_steps=first_steps):
                first_steps.setdefault(self.model.q_net_target.q_net[0].bias.sum().item(), self.num_timesteps)

        model.learn(120, TargetBiasRecorder())
        update_steps.append(list(first_steps.values()))
    assert update_steps[0] == update_steps[1]
    assert len(update_steps[0]) > 5
