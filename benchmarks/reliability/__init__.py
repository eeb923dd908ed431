"""Benchmarks of shutdown, memory growth and the accuracy of findings."""
