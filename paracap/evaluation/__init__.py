"""Evaluating a model on a split, comparing systems, sweeping decoding settings and auditing data."""
