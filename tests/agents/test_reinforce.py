import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from probes import CounterEnv, EndlessEnv, get_weights
from rl_plugins import REINFORCE, BaselinePolicy
from rl_plugins.experience.buffers import rollout_buffer

LINEAR_POLICY_KWARGS = {"net_arch": []}
LOGITS = torch.tensor([[0.3, -0.5, 0.2, 0.0, 0.4, -0.1, 0.0], [-0.2, 0.1, 0.6, -0.3, 0.0, 0.5, 0.0]])


def compute_exact_gradient():
    """Return the exact policy gradient, by autograd through the Bellman equations."""
    road_map, logits = gym.make("TravelTD-v0").unwrapped.map, LOGITS.double().requires_grad_()
    pi, values = logits.T.softmax(dim=1), torch.zeros(7, dtype=torch.float64)
    for _ in range(7):
        q = values[road_map.destination.copy()] - torch.tensor(road_map.minutes)
        values = (pi * q).sum(dim=1) * (torch.arange(7) != road_map.goal)
    return torch.autograd.grad(values[road_map.start], logits)[0].numpy()


class GradientRecorder(BaseCallback):
    """A callback that records the actor's gradient and resets its weights after each update.

    The critic keeps learning.
    """

    def _on_training_start(self):
        self.gradients = []

    def _on_rollout_start(self):
        actor = self.model.policy.action_net
        if self.model._n_updates:
            self.gradients.append(-actor.weight.grad.numpy())
        actor.weight.data[:], actor.bias.data[:] = LOGITS, 0

    def _on_step(self):
        return True


def sample_gradients(env, steps, **settings):
    model = REINFORCE(
        "MlpPolicy", env, 0.02, gamma=1.0, policy_kwargs=LINEAR_POLICY_KWARGS, seed=0, **settings
    )
    model.learn(steps, recorder := GradientRecorder())
    return np.array(recorder.gradients, dtype=float)


def assert_mean_matches_exact_gradient(gradients):
    """Assert that the mean is within 4 standard errors of the exact gradient, and that those are small."""
    exact, standard_errors = compute_exact_gradient(), gradients.std(axis=0) / len(gradients) ** 0.5
    assert (np.abs(gradients.mean(axis=0) - exact) <= 4 * standard_errors).all()
    assert np.linalg.norm(standard_errors) < 0.1 * np.linalg.norm(exact)


@pytest.mark.slow
@pytest.mark.parametrize("weight", ["to_go", "episode"])
@pytest.mark.parametrize("baseline", ["none", "mean", "value"])
def test_mean_gradient_matches_exact_gradient(baseline, weight):
    env = gym.make_vec("TravelTD-v0", 64, traffic=0.1)
    assert_mean_matches_exact_gradient(
        sample_gradients(env, 1_000_000, n_episodes=256, baseline=baseline, weight=weight)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n_episodes", "n_envs", "baseline", "weight"),
    [
        (1, 1, "value", "to_go"),
        (1, 1, "mean", "episode"),
        (2, 1, "mean", "episode"),
        (1, 3, "value", "episode"),
    ],
)
def test_mean_gradient_is_unbiased_with_smallest_batches(n_episodes, n_envs, baseline, weight):
    """A baseline from the same batch would bias the gradient, as would using the first episode to end."""
    env = make_vec_env("TravelTD-v0", n_envs)
    assert_mean_matches_exact_gradient(
        sample_gradients(env, 15_000 * n_envs**2, n_episodes=n_episodes, baseline=baseline, weight=weight)
    )


def test_gradients_are_equal_on_compiled_and_torch_routes():
    compiled, eager = (sample_gradients("TravelTD-v0", 300, route=route) for route in ("compiled", "torch"))
    np.testing.assert_allclose(compiled, eager, rtol=1e-3, atol=0.02)


def test_each_baseline_reduces_gradient_variance():
    none, mean, value = (
        sample_gradients("TravelTD-v0", 6000, n_episodes=1, baseline=name)[500:].var(axis=0).sum()
        for name in ("none", "mean", "value")
    )
    assert none > 5 * mean > 25 * value


@pytest.mark.parametrize(
    ("weight", "expected"), [("to_go", [2.75, 3.5, 3, 2.75, 3.5, 3]), ("episode", [2.75] * 6)]
)
@pytest.mark.parametrize("truncate", [False, True])
def test_returns_do_not_cross_episode_boundaries(weight, expected, truncate):
    model = REINFORCE(
        "MlpPolicy", CounterEnv(3, truncate), n_episodes=2, gamma=0.5, baseline="none", weight=weight
    )
    assert model.learn(6).rollout_buffer.advantages[:, 0].tolist() == expected


def test_episode_in_progress_at_update_is_excluded():
    env = DummyVecEnv([lambda: CounterEnv(2), lambda: CounterEnv(3)])
    model = REINFORCE("MlpPolicy", env, n_episodes=2, baseline="none").learn(12)
    # The first batch ended at the third step, halfway through env 0's second episode.
    assert model.rollout_buffer.steps["valid"][:3].T.tolist() == [[0, 1, 1], [1, 1, 1]]
    assert model._n_updates == 2


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_reinforce_learns_at_any_reward_scale(scale):
    env = gym.wrappers.TransformReward(gym.make("TravelTD-v0"), lambda reward: reward * scale)
    model = REINFORCE.tuned(env, seed=0).learn()
    assert model.policy.predict_values(torch.tensor([0])).item() == pytest.approx(-860 * scale, rel=0.01)


def test_non_terminating_env_warns_then_raises_at_step_limit(monkeypatch):
    model = REINFORCE("MlpPolicy", EndlessEnv())
    before = get_weights(model)
    with pytest.warns(UserWarning, match="too few whole episodes"):
        model.learn(100)
    np.testing.assert_array_equal(get_weights(model), before)
    monkeypatch.setattr(rollout_buffer, "MAX_ROLLOUT_STEPS", 50)
    with pytest.raises(ValueError, match="give the env a time limit"):
        REINFORCE("MlpPolicy", EndlessEnv()).learn(100)


@pytest.mark.parametrize(
    "settings", [{"baseline": "median"}, {"weight": "all"}, {"n_episodes": 0}, {"policy": BaselinePolicy}]
)
def test_reinforce_rejects_invalid_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        REINFORCE(**{"policy": "MlpPolicy", "env": "CartPole-v1"} | settings)
