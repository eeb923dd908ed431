"""Envs whose dynamics are plain functions that numba can compile."""
