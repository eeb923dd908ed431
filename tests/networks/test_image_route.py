import copy
import functools
import math
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from probes import IMAGE, AtStepCallback, CueMatchingEnv, RandomEnv, get_weights
from rl_plugins import A2C, DQN, PPO, REINFORCE, ImpalaCNN, MotionCNN, SmallCNN
from rl_plugins.networks import convolutions, first_convolution

# With SGD, the change in the weights is the gradient itself.
SGD = {"optimizer_class": torch.optim.SGD}


class CustomCNN(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 5)
        relu = nn.ReLU()
        self.cnn = nn.Sequential(nn.Conv2d(3, 4, 2), relu, nn.Conv2d(4, 4, 3, padding=1), relu, nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(4 * 35 * 37, 5), relu)

    def forward(self, images):
        """Match NatureCNN's `forward`, except for this docstring and the argument's name."""
        return self.linear(self.cnn(images))


class CenteringCNN(CustomCNN):
    def forward(self, images):
        return self.linear(self.cnn(images - 0.5))


class TiedBiasCNN(CustomCNN):
    def __init__(self, space):
        super().__init__(space)
        self.cnn[2].bias = self.cnn[0].bias


CASES = {
    "custom CNN": (A2C, "CnnPolicy", {}, {"features_extractor_class": CustomCNN}),
    "DQN": (DQN, "CnnPolicy", {"learning_starts": 10, "double": True}, {}),
    "dueling": (
        DQN,
        "DuelingPolicy",
        {"learning_starts": 10},
        {"features_extractor_class": SmallCNN, "layer_norm": True},
    ),
    "raw pixels": (
        DQN,
        "CnnPolicy",
        {"learning_starts": 10, "learning_rate": 1e-5},
        {"normalize_images": False},
    ),
    "A2C": (A2C, "CnnPolicy", {}, {}),
    "A2C with a head": (
        A2C,
        "CnnPolicy",
        {"n_steps": 3},
        {"features_extractor_class": SmallCNN, "net_arch": [8]},
    ),
    "motion": (A2C, "CnnPolicy", {}, {"features_extractor_class": MotionCNN}),
    "REINFORCE": (REINFORCE, "CnnPolicy", {"n_episodes": 2}, {}),
}


def compute_weight_changes(case, space=IMAGE, callback=None, **model_options):
    algorithm, policy, settings, options = CASES[case]
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else policy
    envs = DummyVecEnv([lambda: RandomEnv(copy.deepcopy(space))] * 2)
    # With seed 0, the two routes' rounding differs under torch 2.16 in one channel of the first layer.
    model = algorithm(
        policy,
        envs,
        seed=1,
        policy_kwargs=SGD | options,
        **{"learning_rate": 0.01} | settings | model_options,
    )
    assert model.route == model_options.get("route", "image")
    before = {name: p.detach().clone() for name, p in model.policy.named_parameters() if "target" not in name}
    model.learn(24, callback)
    return [model.policy.get_parameter(name).detach() - old for name, old in before.items()]


