"""The engine that runs a `Backend` in this process: start at `engine.py`."""
