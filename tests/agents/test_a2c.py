"""Given the same actions, A2C makes the same updates as SB3's A2C."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from probes import ACTIONS, IMAGE, SPACES, AtStepCallback, CounterEnv, RandomEnv, get_policy_name, get_weights
from rl_plugins import A2C, BaselinePolicy, lambda_returns
from rl_plugins.experience.buffers.rollout_buffer import RolloutBuffer
from rl_plugins.spaces.observations import ObservationLayout
from update_comparison import UpdateRecorder, make_cartpole_vec_env


def assert_updates_match_sb3(
    make_env, policy="MlpPolicy", route="auto", update_count=50, tolerance=2e-5, **settings
):
    """Train A2C, replay its actions in SB3's A2C, compare each update, and return our model."""
    model = A2C(policy, make_env(), seed=0, device="cpu", route=route, precision="float32", **settings)
    steps = (update_count + 1) * model.n_steps * model.n_envs
    model.learn(steps, recorder := UpdateRecorder(), log_interval=None)
    sb3_model = sb3.A2C(policy, make_env(), seed=0, device="cpu", **settings)
    sb3_model.set_logger(Logger(None, []))
    actions, shape = iter(recorder.actions), (model.n_envs, *model.action_space.shape)

    def replay_action(obs):
        action = torch.tensor(next(actions)).reshape(shape)
        action = action if isinstance(model.action_space, gym.spaces.Box) else action.long()
        return action, sb3_model.policy.predict_values(obs), torch.zeros(model.n_envs)

    sb3_model.policy.forward = replay_action
    sb3_model.learn(steps, sb3_recorder := UpdateRecorder(), log_interval=None)
    for (actual, log), (expected, sb3_log) in zip(recorder.updates, sb3_recorder.updates, strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)
        assert log == pytest.approx(dict(sb3_log), rel=2e-3, abs=1e-3, nan_ok=True)
    assert np.abs(get_weights(model) - recorder.updates[0][0]).max() > 100 * tolerance
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gae_lambda": 0.8, "gamma": 0.9, "n_steps": 7},
        {"ent_coef": 0.1, "vf_coef": 0.2, "max_grad_norm": 1000},
        {"normalize_advantage": True},
        {"use_rms_prop": False},
        {"rms_prop_eps": 1e-3, "learning_rate": lambda progress_remaining: 2e-3 * progress_remaining},
        {
            "policy_kwargs": {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}},
            "learning_rate": 0.01,
        },
        {"policy_kwargs": {"net_arch": {"pi": [7], "vf": [20, 33]}, "activation_fn": nn.ELU}},
        {"policy_kwargs": {"net_arch": [], "share_features_extractor": False}},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a2c_updates_match_sb3_on_cartpole(route, settings):
    assert assert_updates_match_sb3(make_cartpole_vec_env, route=route, **settings).route == route


@pytest.mark.parametrize("n_envs", [1, 8, 16, 70, 96])
def test_a2c_updates_match_sb3_for_any_env_count(n_envs):
    model = assert_updates_match_sb3(lambda: make_cartpole_vec_env(n_envs), update_count=15)
    assert (model._get_rollout_collector().sampler.reusing is not None) == (n_envs in (8, 16, 96))


@pytest.mark.slow
@pytest.mark.parametrize("actions", ACTIONS)
def test_a2c_updates_match_sb3_for_each_action_space(route, actions):
    def make_env():
        return make_vec_env(lambda: RandomEnv(SPACES["box"], ACTIONS[actions]), 3)

    assert_updates_match_sb3(make_env, route=route, ent_coef=0.05)


@pytest.mark.parametrize("name", SPACES)
def test_a2c_updates_match_sb3_for_each_observation_space(route, name):
    assert_updates_match_sb3(
        lambda: RandomEnv(SPACES[name]), get_policy_name(SPACES[name]), route, update_count=20
    )


@pytest.mark.parametrize("n_envs", [1, 16])
def test_a2c_updates_match_sb3_with_large_discrete_observations(n_envs):
    assert_updates_match_sb3(
        lambda: make_vec_env(lambda: RandomEnv(gym.spaces.Discrete(40), ACTIONS["box"]), n_envs),
        update_count=20,
    )


def test_a2c_updates_match_sb3_with_image_observations():
    options = {"features_extractor_kwargs": {"features_dim": 16}}
    assert_updates_match_sb3(
        lambda: RandomEnv(IMAGE), "CnnPolicy", update_count=5, policy_kwargs=options, rms_prop_eps=1e-3
    )


def test_a2c_updates_match_sb3_under_vec_normalize(route):
    assert_updates_match_sb3(lambda: VecNormalize(make_cartpole_vec_env()), route=route)


@pytest.mark.parametrize(
    ("n_envs", "options"),
    [
        (1, {}),
        (2, {"full_std": False}),
        (3, {"net_arch": []}),
        (70, {"use_expln": True, "log_std_init": 0.1}),
    ],
)
def test_a2c_updates_match_sb3_with_gsde(route, n_envs, options):
    def make_env():
        return make_vec_env(lambda: RandomEnv(SPACES["box"], ACTIONS["box"]), n_envs)

    assert_updates_match_sb3(
        make_env, route=route, use_sde=True, ent_coef=0.05, update_count=20, policy_kwargs=options
    )


@pytest.mark.parametrize("n_envs", [1, 70])
def test_gsde_noise_is_equal_on_compiled_and_torch_routes(n_envs):
    def collect_actions(route):
        model = A2C(
            "MlpPolicy",
            make_vec_env("Pendulum-v1", n_envs),
            use_sde=True,
            sde_sample_freq=2,
            seed=0,
            route=route,
        )
        model.learn(15 * n_envs, recorder := UpdateRecorder())
        predictions = [
            model.predict(np.ones((1, 3)), deterministic=deterministic)[0] for deterministic in (True, False)
        ]
        return np.r_[np.ravel(recorder.actions), np.ravel(predictions)]

    np.testing.assert_allclose(collect_actions("compiled"), collect_actions("torch"), atol=1e-3)


