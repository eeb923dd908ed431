"""Policies that stock Stable-Baselines3 accepts. Its files name them by module path, so these do not move."""
