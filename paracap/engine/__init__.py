"""Inference as an engine of requests: start at `protocol.py`."""