def test_gsde_with_squash_output_uses_torch_route():
    options = {"use_sde": True, "policy_kwargs": {"squash_output": True}, "update_count": 5}
    assert (
        "squashes" in assert_updates_match_sb3(lambda: make_vec_env("Pendulum-v1", 2), **options).route_reason
    )


@pytest.mark.parametrize("baseline", ["none", "mean", "value"])
@pytest.mark.parametrize("actions", ["discrete", "box"])
def test_a2c_updates_match_sb3_with_baseline_policy(route, baseline, actions):
    def make_env():
        return make_vec_env(
            lambda: gym.wrappers.TransformReward(
                RandomEnv(SPACES["box"], ACTIONS[actions]), lambda r: 30 * r
            ),
            3,
        )

    assert_updates_match_sb3(
        make_env, BaselinePolicy, route, policy_kwargs={"baseline": baseline}, update_count=10, tolerance=1e-4
    )


def test_a2c_uses_overridden_action_distribution():
    class BiasedPolicy(ActorCriticPolicy):
        def _get_action_dist_from_latent(self, latent_pi):
            return self.action_dist.proba_distribution(self.action_net(latent_pi) + torch.tensor([0, 50]))

    model = A2C(BiasedPolicy, env := CounterEnv()).learn(50)
    assert set(env.received) == {1} == set(model.predict(np.zeros((20, 1)))[0])
    assert "has its own _get_action_dist_from_latent" in model.route_reason


def test_a2c_signature_matches_sb3():
    actual, expected = (list(inspect.signature(cls).parameters.values()) for cls in (A2C, sb3.A2C))
    assert [(p.name, p.default) for p in actual[:-3]] == [(p.name, p.default) for p in expected]
    assert [p.name for p in actual[-3:]] == ["normalize", "route", "precision"]


def test_weight_change_in_callback_invalidates_cached_activations():
    def halve_value_weights(model):
        model.policy.mlp_extractor.value_net[0].weight.data.mul_(0.5)

    results = [
        get_weights(
            A2C("MlpPolicy", make_cartpole_vec_env(16), seed=0, route=route, use_rms_prop=False).learn(
                160, AtStepCallback(48, halve_value_weights)
            )
        )
        for route in ("compiled", "torch")
    ]
    np.testing.assert_allclose(*results, atol=1e-5)


def test_weight_change_during_paused_rollout_invalidates_cached_activations():
    results = []
    for route in ("compiled", "torch"):
        model = A2C("MlpPolicy", make_cartpole_vec_env(16), seed=0, route=route, use_rms_prop=False)
        model.learn(80, type("PassiveAt", (AtStepCallback,), {"passive": True})(48))
        model.policy.mlp_extractor.value_net[0].weight.data.mul_(0.5)
        results.append(get_weights(model.learn()))
        assert (model.num_timesteps, model._n_updates) == (80, 1)
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize(("terminated", "truncated", "advantage"), [(0, 1, 4), (1, 0, -1), (1, 1, -1)])
def test_only_truncation_bootstraps_from_final_observation(route, terminated, truncated, advantage):
    class FixedObservationEnv(CounterEnv):
        """An env with fixed observations and rewards. The test sets V(obs) = obs."""

        def reset(self, **_):
            return np.float32([100 if self.received else 2]), {}

        def step(self, action):
            self.received.append(action)
            return np.float32([10]), 1.0 if len(self.received) == 1 else 1000.0, terminated, truncated, {}

    model = A2C(
        "MlpPolicy", FixedObservationEnv(), n_steps=2, gamma=0.5, policy_kwargs={"net_arch": []}, route=route
    )
    model.policy.value_net.weight.data.fill_(1)
    assert model.learn(2).rollout_buffer.advantages[0, 0] == advantage


@given(st.integers(1, 9), st.integers(1, 3), st.floats(0, 1), st.floats(0, 1), st.integers(0, 100))
def test_rollout_buffer_returns_equal_lambda_returns(steps, n_envs, gamma, lam, seed):
    rng = np.random.default_rng(seed)
    buffer = RolloutBuffer(ObservationLayout(SPACES["box"]), 1, steps, n_envs)
    buffer.pos, buffer.gamma, buffer.gae_lambda = steps, gamma, lam
    buffer.rewards, buffer.values, buffer.next_values = rng.normal(size=(3, steps, n_envs))
    end_types = rng.choice(3, (steps, n_envs), p=[0.6, 0.2, 0.2])
    buffer.steps["terminated"], buffer.truncated = end_types == 1, end_types == 2
    expected = lambda_returns(
        buffer.rewards, gamma * (end_types != 1), buffer.next_values, lam, end_types == 2
    )
    buffer.compute_returns_and_advantage()
    np.testing.assert_allclose(buffer.returns, expected, atol=1e-5)
    np.testing.assert_allclose(buffer.advantages, expected - buffer.values, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_steps": 0}, "n_steps"),
        ({"n_steps": 2**23}, "n_steps"),
        ({"gae_lambda": 2}, "gae_lambda"),
        ({"use_sde": True}, "needs Box actions"),
        ({"rms_prop_eps": 0.1, "use_rms_prop": False}, "would be ignored"),
        ({"rollout_buffer_kwargs": {"a": 1}}, "keeps its own rollouts"),
        ({"normalize_advantage": True, "n_steps": 1}, "more than one step"),
    ],
)
def test_a2c_rejects_invalid_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        A2C("MlpPolicy", "CartPole-v1", **settings)
