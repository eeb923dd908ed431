"""Tests of structs, tiled matrix products and the second thread."""

import copy
import os
import pickle
import threading
from typing import NamedTuple

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env

from probes import get_weights
from rl_plugins import A2C, DQN, PPO, REINFORCE
from rl_plugins.kernels import jit, threads
from rl_plugins.kernels.matmul import multiply_column, multiply_matrices, multiply_transposed
from rl_plugins_envs.structs import struct
from small_models import CARTPOLE

pytestmark = pytest.mark.skipif(not jit.JIT_ENABLED, reason="numba is switched off")


@struct
class Inner(NamedTuple):
    empty: None
    pair: tuple
    values: np.ndarray


@struct
class Outer(NamedTuple):
    flag: bool
    inner: Inner
    scale: np.float32
    count: int


@numba.njit
def read_and_write(outer):
    inner = outer.inner
    inner.values[1, 2] += outer.count
    return outer.flag, outer.scale, inner.empty, inner.pair[0], inner.pair[1].sum(), inner.values.sum()


def make_struct():
    every_other = np.arange(12.0).reshape(2, 6)[:, ::2]
    return Outer(True, Inner(None, (-0.25, np.arange(4, dtype=np.int8)), every_other), np.float32(1.5), -7)


def test_compiled_code_reads_each_struct_field_type():
    assert read_and_write(value := make_struct()) == (True, 1.5, None, -0.25, 6, 23)
    assert read_and_write(value._replace(flag=False, count=2**40)) == (False, 1.5, None, -0.25, 6, 23 + 2**40)


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_struct_copy_points_to_its_own_arrays(make_copy):
    read_and_write(first := make_struct())
    read_and_write(second := make_copy(first))
    assert (first.inner.values[1, 2], second.inner.values[1, 2]) == (3, -4)


@numba.njit
def compute_products(a, x, bias, y, grad_a, grad_x):
    if x.shape[1] == 1:
        multiply_column(a, x, y, bias)
    else:
        multiply_matrices(a, x, y, bias, False)
    multiply_transposed(y, x, grad_a, grad_x, False)
    multiply_matrices(a.T, y, grad_x, None, False)


SIZES = st.integers(1, 40) | st.sampled_from([48, 127, 128, 129, 272, 300])


@given(SIZES, SIZES, st.sampled_from([1, 16, 32, 48, 144, 272]))
def test_matrix_products_match_numpy(n_out, n_in, columns):
    """Use small integers, so that every sum is exact."""
    rng, shapes = np.random.default_rng(0), ((n_out, n_in), (n_in, columns), (n_out,))
    a, x, bias = (rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes)
    y = a @ x + bias[:, None]
    expected = y, y @ x.T, a.T @ y
    compute_products(a, x, bias, *(actual := [np.full_like(array, np.nan) for array in expected]))
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.fixture
def started_threads(monkeypatch):
    """Record the threads that the test starts, and check afterwards that they exit."""
    thread_list, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: thread_list.append(thread) or start(thread))
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    monkeypatch.setattr(threads, "MIN_CPU_SHARE", -1)
    monkeypatch.setattr(threads, "_paused_until", 0.0)
    yield thread_list
    torch.set_num_threads(1)
    for thread in thread_list:
        thread.join(20)
        assert not thread.is_alive()


WIDE_LAYERS = {"net_arch": [400, 300]}
WIDE = {"policy_kwargs": WIDE_LAYERS | {"ortho_init": False}, "seed": 0}


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: PPO("MlpPolicy", "Pendulum-v1", n_steps=1000, batch_size=150, seed=0),
        lambda: A2C("MlpPolicy", make_vec_env(CARTPOLE, 144), **WIDE),
        lambda: DQN(
            "MlpPolicy", CARTPOLE, train_freq=200, gradient_steps=8, policy_kwargs=WIDE_LAYERS, seed=0
        ),
        lambda: REINFORCE("MlpPolicy", CARTPOLE, **WIDE),
    ],
)
def test_second_thread_does_not_change_weights(make_model, started_threads):
    weights_by_thread_count = []
    for thread_count, model in [
        (1, make_model()),
        (2, make_model()),
    ]:  # Initial weights depend on the thread count.
        torch.set_num_threads(thread_count)
        weights_by_thread_count.append(get_weights(model.learn(2000)))
        assert bool(started_threads) == (thread_count == 2)
    np.testing.assert_array_equal(*weights_by_thread_count)


def test_blas_with_three_threads_differs_only_in_rounding(started_threads):
    weights_by_thread_count = []
    for thread_count in (2, 3):
        torch.set_num_threads(thread_count)
        weights_by_thread_count.append(
            get_weights(A2C("MlpPolicy", make_vec_env(CARTPOLE, 144), **WIDE).learn(720))
        )
    np.testing.assert_allclose(*weights_by_thread_count, atol=1e-6)


def test_second_thread_pauses_when_cores_are_oversubscribed(started_threads, monkeypatch):
    monkeypatch.setattr(threads, "MIN_CPU_SHARE", 2)
    monkeypatch.setattr(threads, "MEASUREMENT_SECONDS", 0)
    monkeypatch.setattr(threads, "PAUSE_SECONDS", 100)
    torch.set_num_threads(2)
    for _ in range(2):
        with threads.enable_second_thread():
            pass
        started_threads[0].join(20)
    assert len(started_threads) == 1
