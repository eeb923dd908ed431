"""Assumptions about other libraries' private APIs. A failure here identifies what a new release changed."""

import inspect
import re

import gymnasium as gym
import numba
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn
from torch.nn.modules import module as all_modules
from torch.optim import optimizer as all_optimizers

from probes import CounterEnv, require_feature
from rl_plugins import A2C, DQN, PPO
from rl_plugins.experience.env_wrappers import ExternalUseDetector
from rl_plugins.kernels import jit, rng
from rl_plugins.utils import sb3_internals, torch_internals
from rl_plugins_envs import numba_internals
from small_models import make_small_model


def find_hook_registrars(owner):
    """Return `owner`'s registration functions for hooks that run in training, including newly added types."""
    names = [name for name in dir(owner) if re.fullmatch(r"register_\w*hook", name)]
    return [getattr(owner, name) for name in names if not re.search("state_dict|registration", name)]


def test_every_torch_hook_type_is_detected():
    linear = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(linear.parameters())
    owners = [
        (linear, linear),
        (linear.bias, linear.bias),
        (optimizer, optimizer),
        (all_optimizers, optimizer),
    ]
    for owner, target in [*owners, (all_modules, linear)]:
        registrars = find_hook_registrars(owner)
        assert len(registrars) >= 2
        # Skip the deprecated backward hook: torch then refuses full backward hooks on the same module.
        for register in (
            registrar for registrar in registrars if not re.search("(r|e)_backward_hook", registrar.__name__)
        ):
            assert not torch_internals.has_hook(target)
            with register(print):
                assert torch_internals.has_hook(target), register


def test_torch_module_accessors_return_children_parameters_and_buffers():
    shared = nn.BatchNorm1d(1)
    shared.register_buffer("scratch", torch.zeros(1), persistent=False)
    assert list(torch_internals.get_child_table(nn.Sequential(shared, shared)).values()) == [shared, shared]
    assert list(torch_internals.get_parameter_table(nn.Linear(1, 1, bias=False))) == ["weight", "bias"]
    assert torch_internals.get_buffer_table(shared)["running_mean"] is shared.running_mean
    assert torch_internals.get_non_persistent_buffer_names(shared) == {"scratch"}
    assert issubclass(nn.Conv1d, torch_internals.Convolution)


def test_torch_compile_wrapper_is_unwrapped():
    compiled = torch.compile(linear := nn.Linear(1, 1), backend="eager")
    assert torch_internals.unwrap_compiled(compiled) is torch_internals.unwrap_compiled(linear) is linear
    assert [*map(torch_internals.strip_compile_prefix, compiled.state_dict())] == ["weight", "bias"]


@pytest.mark.parametrize(("agent_class", "sb3_class"), [(DQN, sb3.DQN), (A2C, sb3.A2C), (PPO, sb3.PPO)])
def test_every_sb3_model_attribute_is_implemented_or_rejected(agent_class, sb3_class):
    rejected_names = (
        sb3_internals.NEVER_CALLED_ON_POLICY if agent_class.on_policy else sb3_internals.NEVER_CALLED
    )
    assert all(hasattr(sb3.DQN, name) or hasattr(sb3.A2C, name) for name in rejected_names)
    model = make_small_model(agent_class)
    missing = {name for name in dir(sb3_class("MlpPolicy", "CartPole-v1")) if not hasattr(model, name)}
    assert missing <= rejected_names | {"batch_norm_stats", "batch_norm_stats_target", "use_sde_at_warmup"}


def test_every_agent_override_exists_in_sb3_base_class():
    from rl_plugins.training.agent import Agent

    overridden = [name for name, value in vars(Agent).items() if getattr(value, "__override__", False)]
    assert len(overridden) > 5 and all(hasattr(BaseAlgorithm, name) for name in overridden)


def test_sb3_private_state_accessors_work():
    model = sb3.DQN("MlpPolicy", CounterEnv(3), learning_starts=0, _init_setup_model=False)
    sb3_internals.set_up_model(model)
    model.learn(4)
    assert (sb3_internals.get_update_count(model), sb3_internals.get_last_obs(model).tolist()) == (1, [[1]])
    sb3_internals.copy_counters(model, other := sb3.DQN("MlpPolicy", CounterEnv()))
    assert (other.num_timesteps, other._n_updates, other._episode_num, other._n_calls) == (4, 1, 1, 4)
    other.policy.q_net = nn.BatchNorm1d(1)
    sb3_internals.refresh_aliases(other)
    assert other.q_net is other.policy.q_net and len(other.batch_norm_stats) == 2
    a2c = sb3.A2C("MlpPolicy", CounterEnv(5)).learn(5)
    assert sb3_internals.get_last_episode_starts(a2c).tolist() == [True]
    assert sb3_internals.predict_deterministic_actions(a2c.policy, torch.zeros(3, 1)).shape == (3,)


def test_time_limit_step_counter_reveals_external_steps():
    env = sb3.common.vec_env.DummyVecEnv([lambda: gym.wrappers.TimeLimit(CounterEnv(), 9)])
    env.reset()
    (detector := ExternalUseDetector(env)).record_state()
    assert not detector.was_env_used()
    env.envs[0].step(0)
    assert detector.was_env_used()


@pytest.mark.skipif(not jit.JIT_ENABLED, reason="numba's JIT is disabled")
def test_numba_uses_code_cache_and_exposes_entry_point():
    kernel = jit._get_dispatcher(getattr(rng.sample_uniform, "py_func", rng.sample_uniform))
    assert hasattr(numba.njit(lambda: 0), "_cache") and type(kernel._cache) is numba_internals.CodeCache
    draw = jit.bind(rng.sample_uniform, np.ones(1, np.uint64))
    assert inspect.isbuiltin(draw.func) and draw() == rng.sample_uniform(np.ones(1, np.uint64))
    # A new dispatcher has no code in memory, so it must load from the disk cache what `bind` has stored.
    new_kernel = jit._get_dispatcher.__wrapped__(kernel.py_func)
    assert new_kernel(np.ones(1, np.uint64)) == kernel(np.ones(1, np.uint64))
    assert (new_kernel.stats.cache_hits.total(), new_kernel.stats.cache_misses.total()) == (1, 0)


def test_ray_has_expected_private_options():
    require_feature("Ray")
    from rl_plugins.parallel import cluster

    assert "start_api_server(" in inspect.getsource(cluster.Node.start_head_processes)
    assert isinstance(cluster.ray_constants.ENABLE_RAY_CLUSTER, bool)


def test_ale_py_has_expected_private_attributes():
    require_feature("Atari")
    atari_env = gym.make("ale_py:ALE/Pong-v5", obs_type="ram", frameskip=3).unwrapped
    assert (atari_env._obs_type, atari_env._frameskip) == ("ram", 3)
