"""Collecting transitions from any supported env, and the buffers that store them."""
