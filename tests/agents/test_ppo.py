"""Given the same actions and minibatches, PPO makes the same updates as SB3's PPO."""

import copy
import inspect
import math
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from scipy import stats
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from probes import (
    ACTIONS,
    IMAGE,
    SPACES,
    AtStepCallback,
    CounterEnv,
    MaskedRandomEnv,
    RandomEnv,
    get_cartpole_expert_action,
    get_policy_name,
    get_weights,
)
from rl_plugins import BC, GAIL, PPO, BaselinePolicy, Demonstrations, MaskableBaselinePolicy, MaskablePPO
from rl_plugins.kernels.rng import shuffle
from rl_plugins.training.on_policy import trainer
from small_models import CARTPOLE, make_small_model, save_and_load, save_to_buffer
from update_comparison import UpdateRecorder, make_cartpole_vec_env

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch")
BASE_SETTINGS = {
    "n_steps": 16,
    "batch_size": 24,
    "n_epochs": 3,
    "learning_rate": 3e-3,
    "seed": 0,
    "device": "cpu",
}


@pytest.fixture
def assert_updates_match_sb3(monkeypatch):
    """Return a function that replays our actions and minibatch order in SB3, and compares each update."""

    def compare_updates(
        make_env, policy="MlpPolicy", route="auto", rollout_count=5, tolerance=1e-4, masked=False, **settings
    ):
        orders, settings = [], BASE_SETTINGS | settings
        monkeypatch.setattr(
            trainer, "shuffle", lambda order, rng: (shuffle(order, rng), orders.append(order.copy()))
        )
        model = (MaskablePPO if masked else PPO)(
            policy, make_env(), route=route, precision="float32", **copy.deepcopy(settings)
        )
        n_steps, n_envs = model.n_steps, model.n_envs
        model.learn(
            steps := (rollout_count + 1) * n_steps * n_envs, recorder := UpdateRecorder(), log_interval=None
        )
        sb3_model = (sb3_contrib.MaskablePPO if masked else sb3.PPO)(policy, make_env(), **settings)
        sb3_model.set_logger(Logger(None, []))
        actions = iter(recorder.actions)

        def replay_action(obs, **masks):
            action = torch.tensor(next(actions))
            is_discrete = isinstance(model.action_space, gym.spaces.Discrete)
            values, log_prob, _ = sb3_model.policy.evaluate_actions(
                obs, action.ravel() if is_discrete else action, **masks
            )
            action = action.reshape(n_envs, *model.action_space.shape)
            return (
                action if isinstance(model.action_space, gym.spaces.Box) else action.long(),
                values,
                log_prob,
            )

        sb3_model.policy.forward = replay_action
        # SB3 flattens a rollout in env-major order; ours is time-major.
        sb3_orders = iter([order % n_envs * n_steps + order // n_envs for order in orders])
        monkeypatch.setattr(np.random, "permutation", lambda _: next(sb3_orders))
        sb3_model.learn(steps, sb3_recorder := UpdateRecorder(), log_interval=None)
        for (actual, log), (expected, sb3_log) in zip(recorder.updates, sb3_recorder.updates, strict=True):
            np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)
            assert log == pytest.approx(dict(sb3_log), rel=5e-3, abs=1e-3, nan_ok=True)
        assert np.abs(get_weights(model) - recorder.updates[0][0]).max() > 30 * tolerance
        return model, [log for _, log in recorder.updates[1:]]

    return compare_updates


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "clip_range": lambda progress_remaining: 0.1 * progress_remaining,
            "learning_rate": lambda progress_remaining: 3e-3 * progress_remaining,
        },
        {"clip_range_vf": 0.05, "clip_range": 0.03},
        {"clip_range_vf": lambda progress_remaining: progress_remaining / 10, "normalize_advantage": False},
        {"ent_coef": 0.1, "vf_coef": 0.2, "max_grad_norm": 1000, "gamma": 0.9, "gae_lambda": 0.5},
        {"batch_size": 21},  # The last minibatch has one row.
        {"batch_size": 1000, "n_epochs": 8},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_ppo_updates_match_sb3_on_cartpole(assert_updates_match_sb3, route, settings):
    model, logs = assert_updates_match_sb3(make_cartpole_vec_env, route=route, **settings)
    assert model.route == route and any(log["train/clip_fraction"] for log in logs)


