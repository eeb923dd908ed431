"""The rl-plugins command."""
