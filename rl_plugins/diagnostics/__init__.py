"""Callbacks and functions that show a critic's predictions and their errors."""
