"""Atari envs in several processes, as an SB3 VecEnv and as a Gymnasium vector env."""

import contextlib
import json
import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from PIL import Image
from sb3_contrib import QRDQN
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from probes import read_monitor_episodes, require_feature, run_python
from rl_plugins import (
    A2C,
    A3C,
    DQN,
    AtariVectorEnv,
    FrameReplayBuffer,
    WorkerError,
    make_atari,
    make_atari_vec,
)
from rl_plugins.cli.main import main

require_feature("Atari")
SHORT_GAME_OPTIONS = {"max_frames": 500, "screen_size": 36}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def space_invaders_envs():
    with contextlib.closing(
        make_atari_vec("SpaceInvaders", 2, 0, n_workers=2, screen_size=36, max_frames=600)
    ) as envs:
        yield envs


def assert_nested_equal(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected.keys() - {"t"}:
            assert_nested_equal(actual[key], expected[key])
    elif isinstance(expected, list | tuple) or getattr(expected, "dtype", None) == np.dtype(object):
        for pair in zip(actual, expected, strict=True):
            assert_nested_equal(*pair)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("n_workers", [1, 2])
def test_vec_env_matches_dummy_vec_env(n_workers):
    actual = make_atari_vec(
        "ALE/Breakout-v5", 3, 7, n_workers=n_workers, monitor_dir="logs/run", **SHORT_GAME_OPTIONS
    )
    expected = DummyVecEnv([lambda: make_atari("ALE/Breakout-v5", **SHORT_GAME_OPTIONS)] * 3)
    expected.seed(7)
    assert_nested_equal(actual.reset(), expected.reset())
    actions = np.random.default_rng(0).integers(4, size=(300, 3))
    step_results = [actual.step(row) for row in actions]  # compared later, to detect reused arrays
    assert_nested_equal(step_results, [expected.step(row) for row in actions])
    assert_nested_equal(actual.reset_infos, expected.reset_infos)
    actual.close()

    final_infos = [info for *_, dones, infos in step_results for info in np.array(infos)[dones]]
    assert {("episode" in info, info["TimeLimit.truncated"]) for info in final_infos} >= {
        (False, False),
        (True, True),
    }
    assert [score for score, _ in read_monitor_episodes("logs/run/monitor.csv")] == [
        info["episode"]["r"] for info in final_infos if "episode" in info
    ]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_env_matches_sync_vector_env(mode):
    actual = AtariVectorEnv("Breakout", 3, n_workers=2, autoreset_mode=mode, **SHORT_GAME_OPTIONS)
    expected = SyncVectorEnv([lambda: make_atari("Breakout", **SHORT_GAME_OPTIONS)] * 3, autoreset_mode=mode)
    assert (actual.observation_space, actual.action_space) == (
        expected.observation_space,
        expected.action_space,
    )
    assert_nested_equal(actual.reset(seed=5), expected.reset(seed=5))
    for actions in np.random.default_rng(0).integers(4, size=(200, 3)):
        assert_nested_equal(step := actual.step(actions), expected.step(actions))
        if mode is AutoresetMode.DISABLED and (ended := step[2] | step[3]).any():
            with pytest.raises(gym.error.ResetNeeded):
                actual.step(actions)
            assert_nested_equal(*(envs.reset(options={"reset_mask": ended}) for envs in (actual, expected)))
    assert_nested_equal(actual.render(), expected.render())
    actual.close()


def test_full_reset_after_life_loss_starts_new_games():
    envs = AtariVectorEnv("Breakout")
    envs.reset(seed=0)
    while not envs.step([0])[2].any():
        pass
    assert envs.reset()[1]["lives"] == 5


def test_noop_counts_are_seeded_and_vary_across_envs_and_resets():
    def record_start_frames():
        with contextlib.closing(make_atari_vec("Pong", 4, seed=0, n_workers=1)) as envs:
            return np.array(
                [(envs.reset(), [i["episode_frame_number"] for i in envs.reset_infos])[1] for _ in range(10)]
            )

    frames = record_start_frames()
    np.testing.assert_array_equal(frames, record_start_frames())
    assert np.ptp(frames, axis=0).all()
    assert np.ptp(frames, axis=1).all()


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (sb3.DQN, {"replay_buffer_class": FrameReplayBuffer, "learning_starts": 300}),
        (QRDQN, {"replay_buffer_class": FrameReplayBuffer, "learning_starts": 300}),
        (sb3.PPO, {"n_steps": 160, "n_epochs": 1}),
        (DQN, {"learning_starts": 300}),
        (A2C, {"n_steps": 40}),
    ],
)
def test_agents_train_on_vec_env_and_log_unclipped_scores(space_invaders_envs, algorithm, settings):
    model = algorithm("CnnPolicy", space_invaders_envs, seed=0, **settings).learn(320)
    scores = [game["r"] for game in model.ep_info_buffer]
    scores += evaluate_policy(
        model, space_invaders_envs, 2, deterministic=False, return_episode_rewards=True
    )[0]
    assert len(scores) == 4
    assert max(scores) >= 10
    assert all(score % 5 == 0 for score in scores)


