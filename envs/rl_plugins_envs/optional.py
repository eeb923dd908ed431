"""Optional dependencies, and the error that says how to install each."""

import importlib.util

_INSTALL_EXTRA_HINT = 'in a clone of rl_plugins, run pip install ".[{}]"'
_OLDER_PYTHON_HINT = "Python 3.14, since {} has no build for 3.15 yet"
# For each feature: the modules that it imports, and the installation hint.
FEATURES = {
    "Atari": (
        ("ale_py", "cv2"),
        f"use {_OLDER_PYTHON_HINT.format('ale-py')}, and {_INSTALL_EXTRA_HINT.format('atari')}",
    ),
    "Minari": (
        ("minari",),
        f"use {_OLDER_PYTHON_HINT.format('h5py')}, and {_INSTALL_EXTRA_HINT.format('minari')}",
    ),
    "Ray": (("ray",), f"use {_OLDER_PYTHON_HINT.format('Ray')}, and {_INSTALL_EXTRA_HINT.format('ray')}"),
    "ONNX": (("onnx", "onnxscript"), _INSTALL_EXTRA_HINT.format("onnx")),
    "RL Zoo": (("rl_zoo3",), _INSTALL_EXTRA_HINT.format("zoo")),
    "MP4 video": (("imageio_ffmpeg",), f"write a .gif or, {_INSTALL_EXTRA_HINT.format('video')}"),
    "Frame storage": (
        ("lz4",),
        f"use {_OLDER_PYTHON_HINT.format('lz4')}, or compile it with pip install lz4",
    ),
}


def is_installed(feature: str) -> bool:
    """Return whether every module of `feature` can be found, without importing any."""
    return all(map(importlib.util.find_spec, FEATURES[feature][0]))


def require_feature(feature: str) -> None:
    """Raise ImportError with an installation hint unless `feature` is installed."""
    if not is_installed(feature):
        raise ImportError(f"{feature} is not installed: {FEATURES[feature][1]}")
