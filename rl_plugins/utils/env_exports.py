"""Re-exports of rl_plugins_envs for __init__.pyi, in which lazy-loader accepts only relative imports."""

from rl_plugins_envs import *  # noqa: F403
