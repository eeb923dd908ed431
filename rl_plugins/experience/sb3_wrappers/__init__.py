"""Faster equivalents of SB3's VecEnv wrappers, and VecNormalize's saved state."""
