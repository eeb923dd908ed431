"""Reinforcement-learning plugins for Gymnasium and Stable-Baselines3.

Importing the package registers its envs. __init__.pyi lists the public names. Each is imported on first
use, so torch and numba are loaded only when they are needed.
"""

import lazy_loader

import rl_plugins_envs  # noqa: F401

__version__ = "0.8.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
