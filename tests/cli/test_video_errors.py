"""A video that cannot be recorded gives the cause and a remedy, and leaves no file."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

from probes import CounterEnv
from rl_plugins import A2C
from rl_plugins.cli import video
from rl_plugins.cli.main import main


def make_env_with_renderer(render):
    env = CounterEnv()
    env.render = render
    return env


def raise_opengl_error():
    raise OSError("gladLoadGL error")


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_eval_command_says_that_the_env_cannot_render(monkeypatch, capsys):
    monkeypatch.setitem(gym.registry, "Counter-v0", gym.envs.registration.EnvSpec("Counter-v0", CounterEnv))
    A2C("MlpPolicy", CounterEnv()).save("model.zip")
    assert main(["eval", "model.zip", "--env", "Counter-v0", "--video", "episode.gif"]) == 1
    error = capsys.readouterr().err
    assert '--video needs render_mode="rgb_array"' in error and "Omit --video" in error


def test_unrelated_constructor_error_is_not_blamed_on_rendering():
    with pytest.raises(TypeError, match="colour"):
        video.make_rendering_env(lambda **arguments: CounterEnv(colour=1))


@pytest.mark.parametrize(
    ("render", "message"),
    [
        (CounterEnv().render, "raised NotImplementedError. Omit --video"),
        (lambda: None, "returned NoneType"),
        (lambda: np.zeros((4, 4, 3)), r"returned float64 of shape \(4, 4, 3\)"),
        (lambda: np.zeros((3, 8, 8), np.uint8), r"returned uint8 of shape \(3, 8, 8\)"),
    ],
)
def test_render_failure_is_described(render, message):
    with pytest.raises(ValueError, match=message):
        video.record_video(Path("episode.gif"), make_env_with_renderer(render), iter([None]))
    assert not list(Path().iterdir())


def test_mujoco_failure_names_the_headless_backends():
    env = make_env_with_renderer(raise_opengl_error)
    env.mujoco_renderer = None
    with pytest.raises(ValueError, match=r"OSError: gladLoadGL error.*MUJOCO_GL=egl"):
        video.record_video(Path("episode.gif"), env, iter([None]))


def test_episode_runs_to_its_end_beyond_the_gif_frame_limit(monkeypatch):
    monkeypatch.setattr(video, "MAX_GIF_FRAMES", 2)
    shades, steps = iter(range(0, 250, 50)), iter([None] * 5)
    env = make_env_with_renderer(lambda: np.full((4, 4, 3), next(shades), np.uint8))
    video.record_video(Path("episode.gif"), env, steps)
    with Image.open("episode.gif") as image:
        assert (image.n_frames, list(steps)) == (2, [])