@pytest.mark.filterwarnings("ignore:.*already wrapped with a `Monitor`")
def test_outer_vec_monitor_does_not_change_scores(space_invaders_envs):
    model, evaluations = A2C("CnnPolicy", space_invaders_envs, seed=0), []
    for envs in (space_invaders_envs, VecMonitor(space_invaders_envs)):
        model.set_random_seed(0)
        evaluations.append(evaluate_policy(model, envs, 2, deterministic=False, return_episode_rewards=True))
    assert evaluations[0] == evaluations[1]
    assert max(evaluations[0][0]) >= 10


def test_vec_env_forwards_attributes_methods_and_render_to_workers(space_invaders_envs):
    space_invaders_envs.reset()
    space_invaders_envs.set_attr("note", 3, indices=[1])
    assert space_invaders_envs.get_attr("note", -1) == [3]
    with pytest.raises(AttributeError, match="missing"):
        space_invaders_envs.get_attr("missing", 1)
    assert space_invaders_envs.env_method("get_action_meanings")[1][:2] == ["NOOP", "FIRE"]
    assert space_invaders_envs.render().shape == (420, 160, 3)


@pytest.mark.parametrize("actions", [[0, 6], [-1, 0], [0.5, 0], [0], [[0], [0]]])
def test_invalid_action_raises_before_any_env_steps(space_invaders_envs, actions):
    space_invaders_envs.reset()
    before = [info["frame_number"] for info in space_invaders_envs.reset_infos]
    with pytest.raises(ValueError, match="action"):
        space_invaders_envs.step(np.array(actions))
    assert [info["frame_number"] - 4 for info in space_invaders_envs.step(np.array([0, 0]))[3]] == before


def test_unpaired_step_wait_raises_and_unpaired_step_async_allows_reset(space_invaders_envs):
    space_invaders_envs.reset()
    with pytest.raises(ValueError, match="without a preceding step_async"):
        space_invaders_envs.step_wait()
    space_invaders_envs.step_async(np.array([0, 0]))
    assert not space_invaders_envs.reset()[:, :3].any()


def test_step_before_reset_raises_and_leaves_envs_usable():
    with contextlib.closing(make_atari_vec("Pong", 2, n_workers=2)) as envs:
        with pytest.raises(gym.error.ResetNeeded):
            envs.step(np.array([0, 0]))
        assert envs.reset().any()


def test_torch_threads_resume_after_step(space_invaders_envs):
    space_invaders_envs.reset()
    torch.set_num_threads(2)
    try:
        for _ in range(3):
            assert torch.ones(10**6).sum() == 10**6
            space_invaders_envs.step(np.array([0, 0]))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_killed_worker_raises_in_every_later_call():
    envs = make_atari_vec("Pong", 2, n_workers=2)
    envs.reset()
    os.kill(envs._pool._workers._processes[0].pid, signal.SIGKILL)
    for call in (lambda: envs.step(np.array([0, 0])), envs.reset):
        with pytest.raises(WorkerError, match="killed by signal 9"):
            call()
    envs.close()


def test_workers_need_no_main_guard_or_close_and_do_not_import_torch():
    code = """
import rl_plugins
envs = rl_plugins.make_atari_vec("Pong", 2, n_workers=2)
envs.reset()
pid = envs._pool._workers._processes[0].pid
print(pid, envs.env_method("has_wrapper_attr", "ale", indices=[1]))
print(any("libtorch" in part.path for part in __import__("psutil").Process(pid).memory_maps()))
"""
    pid, *rest = run_python(code).split()
    assert rest == ["[True]", "False"]
    assert not psutil.pid_exists(int(pid))


@pytest.mark.parametrize("algorithm", [DQN, A2C, A3C])
def test_presets_train_any_game_on_image_route(algorithm):
    model = algorithm.tuned(
        "ALE/Qbert-v5", n_envs=2, timesteps=20, **{"n_workers": 1} if algorithm is A3C else {}
    )
    with contextlib.closing(model.get_env()):
        assert (model.learn().num_timesteps, model.n_envs, model.route) == (20, 2, "image")
    with pytest.raises(ValueError, match="n_envs is for an Atari game"):
        algorithm.tuned("CartPole-v1", n_envs=2)


def test_cli_trains_resumes_and_evaluates_atari_game(capsys):
    train = "train dqn breakout --out run --steps 200 --n-envs 2 --set learning_starts=150"
    assert main([*train.split(), "--env-arg", "max_frames=900", "end_on_life_loss=true"]) == 0
    assert main(["train", "--resume", "run", "--steps", "220"]) == 0
    assert json.loads(Path("run/run.json").read_text())["n_envs"] == 2
    assert main(["eval", "run", "--episodes", "1", "--video", "game.gif"]) == 0
    assert float(capsys.readouterr().out.split("mean length ")[1].split(")")[0]) > 100  # five lives
    assert main(["eval", "run", "--env-arg", "clip_reward=true"]) == 1
    assert Image.open("game.gif").size == (160, 210)
    assert main(["train", "dqn", "Pnog"]) == main(["train", "dqn", "Pong", "--env-arg", "skip=2"]) == 1
