"""Inference with a saved model: the Python API and batch caption jobs."""
