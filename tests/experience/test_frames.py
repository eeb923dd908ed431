"""Deduplicated image storage, in FrameReplayBuffer and in the built-in replay buffer."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from probes import ROOT, CounterEnv, FrameStackEnv, get_weights, require_feature
from rl_plugins import DQN, FrameReplayBuffer, ModelFileError
from rl_plugins.experience.batch import Batch
from rl_plugins.experience.buffers import frames, replay_buffer
from rl_plugins.experience.buffers.frames import FrameStore
from rl_plugins.experience.buffers.prioritized_replay import PrioritizedReplayBuffer
from rl_plugins.experience.transitions import Transitions
from rl_plugins.spaces.observations import ObservationLayout
from rl_plugins.storage import archive
from rl_plugins.training.off_policy import replay_store

require_feature("Frame storage")
FIXTURES = ROOT / "tests" / "fixtures"
ACTION_SPACE, ATARI_SPACE = spaces.Discrete(2), spaces.Box(0, 255, (4, 84, 84), np.uint8)
LINEAR_POLICY = {"net_arch": []}


@st.composite
def draw_image_stream(draw):
    """Return an image space and steps of (obs, next_obs, terminated, truncated, was_reset)."""
    n_envs, stack, depth = (draw(st.integers(1, maximum)) for maximum in (3, 3, 2))
    padding = draw(st.sampled_from(["zero", "reset", "unrelated"]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    space = spaces.Box(0, 255, (stack * depth, 7, 9), np.uint8)

    def make_frame():  # Some are blank, and some end in zeros.
        return rng.integers(1, 256, (depth, 7, 9), np.uint8) * (np.arange(9) < rng.integers(10))

    def make_initial_obs():
        first = make_frame()
        pads = [
            {"zero": 0 * first, "reset": first, "unrelated": make_frame()}[padding] for _ in range(stack - 1)
        ]
        return np.concatenate([*pads, first])

    steps, obs = [], np.array([make_initial_obs() for _ in range(n_envs)])
    for _ in range(draw(st.integers(1, 40))):
        if was_reset := rng.random() < 0.1:
            obs = np.array([make_initial_obs() for _ in range(n_envs)])
        next_images = np.array(
            [
                make_initial_obs() if padding == "unrelated" else np.concatenate([o[depth:], make_frame()])
                for o in obs
            ]
        )
        terminated, truncated = rng.random((2, n_envs)) < 0.15
        steps.append((obs, next_images, terminated, truncated & ~terminated, was_reset))
        obs = np.array(
            [
                make_initial_obs() if done else o
                for o, done in zip(next_images, terminated | truncated, strict=True)
            ]
        )
    return space, steps


def assert_same_samples(buffer_under_test, reference, seed):
    samples = []
    for buffer in (buffer_under_test, reference):
        np.random.seed(seed)
        samples.append(buffer.sample(30))
    for actual, expected in zip(*samples, strict=True):
        assert actual is expected is None or (
            actual.dtype == expected.dtype and torch.equal(actual, expected)
        )


@given(draw_image_stream(), st.integers(1, 30), st.sampled_from([1, 3]), st.booleans(), st.booleans())
def test_frame_replay_buffer_samples_match_sb3_buffers(stream, size, n_steps, compress, time_limits):
    space, steps = stream
    n_envs, window = len(steps[0][0]), {"n_steps": n_steps, "gamma": 0.5} if n_steps > 1 else {}
    arguments = size, space, ACTION_SPACE, "cpu", n_envs, False, time_limits
    buffer_under_test = FrameReplayBuffer(*arguments, compress=compress, **window)
    reference = (NStepReplayBuffer if window else ReplayBuffer)(*arguments, **window)
    for t, (obs, next_obs, terminated, truncated, _) in enumerate(steps):
        if t and window:  # SB3's buffer needs explicit flags where the env was reset.
            is_truncated = (obs != steps[t - 1][1]).any(axis=(1, 2, 3)) & (
                reference.dones[reference.pos - 1] == 0
            )
            reference.dones[reference.pos - 1, is_truncated] = reference.timeouts[
                reference.pos - 1, is_truncated
            ] = 1
            reference.timeouts[reference.pos] = 0
        infos, numbers = (
            [{"TimeLimit.truncated": is_truncated} for is_truncated in truncated],
            t + np.arange(n_envs),
        )
        for buffer in (buffer_under_test, reference):
            buffer.add(np.asfortranarray(obs), next_obs, numbers % 2, numbers, terminated | truncated, infos)
        assert_same_samples(buffer_under_test, reference, t)
        if t % 7 == 6:
            buffer_under_test = pickle.loads(pickle.dumps(buffer_under_test))


@given(draw_image_stream(), st.integers(1, 30), st.integers(1, 4), st.booleans(), st.booleans())
def test_replay_buffer_samples_match_with_and_without_frames(stream, size, n_steps, compress, prioritized):
    space, steps = stream
    layout, n_envs = ObservationLayout(space), len(steps[0][0])

    def make_replay(size, use_frames):
        arguments = layout, size, 2, FrameStore(space.shape, size, compress) if use_frames else None
        return (
            PrioritizedReplayBuffer(*arguments, alpha=1, beta=1)
            if prioritized
            else replay_buffer.ReplayBuffer(*arguments)
        )

    def sample_batch(replay):
        batch = Batch.zeros(layout, 30, n_steps)
        replay.sample(np.ones(1, np.uint64), 0.5, out=batch)
        return batch

    replays, step, valid = (
        [make_replay(size, True), make_replay(size, False)],
        Transitions.zeros(layout, n_envs),
        np.ones(n_envs, bool),
    )
    for t, (obs, next_obs, step.terminated[:], step.truncated[:], was_reset) in enumerate(steps):
        layout.pack_rows(obs, step.obs)
        layout.pack_rows(next_obs, step.next_obs)
        step.reward[:], valid[1:] = t, t % 5 > 0
        for replay in replays:
            if was_reset:
                replay.truncate_episodes()
            replay.add_rows(step.rows, valid)
        assert all(a.tobytes() == b.tobytes() for a, b in zip(*map(sample_batch, replays), strict=True))

    # Into a smaller replay: from frames, from the rows of version 1, and from rows to rows.
    smaller = [make_replay(size // 2 + 1, use_frames) for use_frames in (True, True, False)]
    for replay, source in zip(smaller, [*replays, replays[1]], strict=True):
        replay.load_state_dict(source.state_dict())
    assert all(
        a.tobytes() == b.tobytes() == c.tobytes() for a, b, c in zip(*map(sample_batch, smaller), strict=True)
    )


@pytest.mark.parametrize("n_steps", [1, 3])
def test_sb3_dqn_learns_identical_weights_with_frame_replay_buffer(n_steps):
    window = {"n_steps": n_steps, "gamma": 0.99} if n_steps > 1 else {}
    weights = []
    for settings in (
        {"n_steps": n_steps},
        {"replay_buffer_class": FrameReplayBuffer, "replay_buffer_kwargs": window},
    ):
        model = sb3.DQN(
            "MlpPolicy", FrameStackEnv(), buffer_size=20, learning_starts=5, seed=0, **settings
        ).learn(80)
        weights.append(get_weights(model))
    np.testing.assert_array_equal(*weights)

    model.save("model")
    model.save_replay_buffer("buffer")
    loaded = sb3.DQN.load("model", FrameStackEnv())
    loaded.load_replay_buffer("buffer")
    assert_same_samples(loaded.replay_buffer, model.replay_buffer, 0)


@pytest.mark.parametrize("zeros", [True, False])
@pytest.mark.parametrize("algorithm", [sb3.DQN, DQN])
def test_windows_end_at_time_limits_and_between_learn_calls(algorithm, zeros):
    window = {"n_steps": 2, "gamma": 0.5}
    settings = window if algorithm is DQN else {"replay_buffer_kwargs": window}
    model = algorithm(
        "MlpPolicy",
        FrameStackEnv(zeros=zeros),
        buffer_size=7,
        replay_buffer_class=FrameReplayBuffer,
        **settings,
    )
    # The frames are 1–4, 5–8, … 21–22, where the first learn stops, and then 23–26 and 27–28.
    batch = model.learn(16).learn(4).replay_buffer.sample(300)
    columns = (
        batch.observations[:, -1, 0, 0],
        batch.next_observations[:, -1, 0, 0],
        batch.discounts,
        batch.dones,
    )
    assert set(zip(*(column.ravel().tolist() for column in columns), strict=True)) == {
        (18, 20, 0.25, 0),
        (19, 20, 0.5, 0),
        (21, 22, 0.5, 0),
        (23, 25, 0.25, 0),
        (24, 26, 0.25, 0),
        (25, 26, 0.5, 0),
        (27, 28, 0.5, 0),
    }


def test_frame_replay_buffer_supports_continuous_actions_and_vec_normalize():
    def train_td3(**settings):
        env = FrameStackEnv(depth=1)
        env.action_space = spaces.Box(-1, 1, (2,))
        envs = VecNormalize(DummyVecEnv([lambda: env]))
        envs.observation_space = env.observation_space  # VecNormalize would call them floats.
        settings |= {"buffer_size": 20, "learning_starts": 5, "batch_size": 4, "policy_kwargs": LINEAR_POLICY}
        return get_weights(sb3.TD3("MlpPolicy", envs, seed=0, **settings).learn(10))

    np.testing.assert_array_equal(train_td3(replay_buffer_class=FrameReplayBuffer), train_td3())


def fill_with_noise(buffer, steps):
    images = np.random.default_rng(0).integers(256, size=(steps + 4, 84, 84), dtype=np.uint8)
    for t in range(steps):
        buffer.add(images[None, t : t + 4], images[None, t + 1 : t + 5], np.zeros(1), 0, False, [{}])


@pytest.mark.parametrize("compress", [True, False])
def test_each_step_stores_one_frame_and_overwritten_frames_are_freed(compress):
    tracemalloc.start()
    fill_with_noise(buffer := FrameReplayBuffer(500, ATARI_SPACE, ACTION_SPACE, compress=compress), 1500)
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 84 * 84 < used / buffer.size() < 7500


def test_oversized_buffer_raises_memory_error_with_the_sizes(monkeypatch):
    monkeypatch.setattr(frames, "get_available_memory", lambda: 5 * 10**8)
    message = r"buffer_size=100,000 needs {} 0.7 GB, at 7,\d+ bytes a transition, and 0.5 GB is available"
    with pytest.raises(MemoryError, match=message.format("at least")):
        FrameReplayBuffer(100_000, ATARI_SPACE, ACTION_SPACE, compress=False)
    buffer = FrameReplayBuffer(100_000, ATARI_SPACE, ACTION_SPACE)
    with pytest.raises(MemoryError, match=message.format("about another")):
        fill_with_noise(buffer, 300)
    assert buffer.size() == 1 + frames.ESTIMATE_TRANSITIONS
    with pytest.raises(MemoryError, match="buffer_size=1,000,000 needs"):
        DQN("MlpPolicy", FrameStackEnv(), replay_buffer_kwargs={"compress": False})


def test_invalid_frame_buffer_arguments_raise_value_error():
    for space, options, message in [
        (spaces.Box(0, 1, (4, 8, 8)), {}, "needs images"),
        (spaces.Box(0, 255, (84, 84, 4), np.uint8), {}, "channels first"),
        (ATARI_SPACE, {"n_steps": 3}, "expected the model's gamma"),
        (ATARI_SPACE, {"compress": "lz4"}, "True or False"),
    ]:
        with pytest.raises(ValueError, match=message):
            FrameReplayBuffer(10, space, ACTION_SPACE, **options)
    with pytest.raises(ValueError, match="only images"):
        DQN("MlpPolicy", CounterEnv(), replay_buffer_class=FrameReplayBuffer)
    with pytest.raises(ValueError, match="compress alone"):
        DQN(
            "MlpPolicy",
            FrameStackEnv(),
            replay_buffer_class=FrameReplayBuffer,
            replay_buffer_kwargs={"n_steps": 3},
        )


def test_dqn_stores_frames_by_default_and_copies_and_exports_them(monkeypatch):
    model = DQN(
        "MlpPolicy", FrameStackEnv(), buffer_size=50, n_steps=2, prioritized=True, learning_starts=5
    ).learn(20)
    assert model._replay.get_loaded().frames.compress
    assert_same_samples(copy.deepcopy(model).replay_buffer, model.replay_buffer, 0)
    assert type(model.to_sb3().replay_buffer) is NStepReplayBuffer
    monkeypatch.setattr(replay_store, "get_available_memory", lambda: 1000)
    exported = model.to_sb3().replay_buffer
    assert (type(exported), exported.n_steps) == (FrameReplayBuffer, 2)


def sample_frame_ids(buffer):
    batch = buffer.sample(200)
    images = torch.cat([batch.observations, batch.next_observations], 1)
    assert (images == images[..., :1, :1]).all()
    return set(map(tuple, images[..., 0, 0].tolist()))


def test_frame_fixtures_of_every_version_load():
    # FrameStackEnv's steps 5 to 8, in a buffer of four with windows of two.
    expected = {(5, 6, 7, 8), (6, 7, 7, 8), (0, 9, 10, 11), (9, 10, 10, 11)}
    for version in (1, 2):
        model = DQN.load(FIXTURES / f"frames-v{version}.zip", FrameStackEnv())
        assert sample_frame_ids(model.replay_buffer) == expected
        assert model.precision == ("float32" if version == 1 else "auto")
    model.learn(4).load_replay_buffer(FIXTURES / "replay-v2.zip")
    assert sample_frame_ids(model.replay_buffer) == expected
    sb3_model = sb3.DQN("MlpPolicy", FrameStackEnv(), buffer_size=4)
    sb3_model.load_replay_buffer(FIXTURES / "frame-buffer-v1.pkl")
    assert sample_frame_ids(sb3_model.replay_buffer) == expected


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("index", lambda index: index + 1, "frame index"),
        ("index", lambda index: index[1:], "frame index"),
        ("lengths", lambda lengths: lengths + 1, "frame lengths sum to"),
        ("data", lambda data: data[::-1].copy(), "does not decompress"),
    ],
)
def test_corrupt_frames_raise_and_leave_the_buffer_unchanged(name, corrupt, message):
    model = DQN("MlpPolicy", FrameStackEnv(), buffer_size=10).learn(8)
    state, before = model._replay.get_loaded().state_dict(), sample_frame_ids(model.replay_buffer)
    state["frames"][name] = corrupt(state["frames"][name])
    archive.write_archive(
        "bad", "rl_plugins replay", 2, {"observation_space": model.observation_space, "replay": state}
    )
    with pytest.raises(ModelFileError, match=message):
        model.load_replay_buffer("bad")
    assert sample_frame_ids(model.replay_buffer) == before
