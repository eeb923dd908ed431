"""Tests of the compiled route's forward and backward passes against NumPy and autograd."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from probes import SPACES, RandomEnv, compute_q_values, get_policy_name, get_weights
from rl_plugins import DQN, RescaleExtractor
from rl_plugins.kernels import activations, silu_gelu
from rl_plugins.kernels.jit import kernel
from rl_plugins.kernels.rng import sample_uniform
from rl_plugins.networks.route import choose_device


@kernel
def apply_tanh(x):
    activations.apply_activation(activations.TANH, x)


@kernel
def apply_and_backpropagate_silu_gelu(activation_id, x, y, grad):
    silu_gelu.apply_silu_gelu(activation_id, x, y)
    silu_gelu.backpropagate_silu_gelu(activation_id, x, grad, grad)


@kernel
def fill_uniform(rng, out):
    for i in range(len(out)):
        out[i] = sample_uniform(rng)


def assert_matches_autograd(model, batch_size):
    layout, space = model._layout, model.get_env().observation_space
    space.seed(0)
    rows, samples = layout.allocate_rows(batch_size), [space.sample() for _ in range(batch_size)]
    for i, sample in enumerate(samples):
        layout.make_writer(rows)[i] = sample
    out, grad = np.random.default_rng(0).normal(size=(2, batch_size, 3)).astype(np.float32)
    reference = copy.deepcopy(model.q_net)
    reference.zero_grad()
    expected = torch.cat([reference(model.policy.obs_to_tensor(sample)[0]) for sample in samples])
    expected.backward(torch.from_numpy(grad))

    assert model.route == "compiled"
    network = model._route.online.make_trainable_network(batch_size)
    model._route.optimizer.load_settings(np.inf)
    network.forward(rows, out)
    network.backward(grad)
    norm = network.step()
    np.testing.assert_allclose(out, expected.detach(), atol=1e-5)
    for parameter, reference_parameter in zip(model.q_net.parameters(), reference.parameters(), strict=True):
        np.testing.assert_allclose(parameter.grad, reference_parameter.grad, rtol=1e-4, atol=1e-4)
    assert norm == pytest.approx(
        nn.utils.get_total_norm([p.grad for p in reference.parameters()]).item(), rel=1e-4
    )


@given(
    st.lists(st.sampled_from([1, 5, 6, 16, 23, 48, 64]), max_size=3),
    st.sampled_from([nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.ELU, nn.SiLU, nn.GELU]),
    st.sampled_from(["MlpPolicy", "DuelingPolicy"]),
    st.sampled_from([1, 2, 15, 16, 17, 50]),
)
def test_dense_gradients_match_autograd(layers, activation, policy, batch_size):
    options = {"net_arch": layers, "activation_fn": activation}
    assert_matches_autograd(
        DQN(policy, RandomEnv(SPACES["box"]), policy_kwargs=options, seed=0, device="cpu"), batch_size
    )


@given(
    st.lists(st.sampled_from([1, 5, 16, 23, 64]), max_size=2),
    st.sampled_from([nn.ReLU, nn.Tanh, nn.SiLU]),
    st.sampled_from([1, 15, 16, 50]),
)
def test_layer_norm_gradients_match_autograd(layers, activation, batch_size):
    options = {"net_arch": layers, "activation_fn": activation, "layer_norm": True}
    model = DQN("DuelingPolicy", RandomEnv(SPACES["box"]), policy_kwargs=options, seed=0, device="cpu")
    for parameter in model.q_net.parameters():
        parameter.data += 0.1 * torch.arange(parameter.numel()).sin().view_as(parameter)
    assert_matches_autograd(model, batch_size)


def test_wide_layer_gradients_match_autograd():
    assert_matches_autograd(
        DQN("MlpPolicy", RandomEnv(SPACES["box"]), policy_kwargs={"net_arch": [400, 350]}, seed=0), 64
    )


@pytest.mark.parametrize("name", SPACES)
def test_gradients_match_autograd_for_each_observation_space(name):
    assert_matches_autograd(DQN(get_policy_name(SPACES[name]), RandomEnv(SPACES[name]), seed=0), 20)


@pytest.mark.parametrize("batch_size", [1, 20, 150])
@pytest.mark.parametrize("options", [{}, {"net_arch": []}, {"net_arch": [], "layer_norm": True}])
def test_lookup_layer_gradients_match_autograd(options, batch_size):
    assert_matches_autograd(
        DQN("DuelingPolicy", RandomEnv(spaces.Discrete(40)), policy_kwargs=options, seed=0), batch_size
    )


def test_rescale_extractor_maps_bounds_and_matches_autograd():
    space = spaces.Box(np.float32([-1.2, 0, -np.inf]), np.float32([0.6, 0.07, 5]))
    model = DQN(
        "MlpPolicy", RandomEnv(space), policy_kwargs={"features_extractor_class": RescaleExtractor}, seed=0
    )
    features = model.q_net.features_extractor(torch.tensor([[-1.2, 0.07, -8]]))
    torch.testing.assert_close(features, torch.tensor([[-1.0, 1, -8]]))
    assert_matches_autograd(model, 20)


def test_tanh_is_accurate_everywhere():
    x = np.r_[np.linspace(-12, 12, 100_001), np.geomspace(1e-30, 1e30, 1000), np.inf, np.nan].astype(
        np.float32
    )[None]
    y = x.copy()
    apply_tanh(y)
    np.testing.assert_allclose(y, np.tanh(x.astype(float)), rtol=5e-7)


@pytest.mark.parametrize(
    ("activation_id", "module"), [(silu_gelu.SILU, nn.SiLU()), (silu_gelu.GELU, nn.GELU())]
)
def test_silu_gelu_and_derivatives_match_torch(activation_id, module):
    extremes = np.geomspace(1e-30, 1e30, 1000)
    x = np.r_[np.linspace(-25, 25, 100_001), extremes, -extremes, np.nan].astype(np.float32)[None]
    apply_and_backpropagate_silu_gelu(activation_id, x, y := np.zeros_like(x), grad := np.ones_like(x))
    exact = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    module(exact).sum().backward()
    np.testing.assert_allclose(y, module(exact).detach(), rtol=1e-6, atol=4e-6)
    np.testing.assert_allclose(grad, exact.grad, atol=1e-5)


def test_rng_matches_splitmix64():
    state, expected = 7, []
    for _ in range(5):
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(((z ^ z >> 31) >> 11) / 2**53)
    out = np.zeros(100_000)
    fill_uniform(np.array([7], dtype=np.uint64), out)
    assert out[:5].tolist() == expected
    np.testing.assert_allclose(np.histogram(out, 10, (0, 1))[0], 10_000, rtol=0.04)


def test_moments_of_dead_units_do_not_become_denormal():
    model = DQN("MlpPolicy", "CartPole-v1", seed=0, learning_rate=1e-2).learn(10_000)
    moments = torch.cat([state["exp_avg"].ravel() for state in model.policy.optimizer.state.values()]).abs()
    assert (moments == 0).any()
    assert moments[moments > 0].min() > torch.finfo(torch.float32).tiny


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation_fn": nn.Mish}, "Mish"),
        ({"activation_fn": lambda: nn.GELU("tanh")}, "GELU"),
        ({"activation_fn": lambda: nn.LeakyReLU(0.2)}, "negative_slope=0.2"),
        ({"optimizer_class": torch.optim.SGD}, "SGD"),
        ({"optimizer_kwargs": {"amsgrad": True}}, "amsgrad"),
    ],
)
def test_route_reason_names_the_unsupported_option(options, reason):
    model = DQN("MlpPolicy", "CartPole-v1", policy_kwargs=options)
    assert model.route == "torch"
    assert reason in model.route_reason
    with pytest.raises(ValueError, match=reason):
        DQN("MlpPolicy", "CartPole-v1", policy_kwargs=options, route="compiled")


@pytest.mark.parametrize(
    "modify_model",
    [
        lambda model: model.policy.load_from_vector(-model.policy.parameters_to_vector()),
        lambda model: model.q_net.q_net[4].weight.data.neg_(),
        lambda model: setattr(
            model.q_net.q_net[4], "weight", nn.Parameter(-model.q_net.q_net[4].weight.data)
        ),
        lambda model: model.q_net.q_net.__setitem__(3, nn.Sigmoid()),
        lambda model: model.q_net.register_forward_hook(lambda module, inputs, q: -q),
    ],
)
def test_predict_reflects_changes_made_through_torch(modify_model):
    model = DQN("MlpPolicy", RandomEnv(SPACES["box"]), seed=0, device="cpu")
    obs = 10 * np.random.default_rng(0).normal(size=(200, 3))
    before = model.predict(obs, deterministic=True)[0]
    modify_model(model)
    after = model.predict(obs, deterministic=True)[0]
    assert (after != before).any()
    np.testing.assert_array_equal(after, compute_q_values(model, obs).argmax(axis=1))


def test_learn_does_not_update_frozen_weights():
    model = DQN("MlpPolicy", "CartPole-v1", seed=0).learn(200)
    first_layer = model.q_net.q_net[0].requires_grad_(False)
    frozen, before = first_layer.weight.clone(), get_weights(model)
    model.learn(200)
    assert torch.equal(first_layer.weight, frozen)
    assert (get_weights(model) != before).any()


def test_overridden_predict_selects_the_actions():
    class ConstantActionPolicy(DQNPolicy):
        def _predict(self, obs, deterministic=True):
            return torch.full((len(obs),), 2)

    model = DQN(
        ConstantActionPolicy,
        RandomEnv(SPACES["box"]),
        learning_starts=0,
        exploration_initial_eps=0,
        exploration_final_eps=0,
    )
    assert model.learn(40).replay_buffer.sample(100).actions.unique().tolist() == [2]
    assert model.predict(np.zeros(3))[0] == 2


@pytest.mark.parametrize(
    ("layers", "device"), [([64, 64], "cpu"), ([256, 256], "cpu"), ([1024, 1024], "cuda")]
)
def test_auto_device_selects_the_gpu_only_for_large_networks(monkeypatch, layers, device):
    policy = DQN("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": layers}, device="cpu").policy
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device(policy, "auto").type == device
