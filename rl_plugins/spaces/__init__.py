"""The array layouts of observations and actions."""