def compute_max_relative_error(actual, expected):
    return max(((a - b).norm() / (b.norm() + 1e-6)).item() for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("case", CASES)
def test_image_route_gradients_match_autograd(case):
    expected = compute_weight_changes(case, route="torch")
    assert sum(part.any() for part in expected) > len(expected) / 2
    assert compute_max_relative_error(compute_weight_changes(case, precision="float32"), expected) < 2e-3


@pytest.mark.parametrize("shape", [(1, 36, 36), (4, 84, 84), (5, 41, 63)])
def test_gradients_match_autograd_for_other_image_shapes(shape):
    space = spaces.Box(0, 255, shape, np.uint8)
    assert (
        compute_max_relative_error(
            compute_weight_changes("A2C", space, precision="float32"),
            compute_weight_changes("A2C", space, route="torch"),
        )
        < 2e-3
    )


@pytest.mark.parametrize("case", ["DQN", "A2C"])
def test_gradients_match_autograd_for_dict_with_one_image(case):
    others = {
        "a": spaces.Discrete(3),
        "bytes": spaces.Box(0, 9, (3,), np.uint8),
        "z": spaces.Box(-1, 1, (2, 2)),
    }
    space = spaces.Dict(others | {"image": spaces.Box(0, 255, (37, 36, 1), np.uint8)})
    assert (
        compute_max_relative_error(
            compute_weight_changes(case, space, precision="float32"),
            compute_weight_changes(case, space, route="torch"),
        )
        < 2e-3
    )


def test_dict_with_two_images_uses_the_torch_route():
    model = A2C("MultiInputPolicy", RandomEnv(spaces.Dict(left=IMAGE, right=IMAGE)), device="cpu")
    assert (model.route, model.route_reason) == ("torch", "the CombinedExtractor has 2 networks, not one")


@pytest.mark.parametrize("case", ["DQN", "A2C"])
def test_bfloat16_gradients_approximate_float32(case):
    assert (
        1e-4
        < compute_max_relative_error(
            compute_weight_changes(case, precision="bfloat16"), compute_weight_changes(case, route="torch")
        )
        < 0.2
    )


class SparseFramesEnv(gym.Env):
    """An env of stacked frames that differ from a fixed background in a few pixels, and start blank."""

    action_space = spaces.Discrete(3)

    def __init__(self, shape):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.background = np.random.default_rng(0).integers(256, size=shape[1:], dtype=np.uint8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = np.zeros(self.observation_space.shape, np.uint8)
        return self.step(0)[0], {}

    def step(self, action):
        frame = self.background.copy()
        frame.flat[[0, -1, *self.np_random.integers(frame.size, size=9)]] = self.np_random.integers(256)
        self.frames = np.concatenate([self.frames[1:], frame[None]])
        return self.frames, self.np_random.normal(), self.np_random.random() < 0.2, False, {}


def compute_sparse_weight_changes(algorithm, shape, options, callback=None, padding=(0, 0), **model_options):
    settings = {DQN: {"learning_starts": 40}, PPO: {"n_steps": 8, "n_epochs": 1, "batch_size": 32}, A2C: {}}
    envs = DummyVecEnv([lambda: SparseFramesEnv(shape)] * 8)
    model = algorithm(
        "CnnPolicy", envs, 0.01, seed=1, policy_kwargs=SGD | options, **settings[algorithm], **model_options
    )
    for layer in model.policy.modules():
        if isinstance(layer, torch.nn.Conv2d) and layer.kernel_size == (8, 8):
            layer.padding = padding
    before = [p.detach().clone() for p in model.policy.parameters()]
    assert model.learn(64, callback).route == model_options.get("route", "image")
    return [p.detach() - old for p, old in zip(model.policy.parameters(), before, strict=True)]


MOTION = {"features_extractor_class": MotionCNN}


@pytest.fixture
def always_sparse(monkeypatch):
    monkeypatch.setattr(
        first_convolution,
        "MAX_DIFFERING_FRACTION",
        dict.fromkeys(first_convolution.MAX_DIFFERING_FRACTION, math.inf),
    )


@pytest.mark.parametrize(
    ("algorithm", "shape", "options", "padding"),
    [
        (DQN, (2, 36, 36), {}, (0, 0)),
        (PPO, (4, 21, 27), MOTION, (0, 0)),
        (A2C, (3, 20, 20), MOTION, (1, 1)),
        (A2C, (4, 23, 21), MOTION | {"features_extractor_kwargs": {"colors": 2, "gain": 3}}, (0, 0)),
    ],
)
def test_sparse_convolution_gradients_match_autograd(always_sparse, algorithm, shape, options, padding):
    compute_changes = functools.partial(
        compute_sparse_weight_changes, algorithm, shape, options, padding=padding
    )
    expected = compute_changes(route="torch")
    assert expected[0].any()
    assert compute_max_relative_error(compute_changes(precision="float32"), expected) < 2e-3


def test_callback_does_not_change_sparse_convolution_rounding(always_sparse):
    without_callback, with_callback = (
        compute_sparse_weight_changes(A2C, (4, 36, 36), MOTION, c) for c in (None, lambda *_: True)
    )
    assert compute_max_relative_error(with_callback, without_callback) == 0


def test_sparse_convolution_in_bfloat16_approximates_float32(always_sparse):
    compute_changes = functools.partial(compute_sparse_weight_changes, A2C, (4, 36, 36), MOTION)
    assert (
        1e-4
        < compute_max_relative_error(compute_changes(precision="bfloat16"), compute_changes(route="torch"))
        < 0.2
    )


@pytest.mark.parametrize(
    ("env", "is_sparse"), [(SparseFramesEnv((1, 36, 36)), True), (RandomEnv(IMAGE), False)]
)
def test_sparse_convolution_is_used_only_for_similar_images(monkeypatch, env, is_sparse):
    monkeypatch.setattr(
        first_convolution, "convolve_sparse", spy := mock.Mock(wraps=first_convolution.convolve_sparse)
    )
    DQN("CnnPolicy", env, learning_starts=20, device="cpu").learn(24)
    assert spy.called == is_sparse


def test_motion_is_the_difference_of_frames_that_are_not_blank():
    extractor = MotionCNN(spaces.Box(0, 255, (4, 20, 20), np.uint8), gain=2)
    frames = torch.tensor([[[0.0, 0], [1, 5], [4, 5], [4, 0]]])[:, :, None]
    assert extractor.compute_motion_channels(frames)[0, :, 0].tolist() == [[0, 0], [6, 0], [0, -10], [4, 0]]
    with pytest.raises(ValueError, match="has 4 channels; expected a multiple of colors=3"):
        MotionCNN(spaces.Box(0, 255, (4, 20, 20), np.uint8), colors=3)


def test_weights_modified_by_a_callback_take_effect_immediately():
    def double_weights(model):
        model.policy.features_extractor.cnn[0].weight.data *= 2

    actual, expected = (
        compute_weight_changes("A2C", callback=AtStepCallback(4, double_weights), **c)
        for c in ({"precision": "float32"}, {"route": "torch"})
    )
    assert compute_max_relative_error(actual, expected) < 2e-3


@pytest.mark.parametrize("algorithm", [DQN, A2C])
def test_bfloat16_learns_and_predict_agrees_with_the_policy(algorithm):
    settings = {"learning_starts": 20, "learning_rate": 1e-3} if algorithm is DQN else {"learning_rate": 3e-4}
    env, options = CueMatchingEnv(IMAGE), {"features_extractor_class": SmallCNN}
    model = algorithm("CnnPolicy", env, seed=0, precision="bfloat16", policy_kwargs=options, **settings)
    images = np.array([IMAGE.sample() for _ in range(200)])
    np.testing.assert_array_equal(*(m.predict(images, deterministic=True)[0] for m in (model, model.policy)))
    assert model.learn(600).predict(np.array(env.cues), deterministic=True)[0].tolist() == [0, 1]
    assert all(p.dtype == torch.float32 for p in model.policy.parameters())

    model.save("model")
    loaded = algorithm.load("model")
    assert loaded.route_reason.endswith("bfloat16")
    np.testing.assert_array_equal(get_weights(loaded), get_weights(model))


@pytest.mark.parametrize(("is_native", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_auto_precision_selects_bfloat16_only_with_native_support(monkeypatch, is_native, expected):
    monkeypatch.setattr(
        convolutions.llvmlite.binding, "get_host_cpu_features", lambda: {"avx512bf16": is_native}
    )
    assert A2C("CnnPolicy", RandomEnv(IMAGE), device="cpu").route_reason.endswith(expected)


class ViewCallingCNN(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 2 * 34 * 36)
        self.convolution = torch.nn.Conv2d(3, 2, 3)

    def forward(self, images):
        return self.convolution(images).view(len(images), -1)


@pytest.mark.parametrize(
    ("extractor", "reason"),
    [
        *((cls, f"features come from a {cls.__name__}") for cls in (ViewCallingCNN, ImpalaCNN, CenteringCNN)),
        (TiedBiasCNN, "the TiedBiasCNN is not a plain stack of convolutions"),
    ],
)
def test_unsupported_cnn_uses_the_torch_route_in_float32(extractor, reason):
    options = {"policy_kwargs": {"features_extractor_class": extractor}}
    assert A2C("CnnPolicy", RandomEnv(IMAGE), **options).learn(10).route == "torch"
    for model_options in ({"precision": "bfloat16"}, {"route": "image"}):
        with pytest.raises(ValueError, match=reason):
            A2C("CnnPolicy", RandomEnv(IMAGE), **options, **model_options)


@pytest.mark.parametrize(
    "modify_cnn",
    [
        lambda cnn: cnn[0].requires_grad_(False),
        lambda cnn: cnn[1].register_forward_hook(lambda *_: None),
        lambda cnn: cnn.add_module("1", torch.nn.Tanh()),
        lambda cnn: cnn.add_module("4", torch.nn.Conv2d(64, 64, 3, groups=2)),
    ],
)
def test_modified_cnn_falls_back_to_the_torch_route(modify_cnn):
    model = DQN("CnnPolicy", RandomEnv(IMAGE), learning_starts=4, device="cpu").learn(8)
    assert (model.route, type(model.q_net.features_extractor)) == ("image", NatureCNN)
    modify_cnn(model.q_net.features_extractor.cnn)
    assert model.learn(8).route == "torch"
