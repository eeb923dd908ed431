"""Preprocessing of Atari games. The public API is in rl_plugins.atari."""
