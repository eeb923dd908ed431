"""Tests of the kernels for π(a|s) against torch's distributions and autograd."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from stable_baselines3.common.distributions import make_proba_distribution

from probes import ACTIONS, SPACES, RandomEnv
from rl_plugins import A2C
from rl_plugins.kernels import distributions
from rl_plugins.kernels.distributions import Distribution, Evaluation


def make_sb3_distribution(space, out):
    parts = out.chunk(2, dim=1) if isinstance(space, spaces.Box) else [out]
    return make_proba_distribution(space).proba_distribution(*parts)


def sample_actions(space, out, deterministic=False):
    distribution, rng = Distribution.from_space(space), np.array([1], np.uint64)
    unclipped, clipped = np.zeros((2, len(out), len(distribution.sizes)), np.float32)
    log_probs = np.zeros(len(out), np.float32)
    distributions.sample_distribution(
        distribution, out.copy(), rng, unclipped, clipped, log_probs, deterministic
    )
    if not deterministic:
        action_tensor = torch.tensor(unclipped[:, 0] if isinstance(space, spaces.Discrete) else unclipped)
        pi = make_sb3_distribution(space, torch.tensor(out[:, : distribution.n_parameters]))
        np.testing.assert_allclose(log_probs, pi.log_prob(action_tensor), rtol=1e-4, atol=1e-5)
    return unclipped, clipped


@given(st.sampled_from(list(ACTIONS.values())), st.sampled_from([0.01, 1, 5, 60]), st.integers(0, 1000))
def test_evaluation_and_gradients_match_autograd(space, output_scale, seed):
    distribution = Distribution.from_space(space)
    rng = np.random.default_rng(seed)
    output_scale = min(output_scale, 1) if isinstance(space, spaces.Box) else output_scale
    out = (output_scale * rng.normal(size=(7, distribution.n_parameters + 1))).astype(np.float32)
    actions = sample_actions(space, np.zeros_like(out))[0]  # These may be unlikely under `out`.
    evaluation, (gradients, *jacobians) = Evaluation.zeros(7), np.zeros((3, *out.shape), np.float32)
    grad = rng.normal(size=(3, 7)).astype(np.float32)
    distributions.evaluate_distribution(distribution, out, actions, evaluation, *jacobians)
    distributions.backpropagate_evaluation(Evaluation(*grad), *jacobians, gradients)

    leaf = torch.tensor(out, dtype=torch.float64, requires_grad=True)
    pi, action_tensor = make_sb3_distribution(space, leaf[:, :-1]), torch.tensor(actions, dtype=torch.float64)
    action_tensor = action_tensor[:, 0] if isinstance(space, spaces.Discrete) else action_tensor
    expected = torch.stack([pi.log_prob(action_tensor), pi.entropy(), leaf[:, -1]])
    expected.backward(torch.tensor(grad, dtype=torch.float64))
    np.testing.assert_allclose(evaluation, expected.detach(), rtol=1e-5, atol=2e-5)
    np.testing.assert_allclose(gradients, leaf.grad, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", ACTIONS)
def test_sample_frequencies_and_mode_match_sb3(name):
    space, sample_count = ACTIONS[name], 40_000
    out = np.sin(np.arange(Distribution.from_space(space).n_parameters, dtype=np.float32) + 1)[None]
    pi = make_sb3_distribution(space, torch.tensor(out))
    np.testing.assert_allclose(sample_actions(space, out, True)[0].ravel(), pi.mode().ravel())
    unclipped, clipped = sample_actions(space, out.repeat(sample_count, axis=0))
    if isinstance(space, spaces.Box):
        mean, log_sigma = np.split(out[0], 2)
        standardized = (unclipped - mean) / np.exp(log_sigma)
        assert stats.kstest(standardized.ravel(), "norm").pvalue > 0.001
        assert abs(np.corrcoef(standardized.T)[0, 1]) < 0.02
        np.testing.assert_array_equal(clipped, unclipped.clip(space.low.ravel(), space.high.ravel()))
    else:
        actions, counts = np.unique(unclipped, axis=0, return_counts=True)
        probabilities = [
            pi.log_prob(torch.tensor(a if name == "discrete" else a[None])).exp().item() for a in actions
        ]
        assert sum(probabilities) == pytest.approx(1)
        np.testing.assert_allclose(counts / sample_count, probabilities, atol=0.01)


@given(
    st.sampled_from(["discrete", "multi-discrete", "multi-binary", "box"]),
    st.lists(st.sampled_from([1, 5, 16, 32]), max_size=2),
    st.lists(st.sampled_from([3, 16, 64]), max_size=2),
    st.sampled_from([1, 9, 70]),
)
def test_a2c_loss_gradient_matches_autograd_for_any_net_arch(name, actor, critic, n_steps):
    env, options = (
        RandomEnv(SPACES["box"], ACTIONS[name]),
        {"net_arch": {"pi": actor, "vf": critic}, "ortho_init": False},
    )
    model = A2C("MlpPolicy", env, 0.0, n_steps, ent_coef=0.3, policy_kwargs=options, seed=0, route="compiled")
    steps = model.learn(n_steps).rollout_buffer
    gradients = [parameter.grad.clone() for parameter in model.policy.parameters()]

    obs, actions, advantages, returns = (
        torch.tensor(x[:, 0]) for x in (steps.observations, steps.actions, steps.advantages, steps.returns)
    )
    values, log_pi, entropy = model.policy.evaluate_actions(
        obs, actions[:, 0] if name == "discrete" else actions
    )
    loss = (-advantages * log_pi - 0.3 * entropy + 0.5 * (returns - values[:, 0]) ** 2).mean()
    for actual, expected in zip(gradients, torch.autograd.grad(loss, model.policy.parameters()), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
