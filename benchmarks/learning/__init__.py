"""Benchmarks of the scores that the agents reach."""