def test_target_kl_stops_epochs_early(assert_updates_match_sb3, route):
    model, _ = assert_updates_match_sb3(make_cartpole_vec_env, route=route, target_kl=0.004, n_epochs=10)
    assert 6 < model._n_updates < 40


@pytest.mark.parametrize("actions", ACTIONS)
def test_ppo_updates_match_sb3_for_each_action_space(assert_updates_match_sb3, route, actions):
    assert_updates_match_sb3(
        lambda: RandomEnv(SPACES["box"], ACTIONS[actions]), route=route, n_steps=40, ent_coef=0.01
    )


@pytest.mark.parametrize("name", SPACES)
def test_ppo_updates_match_sb3_for_each_observation_space(assert_updates_match_sb3, name):
    assert_updates_match_sb3(
        lambda: RandomEnv(SPACES[name]), get_policy_name(SPACES[name]), n_steps=40, rollout_count=2
    )


def test_ppo_updates_match_sb3_with_image_observations(assert_updates_match_sb3):
    options = {"optimizer_kwargs": {"eps": 1e-2}}
    model, _ = assert_updates_match_sb3(
        lambda: RandomEnv(IMAGE), "CnnPolicy", n_steps=40, rollout_count=1, policy_kwargs=options
    )
    assert model.route == "image"


def test_ppo_updates_match_sb3_under_vec_normalize(assert_updates_match_sb3):
    assert_updates_match_sb3(
        lambda: VecNormalize(make_vec_env("Pendulum-v1", 3, env_kwargs={"max_episode_steps": 9}))
    )


@pytest.mark.parametrize("options", [{}, {"use_expln": True, "full_std": False}])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_ppo_updates_match_sb3_with_gsde(assert_updates_match_sb3, route, n_envs, options):
    def make_env():
        return make_vec_env(RandomEnv, n_envs, env_kwargs={"space": SPACES["box"], "actions": ACTIONS["box"]})

    settings = {"use_sde": True, "sde_sample_freq": 4, "policy_kwargs": options, "learning_rate": 1e-3}
    assert assert_updates_match_sb3(make_env, route=route, rollout_count=3, **settings)[0].route == route


@pytest.mark.parametrize("baseline", ["none", "mean", "value"])
def test_ppo_updates_match_sb3_with_baseline_policy(assert_updates_match_sb3, route, baseline):
    assert_updates_match_sb3(
        make_cartpole_vec_env,
        BaselinePolicy,
        route,
        2,
        policy_kwargs={"baseline": baseline},
        learning_rate=1e-3,
    )


class BatchNormPolicy(ActorCriticPolicy):
    """A policy that overrides `get_distribution`, and has batch norm, which differs in training mode."""

    def _build_mlp_extractor(self):
        super()._build_mlp_extractor()
        self.mlp_extractor.policy_net.insert(0, nn.BatchNorm1d(4))

    def get_distribution(self, obs):
        return super().get_distribution(obs)


def test_ppo_updates_match_sb3_with_custom_policy(assert_updates_match_sb3):
    assert (
        assert_updates_match_sb3(make_cartpole_vec_env, BatchNormPolicy, rollout_count=2)[0].route == "torch"
    )


def make_masked_env_factory(actions="discrete", space=SPACES["box"]):
    return lambda: make_vec_env(lambda: MaskedRandomEnv(copy.deepcopy(space), ACTIONS[actions]), 2)


@pytest.mark.parametrize("actions", ["discrete", "multi-discrete", "multi-binary"])
def test_maskable_ppo_updates_match_contrib(assert_updates_match_sb3, route, actions):
    model, _ = assert_updates_match_sb3(
        make_masked_env_factory(actions), route=route, rollout_count=3, masked=True, ent_coef=0.1
    )
    assert model.route == route


