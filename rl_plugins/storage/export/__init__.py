"""Exporting a model to ONNX or to Stable-Baselines3."""
