import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import RolloutBuffer

from rl_plugins import lambda_returns, n_step_return, td_error, td_target

EPISODES = st.lists(
    st.tuples(st.floats(-10, 10), st.sampled_from([0, 0.5, 0.99, 1]), st.floats(-10, 10)),
    min_size=1,
    max_size=12,
)


def test_td_target_and_td_error_match_the_travel_example():
    assert td_target(-300, 1, -600) == -900
    assert td_error(-1000, -300, 1, -600) == 100


def test_td_error_is_positive_if_the_value_is_below_the_target():
    assert td_error(2, 1, 0.5, 4) == 1
    assert td_error(2, 1, 0.0, 4) == -1


def test_td_error_propagates_torch_gradients():
    value = torch.tensor([2.0, 3.0], requires_grad=True)
    td_error(value, torch.ones(2), 0.5, torch.ones(2)).sum().backward()
    assert value.grad.tolist() == [-1, -1]


def test_td_target_rejects_lists():
    with pytest.raises(TypeError):
        td_target([1, 2], 1, [3, 4])


def test_n_step_return_discounts_rewards_and_last_value():
    assert n_step_return([1, 2, 4], [0.5] * 3, 0) == 3
    assert n_step_return([1, 2, 4], [0.5] * 3, 8) == 3 + 0.125 * 8
    assert n_step_return([1, 2], [0.5, 0], 8) == 2


@pytest.mark.parametrize(("terminated", "truncated", "advantage"), [(0, 1, 4), (1, 0, -1), (1, 1, -1)])
def test_lambda_returns_stop_at_episode_boundaries(terminated, truncated, advantage):
    returns = lambda_returns([1, 1000], [0.5 * (1 - terminated), 0.5], [10, 100], 0.9, [truncated, 0])
    assert returns[0] - 2 == advantage


@given(EPISODES, st.floats(0, 1))
def test_lambda_return_is_the_weighted_mean_of_n_step_returns(steps, lam):
    rewards, discounts, next_values = np.array(steps).T
    cumulative_discounts = np.cumprod(np.r_[1, discounts])
    n_step = np.cumsum(cumulative_discounts[:-1] * rewards) + cumulative_discounts[1:] * next_values
    weights = lam ** np.arange(len(steps)) * np.r_[[1 - lam] * (len(steps) - 1), 1]
    assert lambda_returns(rewards, discounts, next_values, lam)[0] == pytest.approx(
        weights @ n_step, abs=1e-9
    )
    assert n_step_return(rewards, discounts, next_values[-1]) == pytest.approx(n_step[-1], abs=1e-9)


def test_lambda_returns_match_sb3_gae_for_several_envs():
    rng = np.random.default_rng(0)
    rewards, values, ends = rng.normal(size=(20, 3)), rng.normal(size=(21, 3)), rng.random((20, 3)) < 0.2
    buffer = RolloutBuffer(20, spaces.Discrete(2), spaces.Discrete(2), gamma=0.9, gae_lambda=0.8, n_envs=3)
    buffer.rewards[:], buffer.values[:], buffer.episode_starts[1:] = rewards, values[:-1], ends[:-1]
    buffer.compute_returns_and_advantage(torch.tensor(values[-1]), ends[-1])
    np.testing.assert_allclose(
        lambda_returns(rewards, 0.9 * ~ends, values[1:], 0.8), buffer.returns, atol=1e-5
    )


def test_invalid_arguments_raise_value_error():
    with pytest.raises(ValueError, match="next_values"):
        lambda_returns(np.ones(3), 0.9, np.ones((3, 1)), 0.5)
    with pytest.raises(ValueError, match="lam"):
        lambda_returns([1], 1, 0, 1.5)
    with pytest.raises(ValueError, match="same number"):
        n_step_return([1, 2], [1], 0)