class ScaledLatentPolicy(MaskableActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return super()._get_action_dist_from_latent(3 * latent_pi)


@pytest.mark.parametrize(
    ("policy", "space", "expected_route", "settings"),
    [
        ("MultiInputPolicy", SPACES["dict"], "compiled", {"batch_size": None}),
        ("CnnPolicy", IMAGE, "image", {"policy_kwargs": {"optimizer_kwargs": {"eps": 1e-2}}}),
        (MaskableBaselinePolicy, SPACES["box"], "compiled", {}),
        (MaskableBaselinePolicy, SPACES["box"], "torch", {"route": "torch"}),
        (ScaledLatentPolicy, SPACES["box"], "torch", {}),
    ],
)
def test_maskable_ppo_updates_match_contrib_with_other_policies(
    assert_updates_match_sb3, policy, space, expected_route, settings
):
    model, _ = assert_updates_match_sb3(
        make_masked_env_factory(space=space), policy, rollout_count=1, masked=True, **settings
    )
    assert model.route == expected_route


@pytest.mark.parametrize("classes", [(PPO, sb3.PPO), (MaskablePPO, sb3_contrib.MaskablePPO)])
def test_ppo_signature_matches_sb3(classes):
    actual, expected = (
        [(p.name, p.default) for p in inspect.signature(cls).parameters.values()] for cls in classes
    )
    assert actual[: len(expected)] == expected


def test_shuffle_is_uniform_over_permutations():
    rng, counts = np.zeros(1, np.uint64), Counter()
    for _ in range(4800):
        shuffle(order := np.arange(4), rng)
        counts[tuple(order)] += 1
    assert len(counts) == 24 and stats.chisquare(list(counts.values())).pvalue > 0.01


def test_epoch_uses_each_step_once_and_excludes_autoreset_steps():
    model = make_small_model(PPO, gym.vector.SyncVectorEnv([CounterEnv] * 2), n_steps=8, batch_size=5)
    batch_rewards = []
    update = model.update
    model.update = lambda network, batch: (
        batch_rewards.append(batch.steps["reward"].tolist()) or update(network, batch)
    )
    model.learn(12)
    assert [*map(len, batch_rewards)] == [5, 5, 2] * 2 and batch_rewards[:3] != batch_rewards[3:]
    assert (
        Counter(np.concatenate(batch_rewards[:3]))
        == Counter(np.concatenate(batch_rewards[3:]))
        == {1: 4, 2: 4, 3: 4}
    )


def test_old_log_probs_come_from_acting_policy_after_weight_change(route):
    model = make_small_model(PPO, route=route).learn(
        10, AtStepCallback(5, lambda model: model.policy.action_net.bias.data[0].add_(9))
    )
    np.testing.assert_allclose(model.rollout_buffer.log_probs[:, 0], [math.log(0.5)] * 5 + [0] * 5, atol=0.01)


def test_clip_ranges_survive_save_export_and_copy():
    model = make_small_model(PPO, clip_range=lambda progress_remaining: progress_remaining / 5)
    assert save_and_load(model).clip_range_vf is None
    model.clip_range_vf = 3
    for restored in (save_and_load(model), save_and_load(model).to_sb3(), copy.deepcopy(model)):
        assert (restored.clip_range(0.5), restored.clip_range_vf(0.5)) == pytest.approx((0.1, 3))
    assert save_and_load(model, custom_objects={"clip_range": lambda _: 0.7}).clip_range(1) == 0.7


def test_stateful_clip_range_must_be_passed_to_load():
    clip_ranges = iter([0.2] * 9)
    file = save_to_buffer(make_small_model(PPO, clip_range=lambda _: next(clip_ranges)))
    with pytest.raises(ValueError, match="pass clip_range= to load"):
        PPO.load(file, CARTPOLE).learn(10)
    assert PPO.load(file, CARTPOLE, clip_range=0.1).learn(10).logger.name_to_value["train/clip_range"] == 0.1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 1}, "more than one step"),
        ({"n_epochs": 0}, "n_epochs"),
        ({"clip_range": -0.2}, "clip_range"),
        ({"clip_range": None}, "clip_range"),
        ({"clip_range_vf": lambda _: math.nan}, "clip_range_vf"),
        ({"target_kl": "small"}, "target_kl"),
        ({"use_sde": True}, "Box"),
    ],
)
def test_ppo_rejects_invalid_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(PPO, **settings).learn(10)


def test_ppo_fine_tunes_bc_policy_and_trains_as_gail_actor():
    demonstrations = Demonstrations.record(get_cartpole_expert_action, CARTPOLE, 2, seed=0)
    model = BC(demonstrations, seed=0).learn().into(PPO, CARTPOLE, n_steps=500, seed=0).learn(1000)
    assert model.ep_info_buffer[0]["r"] > 200
    imitator = GAIL(demonstrations, actor=make_small_model(PPO, n_steps=100), seed=0).learn(600)
    assert imitator.history and imitator.actor._n_updates == 12
