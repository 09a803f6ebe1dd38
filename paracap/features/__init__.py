"""Batches of model inputs, and the feature cache."""
