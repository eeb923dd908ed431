"""The device tests of test_gpu.py that can run without a GPU."""

import copy

import numpy as np
import pytest
import torch

from probes import IMAGE, RandomEnv
from rl_plugins import A2C, PPO
from small_models import make_small_model, parametrize_single_process_agents, save_and_load


@pytest.fixture
def in_place_conversion():
    """Make a move to the meta device keep the parameter objects, as a move between CPU and CUDA does."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@parametrize_single_process_agents
def test_optimizer_state_moves_with_the_policy(agent, in_place_conversion):
    model = copy.deepcopy(make_small_model(agent).learn(40))
    model.policy.to("meta")
    assert (model.route, model.device.type) == ("torch", "meta")
    states = model.policy.optimizer.state.values()
    assert {(name == "step", x.device.type) for state in states for name, x in state.items()} == {
        (True, "cpu"),
        (False, "meta"),
    }


def test_gsde_noise_moves_with_the_policy(in_place_conversion):
    model = make_small_model(A2C, "Pendulum-v1", use_sde=True)
    distribution = model.policy.action_dist
    with torch.no_grad():
        model.policy.reset_noise()
    model.policy.to("meta")
    assert model.route == "torch"
    assert distribution.exploration_mat.is_meta and distribution.exploration_matrices.is_meta


def test_bfloat16_selects_the_cpu_where_torch_reports_a_gpu(monkeypatch):
    model = make_small_model(PPO, RandomEnv(IMAGE), policy="CnnPolicy", precision="bfloat16", device="cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    loaded, obs = save_and_load(model, None), IMAGE.sample()
    assert (loaded.device.type, loaded.route) == ("cpu", "image")
    np.testing.assert_array_equal(*(each.predict(obs, deterministic=True)[0] for each in (loaded, model)))
