"""Atari envs for SB3, Gymnasium and our agents. The preprocessing is in rl_plugins_envs.atari."""
