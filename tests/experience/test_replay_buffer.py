"""The uniform and the prioritised replay buffer."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from probes import CounterEnv, get_stored_transitions
from rl_plugins import DQN
from rl_plugins.experience.batch import Batch
from rl_plugins.experience.buffers.prioritized_replay import PrioritizedReplayBuffer
from rl_plugins.experience.buffers.replay_buffer import ReplayBuffer
from rl_plugins.spaces.observations import ObservationLayout

LAYOUT = ObservationLayout(spaces.Box(-1e9, 1e9, (1,)))
RUNNING, TERMINATED, TRUNCATED, SKIPPED = range(4)


def add_steps(replay, *steps):
    """Add one (obs, reward, status) for each env to `replay`, with next_obs = obs + 0.5."""
    rows = np.array(
        [
            [0, reward, status == TERMINATED, status == TRUNCATED, obs, obs + 0.5]
            for obs, reward, status in steps
        ],
        np.float32,
    )
    replay.add_rows(rows, np.array([status != SKIPPED for *_, status in steps]))


def get_windows(replay, n_steps, gamma=0.5):
    """Return {obs: (discounted reward sum, discount, next_obs)} for every transition in `replay`."""
    batch = Batch.zeros(LAYOUT, len(replay), n_steps)
    batch.slot[:] = range(len(replay))
    replay.gather_windows(gamma, batch)
    discounts = np.cumprod(np.c_[np.ones(len(replay)), batch.discounts], axis=1)
    sums = (discounts[:, :-1] * batch.rewards).sum(axis=1)
    return dict(
        zip(batch.obs[:, 0], zip(sums, discounts[:, -1], batch.next_obs[:, 0], strict=True), strict=True)
    )


def make_sampler(replay, size):
    batch = Batch.zeros(LAYOUT, size, 1)
    return batch, functools.partial(replay.sample, np.zeros(1, np.uint64), 1.0, batch)


@pytest.mark.parametrize("prior_step_count", range(5))
@pytest.mark.parametrize(
    ("status", "expected"),
    [(RUNNING, (3, 0.125, 2.5)), (TRUNCATED, (2, 0.25, 1.5)), (TERMINATED, (2, 0, 1.5))],
)
def test_three_step_window_is_correct_at_every_ring_position(prior_step_count, status, expected):
    replay = ReplayBuffer(LAYOUT, 4, 1)
    for i in range(prior_step_count):
        add_steps(replay, (100 + i, 1000, RUNNING))
    for step in [(0, 1, RUNNING), (1, 2, status), (2, 4, RUNNING)]:
        add_steps(replay, step)
    assert get_windows(replay, 3)[0] == expected
    assert get_windows(replay, 3)[2] == (4, 0.5, 2.5)


@given(st.integers(1, 4), st.integers(1, 30), st.integers(1, 5), st.integers(1, 30), st.integers(0, 10**6))
def test_windows_match_a_list_based_reference(n_envs, capacity, n_steps, new_capacity, seed):
    rng, replay = np.random.default_rng(seed), ReplayBuffer(LAYOUT, capacity, 1)
    episodes, positions, order = [[] for _ in range(n_envs)], {}, []
    for t in range(20):
        if rng.random() < 0.1:
            replay.truncate_episodes()
            episodes = [[] for _ in range(n_envs)]
        steps = [
            (10 * t + env, rng.integers(9), rng.choice(4, p=[0.7, 0.1, 0.1, 0.1])) for env in range(n_envs)
        ]
        add_steps(replay, *steps)
        for env, step in enumerate(steps):
            if step[2] != SKIPPED:
                positions[step[0]] = episodes[env], len(episodes[env])
                order.append(step[0])
                episodes[env].append(step)
                episodes[env] = episodes[env] if step[2] == RUNNING else []

    def compute_expected_window(obs):
        episode, start = positions[obs]
        window = episode[start : start + n_steps]
        discount = 0 if window[-1][2] == TERMINATED else 0.5 ** len(window)
        return sum(step[1] * 0.5**k for k, step in enumerate(window)), discount, window[-1][0] + 0.5

    assert get_windows(replay, n_steps) == {obs: compute_expected_window(obs) for obs in order[-capacity:]}
    resized = ReplayBuffer(LAYOUT, new_capacity, 1)
    resized.load_state_dict(replay.state_dict())
    assert get_windows(resized, n_steps) == {
        obs: compute_expected_window(obs) for obs in order[-min(capacity, new_capacity) :]
    }


def test_a_second_learn_starts_a_new_episode_in_the_replay():
    model = DQN("MlpPolicy", CounterEnv(100), train_freq=1).learn(2).learn(2)
    assert [row[0] for row in get_stored_transitions(model)] == [0, 1, 0, 1]
    assert model._replay.get_loaded()._next_offsets[:4].tolist() == [1, 0, 1, 0]


def test_uniform_sampling_covers_the_filled_slots_evenly():
    replay = ReplayBuffer(LAYOUT, 1000, 1)
    add_steps(replay, *[(i, 0, TERMINATED) for i in range(10)])
    batch, sample = make_sampler(replay, 50_000)
    sample()
    np.testing.assert_allclose(np.bincount(batch.slot), [5000] * 10, rtol=0.05)


def test_priorities_do_not_drift_and_empty_slots_are_never_drawn():
    replay, rng = PrioritizedReplayBuffer(LAYOUT, 1000, 1, alpha=1.0, beta=0.4), np.random.default_rng(0)
    add_steps(replay, *[(i, 0, TERMINATED) for i in range(10)])
    batch, sample = make_sampler(replay, 4)
    max_slot = 0
    for errors in 10 ** rng.uniform(-6, 12, (100_000, 4)):
        sample()
        max_slot, batch.td_error[:] = max(max_slot, *batch.slot), errors
        replay.update_priorities(batch)
    assert max_slot == 9
    for slot in range(10):
        batch.slot[:], batch.td_error[:] = slot, 1
        replay.update_priorities(batch)
    assert replay.tree[1] == pytest.approx(10 * (1 + 1e-6), rel=1e-12)


@pytest.mark.parametrize("capacity", [2, 3, 1000])
def test_sampling_is_proportional_to_td_error_with_inverse_weights(capacity):
    replay = PrioritizedReplayBuffer(LAYOUT, capacity, 1, alpha=1.0, beta=0.5)
    add_steps(replay, (0, 0, TERMINATED), (1, 0, TERMINATED))
    batch, sample = make_sampler(replay, 4000)
    sample()
    batch.td_error[:] = np.array([-3, 1])[batch.slot]
    replay.update_priorities(batch)
    for progress_remaining, weight in [(1, 3**-0.5), (0, 1 / 3)]:
        replay.anneal_beta(progress_remaining)
        sample()
        np.testing.assert_allclose(np.bincount(batch.slot), [3000, 1000], atol=2)
        np.testing.assert_allclose(batch.weight, np.array([weight, 1])[batch.slot], rtol=1e-5)
    add_steps(replay, (2, 0, TERMINATED), (3, 0, SKIPPED))
    assert replay.tree[capacity + 2 % capacity] == pytest.approx(3)


def test_replay_view_supports_the_sb3_buffer_methods():
    buffer = DQN("MlpPolicy", CounterEnv(), buffer_size=3, n_steps=2, gamma=0.5).replay_buffer
    buffer.add([[0]], [[1]], [1], [1.0], [False], [{}])
    buffer.add([[1]], [[2]], [0], [2.0], [True], [{"TimeLimit.truncated": True}])
    assert (buffer.size(), buffer.pos, buffer.full) == (2, 2, False)
    sample = buffer.sample(100)
    assert {tuple(row) for row in np.hstack([field.cpu() for field in sample]).tolist()} == {
        (0, 1, 2, 0, 2, 0.25),
        (1, 0, 2, 0, 2, 0.5),
    }
    with pytest.raises(ValueError, match="from 0 to 1"):
        buffer.add([[0]], [[1]], [2], [1.0], [False], [{}])
    buffer.reset()
    assert buffer.size() == 0
