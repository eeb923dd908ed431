"""Collectors, which step an env and produce validated transitions."""
