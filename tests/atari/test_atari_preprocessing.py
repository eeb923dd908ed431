"""The preprocessing of a single Atari env, compared with Gymnasium's and run on a fake emulator."""

import copy
import itertools
import warnings

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from probes import read_monitor_episodes, require_feature
from rl_plugins import A2C, DQN, AtariWrapper, make_atari
from rl_plugins_envs import optional
from rl_plugins_envs.atari import games

require_feature("Atari")
from ale_py import AtariEnv

NO_START_ACTIONS = {"noop_max": 0, "fire": False}
GAMES = "Pong Breakout SpaceInvaders Seaquest MsPacman Qbert BeamRider Enduro Asteroids Carnival".split()  # noqa: SIM905


class FakeEmulator:
    """A fake emulator. Frame t is filled with t, and each life has one reward of 7."""

    def __init__(self, frames_per_life, lives, shows_lives):
        self.frames_per_life, self.life_count, self.shows_lives, self.t, self.game_count = (
            frames_per_life,
            lives,
            shows_lives,
            0,
            0,
        )
        self.getEpisodeFrameNumber = self.getFrameNumber = lambda: self.t
        self.getScreenDims, self.getScreenRGB = lambda: (210, 160), lambda: np.zeros((210, 160, 3), np.uint8)
        self.setInt = self.getInt = self.loadROM = self.game_truncated = lambda *_: False

    def reset_game(self):
        self.t, self.game_count = 0, self.game_count + 1

    def act(self, *_):
        self.t += 1
        return 7 * (self.t % self.frames_per_life == self.frames_per_life - 1)

    def game_over(self, with_truncation=True):
        return self.t >= self.frames_per_life * self.life_count

    def lives(self):
        return self.shows_lives * (self.life_count - self.t // self.frames_per_life)

    def getScreenGrayscale(self, out):
        out.fill(self.t)


def make_fake_env(frames_per_life, lives=1, shows_lives=True, inner_wrapper=None, **options):
    env = AtariEnv("pong")
    env.ale = FakeEmulator(frames_per_life, lives, shows_lives)
    return AtariWrapper(inner_wrapper(env) if inner_wrapper else env, **NO_START_ACTIONS | options)


def run_episode(env, action=0):
    steps = [env.step(action)]
    while not any(steps[-1][2:4]):
        steps.append(env.step(action))
    return steps


def assert_same_rollout(actual_env, reference, steps, convert=lambda obs: obs):
    """Assert that both envs give the same results for random actions. Return the number of ended games."""
    rng, game_count, previous = np.random.default_rng(0), 0, None
    np.testing.assert_array_equal(actual_env.reset(seed=1)[0], convert(reference.reset(seed=1)[0]))
    for action in rng.integers(actual_env.action_space.n, size=steps):
        (obs, *rest, info), (expected, *expected_rest, expected_info) = (
            actual_env.step(action),
            reference.step(action),
        )
        assert rest == expected_rest
        assert info.items() >= expected_info.items()
        if any(rest[1:]):
            # Gymnasium does not read a game's last screen, and we do. The older frames are the same.
            depth = len(obs) // actual_env.options.frame_stack
            assert np.array_equal(obs[:-depth], previous[depth:])
            obs, expected, game_count = actual_env.reset()[0], reference.reset()[0], game_count + 1
        assert np.array_equal(obs, convert(expected))
        previous = obs
    return game_count


def make_gymnasium_pipeline(game, padding="zero", settings=None, **options):
    env = gym.make(f"ALE/{game}-v5", frameskip=1, **settings or {})
    return FrameStackObservation(AtariPreprocessing(env, **options), 4, padding_type=padding)


@pytest.mark.slow
@pytest.mark.parametrize("game", GAMES)
def test_preprocessing_matches_gymnasium(game, thorough):
    frames = 6001 if thorough else 1201
    actual_env = make_atari(f"ALE/{game}-v5", evaluation=True, fire=False, max_frames=frames)
    reference = make_gymnasium_pipeline(game, settings={"max_num_frames_per_episode": frames})
    assert assert_same_rollout(actual_env, reference, frames // 3) > 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [(84, 84), (64, 64), (105, 80), (210, 160), (420, 100), (42, 200)])
@pytest.mark.parametrize("grayscale", [True, False])
def test_preprocessing_matches_gymnasium_for_other_sizes_and_rgb(size, grayscale):
    options = {"screen_size": size, "grayscale": grayscale, "padding": "reset", "frame_skip": 3}
    actual_env = make_atari("ALE/Seaquest-v5", evaluation=True, fire=False, **options)
    reference = make_gymnasium_pipeline(
        "Seaquest", "reset", screen_size=size[::-1], grayscale_obs=grayscale, frame_skip=3
    )
    channels_first = np.asarray if grayscale else lambda obs: obs.transpose(0, 3, 1, 2).reshape(12, *size)
    assert_same_rollout(actual_env, reference, 60, channels_first)


def test_observation_is_last_screen_without_max_pool():
    env = make_atari("Asteroids", max_pool=False, screen_size=(210, 160), frame_stack=1)
    env.reset(seed=0)
    assert all(np.array_equal(env.step(1)[0][0], env.unwrapped.ale.getScreenGrayscale()) for _ in range(20))


def test_every_single_player_game_resets_and_steps(thorough):
    ids = [name for name in gym.registry if name.startswith("ALE/")]
    assert len(ids) >= 100
    for name in ids if thorough else ids[::5]:
        env = make_atari(name)
        assert env.reset()[0] in env.observation_space
        assert any(env.step(env.action_space.n - 1)[0][-1].any() for _ in range(100)), name  # not black


@pytest.mark.parametrize(
    ("name", "sticky"),
    [
        ("Pong", 0),
        (" pong", 0),
        ("ms_pacman", 0),
        ("Ms. Pac-Man", 0),
        ("ALE/Pong-v5", 0.25),
        ("PongNoFrameskip-v4", 0),
        ("PongNoFrameskip-v0", 0.25),
        ("Pong-v4", 0),
    ],
)
def test_each_game_name_skips_four_frames_and_keeps_sticky_probability(name, sticky):
    envs = [make_atari(name)]
    if name in gym.registry:
        envs += [AtariWrapper(gym.make(name)), AtariWrapper(Monitor(gym.make(name)))]
    for env in envs:
        before = env.reset(seed=0)[1]["frame_number"]
        assert env.step(0)[4]["frame_number"] - before == 4
        assert env.unwrapped.ale.getFloat("repeat_action_probability") == sticky


def test_protocols_set_options_and_keywords_override_them():
    sticky = make_atari("Breakout", protocol="sticky")
    assert sticky.reset(seed=0)[1]["episode_frame_number"] == 0
    assert sticky.unwrapped.ale.getFloat("repeat_action_probability") == 0.25
    assert run_episode(sticky, 1)[-1][4]["lives"] == 0
    assert make_atari("ALE/Pong-v5", protocol="dqn").unwrapped.ale.getFloat("repeat_action_probability") == 0
    options = make_atari("Pong", protocol="sticky", evaluation=True, sticky=0.5, clip_reward=True).options
    assert (options.sticky, options.clip_reward, options.end_on_life_loss) == (0.5, True, False)


def test_wrapper_configures_emulator_like_make_atari():
    options = {"sticky": 0.5, "max_frames": 300}
    envs = AtariWrapper(gym.make("PongNoFrameskip-v4"), **options), make_atari("Pong", **options)
    final_observations = []
    for env in envs:
        env.reset(seed=0)
        for t in range(50):
            env.step(2 + t % 2)
        obs, _, *flags, info = run_episode(env)[-1]
        assert (flags, info["episode_frame_number"]) == ([False, True], 300)
        final_observations.append(obs)
    np.testing.assert_array_equal(*final_observations)


@pytest.mark.parametrize("inner_wrapper", [None, Monitor])
@pytest.mark.parametrize("last_frame", [2, 4, 5, 6])
def test_final_observation_contains_last_frame(last_frame, inner_wrapper):
    env = make_fake_env(last_frame, inner_wrapper=inner_wrapper)
    env.reset()
    assert np.unique(run_episode(env)[-1][0][-1]).tolist() == [last_frame]


@pytest.mark.parametrize("inner_wrapper", [None, Monitor])
def test_episodes_are_clipped_lives_and_statistics_cover_whole_game(inner_wrapper):
    env, lives = make_fake_env(8, lives=3, inner_wrapper=inner_wrapper), []
    for _ in range(3):
        env.reset()
        lives.append(run_episode(env))
    assert [[step[1] for step in life] for life in lives] == [[0, 1]] * 3
    assert [life[-1][4].get("episode", {}).get("r") for life in lives] == [None, None, 21]
    assert (env.unwrapped.ale.game_count, env.get_episode_rewards()) == (1, [21])


def make_three_life_env():
    return make_fake_env(8, lives=3, screen_size=36)


ENV_FACTORIES = {
    "bare": make_three_life_env,
    "Monitor": lambda: Monitor(make_three_life_env()),
    "make_vec_env": lambda: make_vec_env(make_three_life_env, 2),
    "VecMonitor": lambda: VecMonitor(DummyVecEnv([make_three_life_env])),
    "vector env": lambda: gym.vector.SyncVectorEnv([make_three_life_env] * 2),
}


@pytest.mark.filterwarnings("ignore:.*already wrapped with a `Monitor`")
@pytest.mark.parametrize(
    ("algorithm", "factory_name"),
    [
        *itertools.product([DQN, A2C], ENV_FACTORIES),
        *itertools.product([sb3.DQN, sb3.A2C], list(ENV_FACTORIES)[:-1]),
    ],
)
def test_logs_and_evaluation_report_whole_games_under_any_wrapper(algorithm, factory_name):
    settings = {"buffer_size": 50} if algorithm in (DQN, sb3.DQN) else {}
    model = algorithm("CnnPolicy", ENV_FACTORIES[factory_name](), **settings).learn(30)
    assert {(game["r"], game["l"]) for game in model.ep_info_buffer} == {(21, 6)}
    assert evaluate_policy(model, model.get_env(), 2) == (21, 0)


def test_game_without_life_counter_terminates_only_at_game_over():
    env = make_fake_env(8, lives=5, shows_lives=False)
    env.reset()
    assert len(run_episode(env)) == 10


def test_game_over_during_fire_after_life_loss_reports_score():
    env = make_fake_env(4, lives=3, fire=True)
    env.reset()
    assert env.step(0)[4]["episode"]["r"] == 21


@pytest.mark.parametrize("options", [{"noop_max": 30}, {"fire": True}])
def test_game_over_during_reset_restarts_game(options):
    env = make_fake_env(2, **options)
    for seed in range(5):
        obs, _ = env.reset(seed=seed)
        assert not env.unwrapped.ale.game_over()
        assert obs[-1].max() == env.unwrapped.ale.t


@pytest.mark.parametrize("more_steps", [0, 5])
def test_a_seeded_reset_always_starts_a_new_game(more_steps):
    def record_start(env):
        return [env.reset(seed=3)[0], *(env.step(t % 4)[0] for t in range(40) if env._is_episode_running)]

    env = make_atari("ALE/Breakout-v5")
    env.reset(seed=0)
    assert run_episode(env)[-1][4]["lives"] == 4
    if more_steps:
        assert env.reset()[1]["lives"] == 4
        for _ in range(more_steps):
            env.step(2)
    np.testing.assert_array_equal(record_start(env), record_start(make_atari("ALE/Breakout-v5")))


def test_a_reset_in_the_middle_of_a_life_starts_a_new_game():
    env = make_fake_env(8, lives=3)
    env.reset()
    run_episode(env)
    env.reset()
    assert env.reset()[1]["lives"] == 3


def test_breakout_terminates_with_policy_that_never_fires():
    env = make_atari("Breakout", evaluation=True)
    env.reset(seed=0)
    steps = run_episode(env)
    assert (steps[-1][2], steps[-1][4]["lives"]) == (True, 0)
    assert len(steps) < 500


def test_inner_monitor_records_every_frame_and_unclipped_score():
    env = AtariWrapper(Monitor(gym.make("SpaceInvadersNoFrameskip-v4"), "log"), end_on_life_loss=False)
    env.reset(seed=0)
    steps = run_episode(env, 1)
    ((score, length),) = read_monitor_episodes("log.monitor.csv")
    assert length == steps[-1][4]["episode_frame_number"]
    assert score == env.get_episode_rewards()[0] > sum(step[1] for step in steps) > 0


def test_render_returns_rgb_screen():
    env = make_atari("Pong")
    env.reset()
    assert env.render().shape == (210, 160, 3)
    assert np.ptp(env.render(), axis=2).any()


def test_atari_env_passes_gymnasium_checker_and_can_be_copied():
    env = make_atari("Pong", frame_stack=2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of any wrapper.
        check_env(env, skip_render_check=True)
    first = env.reset(seed=0)[0]
    for other in (copy.deepcopy(env), gym.make(env.spec)):
        assert other.unwrapped.ale is not env.unwrapped.ale
        np.testing.assert_array_equal(other.reset(seed=0)[0], first)


@pytest.mark.parametrize("action", [-1, 6, 1.0, None, np.array([1, 2])])
def test_atari_env_rejects_invalid_action(action):
    env = make_atari("Pong")
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset()
    with pytest.raises(ValueError, match="an integer from 0 to 5"):
        env.step(action)


@pytest.mark.parametrize(
    ("game", "options", "message"),
    [
        ("Brakout", {}, "Did you mean 'Breakout'"),
        ("ALE/Pong-v4", {}, "Did you mean 'ALE/Pong-v5'"),
        ("CartPole-v1", {}, "no single-player game"),
        (5, {}, "a name or an id"),
        ("Pong", {"frameskip": 4}, "frameskip is not an Atari option"),
        ("Pong", {"protocol": "nature"}, "protocol must be one of"),
        ("Pong", {"sticky": True}, "a probability"),
        ("Pong", {"frame_stack": 0}, "frame_stack must be"),
        ("Pong", {"screen_size": (84, 84, 1)}, "screen_size must be"),
        ("Pong", {"fire": "no"}, "True or False"),
        ("Pong", {"mode": 99}, "cannot make Pong"),
    ],
)
def test_make_atari_error_names_invalid_argument(game, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_atari(game, **options)


def test_atari_wrapper_rejects_unsupported_envs():
    for env, message in [
        (gym.make("CartPole-v1"), "needs an env of ale-py"),
        (make_atari("Pong"), "AtariWrapper must go outside it"),
        (gym.make("ALE/Pong-v5", obs_type="ram"), "observes only the screen"),
        (gym.make("ALE/Pong-v5", continuous=True), "Discrete actions"),
    ]:
        with pytest.raises(ValueError, match=message):
            AtariWrapper(env)
    with pytest.raises(ValueError, match="skips frames already"):
        AtariWrapper(atari_wrappers.MaxAndSkipEnv(gym.make("PongNoFrameskip-v4"))).reset()


def test_is_game_distinguishes_atari_names_from_other_ids(monkeypatch):
    assert all(map(games.is_game, ["Pong", "space_invaders", "Brakout", "ALE/Pong-v5", "Pong-v4"]))
    others = ["CartPole-v1", "CartPole", "Cartpol-v1", "Blackjack", "Mine-v0", "ale_py:ALE/Pong-v5"]
    assert not any(map(games.is_game, others))

    monkeypatch.setattr(optional, "is_installed", lambda feature: False)
    assert not any(map(games.is_game, others))
    with pytest.raises(ImportError, match=r'pip install "\.\[atari\]"'):
        DQN("CnnPolicy", "Pong")
