"""Tests that run only where torch finds a GPU."""

import copy

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from probes import ACTIONS, IMAGE, SPACES, AtStepCallback, RandomEnv, get_cartpole_expert_action, get_weights
from rl_plugins import A2C, BC, DQN, BaselinePolicy, Demonstrations, DuelingPolicy
from sb3_models import make_diagnostic_callbacks
from small_models import CARTPOLE, make_small_model, parametrize_single_process_agents, save_and_load

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DICT = spaces.Dict(image=IMAGE, vector=SPACES["box"])


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@parametrize_single_process_agents
def test_auto_device_selects_the_gpu_only_for_convolutions(agent):
    assert make_small_model(agent).device.type == "cpu"
    assert make_small_model(agent, RandomEnv(IMAGE), policy="CnnPolicy").device.type == "cuda"


@pytest.mark.parametrize(
    ("policy", "space"), [("MlpPolicy", SPACES["box"]), ("CnnPolicy", IMAGE), ("MultiInputPolicy", DICT)]
)
@parametrize_single_process_agents
def test_gpu_training_matches_cpu_and_preserves_the_global_generator(agent, policy, space):
    options = {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-3}}
    settings = {"policy": policy, "policy_kwargs": options, "precision": "float32"}
    before = torch.cuda.get_rng_state()
    cpu, gpu = (
        make_small_model(agent, RandomEnv(space), device=device, **settings) for device in ("cpu", "cuda")
    )
    start = get_weights(gpu)
    np.testing.assert_allclose(
        get_weights(gpu.learn(30, make_diagnostic_callbacks(10))), get_weights(cpu.learn(30)), atol=2e-4
    )
    assert np.abs(get_weights(gpu) - start).max() > 1e-5
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda **options: make_small_model(
            DQN, policy=DuelingPolicy, double=True, prioritized=True, n_steps=2, **options
        ),
        lambda **options: make_small_model(
            DQN,
            optimize_memory_usage=True,
            replay_buffer_kwargs={"handle_timeout_termination": False},
            **options,
        ),
        lambda **options: make_small_model(A2C, make_vec_env(CARTPOLE, 4), policy=BaselinePolicy, **options),
        lambda **options: make_small_model(A2C, "Pendulum-v1", use_sde=True, **options),
        lambda **options: make_small_model(
            A2C, RandomEnv(SPACES["dict"], ACTIONS["multi-discrete"]), policy="MultiInputPolicy", **options
        ),
    ],
)
@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
@pytest.mark.filterwarnings("ignore:SB3 can load this model only")
def test_model_loads_and_trains_on_another_device(make_model, source, target):
    model = make_model(device=source).learn(40)
    loaded, obs = save_and_load(model, model.get_env(), device=target), model.get_env().reset()
    assert loaded.device.type == target
    for other in (loaded, copy.deepcopy(loaded), loaded.to_sb3()):
        np.testing.assert_allclose(
            other.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0], atol=1e-5
        )
        assert other.predict(obs)[0].shape == model.predict(obs)[0].shape
    assert not np.array_equal(get_weights(loaded.learn(40)), get_weights(model))


@parametrize_single_process_agents
def test_route_is_rebuilt_when_the_policy_moves_during_learn(agent):
    model = make_small_model(agent).learn(60, AtStepCallback(1, lambda model: model.policy.cuda()))
    assert (model.route, model.device.type) == ("torch", "cuda")
    np.testing.assert_allclose(get_weights(model), get_weights(make_small_model(agent).learn(60)), atol=1e-4)


def test_callback_locals_and_rollout_are_on_the_gpu():
    devices = set()

    def record_devices(step, _):
        devices.update(step[name].device.type for name in ("values", "log_probs", "obs_tensor"))
        return True

    model = make_small_model(A2C, device="cuda").learn(10, record_devices)
    assert devices | {tensor.device.type for tensor in next(model.rollout_buffer.get())} == {"cuda"}


@pytest.mark.parametrize("sb3_class", [sb3.DQN, sb3.A2C])
def test_diagnostics_read_an_sb3_model_on_the_gpu(sb3_class):
    callbacks = make_diagnostic_callbacks(100)
    sb3_class("MlpPolicy", CARTPOLE, device="cuda").learn(300, callbacks)
    assert all(callback.history for callback in callbacks)


def test_bc_policy_transfers_to_a_gpu_model():
    demos = Demonstrations.record(get_cartpole_expert_action, CARTPOLE, 2, seed=0)
    clone, obs = BC(demos, seed=0).learn(), np.random.default_rng(0).normal(0, 0.1, (100, 4))
    model = clone.into(A2C, CARTPOLE, device="cuda")
    assert (model.predict(obs, deterministic=True)[0] == clone.predict(obs, deterministic=True)[0]).all()


@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize(
    "options", [{}, {"optimizer_class": torch.optim.RMSprop}], ids=["default", "RMSprop"]
)
@parametrize_single_process_agents
def test_training_continues_after_the_policy_changes_device(agent, source, target, options):
    settings = {"device": source, "policy_kwargs": {"net_arch": [8], **options}}
    moved, expected = (make_small_model(agent, **settings).learn(40) for _ in range(2))
    moved.policy.to(target)
    obs = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
    np.testing.assert_array_equal(*(m.predict(obs, deterministic=True)[0] for m in (moved, expected)))
    np.testing.assert_allclose(get_weights(moved.learn(40)), get_weights(expected.learn(40)), atol=1e-3)
    assert moved.device.type == target


@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_gsde_noise_moves_between_cpu_and_gpu(source, target):
    model = make_small_model(A2C, "Pendulum-v1", use_sde=True, device=source).learn(10)
    obs = np.float32([1, 0, 0.5])
    expected = model.predict(obs)[0]
    model.policy.to(target)
    np.testing.assert_allclose(model.predict(obs)[0], expected, atol=1e-5)
    assert model.learn(10).device.type == target


def test_dropout_uses_the_model_generator_after_a_move_to_the_gpu():
    def train_model():
        model = make_small_model(A2C, policy_kwargs={"net_arch": [8], "activation_fn": torch.nn.Dropout})
        model.policy.cuda()
        return get_weights(model.learn(20))

    initial_state = torch.cuda.get_rng_state()
    np.testing.assert_array_equal(train_model(), train_model())
    assert torch.equal(torch.cuda.get_rng_state(), initial_state)


@parametrize_single_process_agents
def test_bfloat16_selects_the_cpu_although_a_gpu_is_available(agent):
    model = make_small_model(agent, RandomEnv(IMAGE), policy="CnnPolicy", precision="bfloat16")
    assert (model.device.type, save_and_load(model, None).device.type) == ("cpu", "cpu")
    with pytest.raises(ValueError, match=r"given device.*bfloat16"):
        save_and_load(model, None, device="cuda")
