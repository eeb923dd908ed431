"""A seeded model is reproducible, and an unseeded one follows the global generators, as in SB3."""

import copy

import numpy as np
import pytest
import torch
from stable_baselines3.common.utils import set_random_seed

from probes import get_cartpole_expert_action, get_weights
from rl_plugins import A2C, BC, GAIL, Demonstrations
from small_models import (
    CARTPOLE,
    make_small_model,
    parametrize_all_agents,
    parametrize_single_process_agents,
    save_and_load,
    save_to_buffer,
)


@parametrize_all_agents
def test_loads_and_copies_of_unseeded_model_sample_independently(agent):
    model = make_small_model(agent, seed=None)
    model.exploration_rate = 1.0
    file = save_to_buffer(model)
    for make_copy in (lambda: agent.load(file), lambda: copy.deepcopy(model)):
        assert {make_copy().predict(np.zeros(4))[0].item() for _ in range(30)} == {0, 1}


@parametrize_single_process_agents
def test_global_seed_makes_unseeded_model_reproducible(agent):
    def train_weights(seed):
        set_random_seed(seed)
        model = make_small_model(agent, "TravelTD-v0", seed=None).learn(40)
        return get_weights(model), get_weights(make_small_model(agent, "TravelTD-v0", seed=None))

    (first, second), repeated, other = train_weights(0), train_weights(0), train_weights(1)
    np.testing.assert_equal(repeated, (first, second))
    assert (other[0] != first).any() and (other[1] != second).any()


@pytest.mark.parametrize("imitator_class", [BC, GAIL])
def test_global_seed_makes_unseeded_imitator_reproducible(imitator_class):
    def train_actor():
        set_random_seed(0)
        if imitator_class is BC:
            return BC(demonstrations).learn(20).actor
        return GAIL(demonstrations, actor=make_small_model(A2C), round_steps=20).learn(100).actor

    demonstrations = Demonstrations.record(get_cartpole_expert_action, CARTPOLE, 2, seed=0)
    np.testing.assert_array_equal(get_weights(train_actor()), get_weights(train_actor()))


def copy_parameters_to_new_model(model):
    (other := make_small_model(A2C, "Pendulum-v1", use_sde=True)).set_parameters(model.get_parameters())
    return other


@pytest.mark.parametrize(
    "transfer", [lambda model: save_and_load(model, None), A2C.to_sb3, copy_parameters_to_new_model]
)
def test_gsde_noise_follows_log_std_after_transfer(transfer):
    model = make_small_model(A2C, "Pendulum-v1", use_sde=True)
    model.policy.log_std.data.fill_(-6)
    transferred = transfer(model)
    obs = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    noise = transferred.predict(obs)[0] - transferred.predict(obs, deterministic=True)[0]
    # Eight features of at most 1 each, with noise weights of standard deviation exp(-6).
    assert 0 < noise.std() < 3 * 8**0.5 * np.exp(-6)
    assert transferred.policy.action_dist.exploration_mat.device == torch.device(transferred.device)
