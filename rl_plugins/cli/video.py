"""Recording an env's rendered frames as a GIF or an MP4 file."""

import io
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
from PIL import Image

from rl_plugins.cli.paths import validate_new_path
from rl_plugins.storage.atomic import open_atomic
from rl_plugins_envs import optional

# Pillow keeps all of a GIF's frames in memory.
MAX_GIF_FRAMES = 2000
RENDER_ADVICE = (
    'Omit --video, or let the env accept render_mode="rgb_array", list that mode in '
    'metadata["render_modes"], and return a uint8 array of shape (height, width, 3) from render()'
)
OPENGL_ADVICE = (
    "MuJoCo renders with OpenGL. On Linux without a display, set MUJOCO_GL=egl (with the package libegl1) "
    "or MUJOCO_GL=osmesa (with libosmesa6), or run the command under xvfb-run"
)


def validate_video_path(path: Path) -> None:
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"--video must end in .gif or .mp4, not {path.name!r}")
    validate_new_path(path, "--video")
    if path.suffix.lower() == ".mp4":
        optional.require_feature("MP4 video")


def make_rendering_env(make_env: Callable[..., gym.Env]) -> gym.Env:
    """Call `make_env` with the render mode that a video needs."""
    try:
        return make_env(render_mode="rgb_array")
    except (TypeError, ValueError, AssertionError) as error:
        make_env().close()  # An error that has nothing to do with render_mode is raised as it is.
        raise ValueError(
            f'--video needs render_mode="rgb_array", which the env refused: {error}. {RENDER_ADVICE}'
        ) from error


def record_video(path: Path, env: gym.Env, steps: Iterator[None]) -> None:
    """Render `env` after each item of `steps`, and exhaust `steps` even if the video cannot hold them all."""
    frames, fps = (_render_frame(env) for _ in steps), env.metadata.get("render_fps") or 30
    first_frame = next(frames)
    with open_atomic(path) as file:
        file.write(
            _encode_gif(first_frame, frames, fps)
            if path.suffix.lower() == ".gif"
            else _encode_mp4(first_frame, frames, fps)
        )
    for _ in steps:
        pass


def _render_frame(env: gym.Env) -> np.ndarray:
    try:
        frame: object = env.render()
    except gym.error.DependencyNotInstalled:  # Its message names the package.
        raise
    except Exception as error:  # Each renderer has exception classes of its own.
        uses_mujoco = hasattr(env.unwrapped, "mujoco_renderer")
        cause = f"{type(error).__name__}: {error}".rstrip(":. ")
        raise ValueError(
            f"--video failed, because the env's render() raised {cause}. "
            f"{OPENGL_ADVICE if uses_mujoco else RENDER_ADVICE}"
        ) from error
    if isinstance(frame, np.ndarray):
        if frame.dtype == np.uint8 and frame.ndim == 3 and frame.shape[2] in (3, 4):
            return frame
        actual = f"{frame.dtype} of shape {frame.shape}"
    else:
        actual = type(frame).__name__
    raise ValueError(f"--video failed, because the env's render() returned {actual}. {RENDER_ADVICE}")


def _encode_gif(first_frame: np.ndarray, other_frames: Iterator[np.ndarray], fps: float) -> bytes:
    images = map(Image.fromarray, itertools.islice(other_frames, MAX_GIF_FRAMES - 1))
    encoded = io.BytesIO()
    # Viewers replace a frame duration below 20 ms by a much longer one.
    Image.fromarray(first_frame).save(
        encoded, "GIF", save_all=True, append_images=images, duration=max(1000 / fps, 20), loop=0
    )
    if next(other_frames, None) is not None:
        print(f"The GIF holds the first {MAX_GIF_FRAMES:,} frames; an .mp4 would hold them all")
    return encoded.getvalue()


def _encode_mp4(first_frame: np.ndarray, other_frames: Iterator[np.ndarray], fps: float) -> bytes:
    import imageio.v2 as imageio

    with tempfile.TemporaryDirectory() as directory:
        temp_path = Path(directory, "video.mp4")
        with imageio.get_writer(temp_path, fps=fps, macro_block_size=2) as writer:
            for frame in itertools.chain([first_frame], other_frames):
                writer.append_data(frame)
        return temp_path.read_bytes()
