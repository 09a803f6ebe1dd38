"""Text metrics. No module here imports torch; the entry point is `scoring.score`."""
