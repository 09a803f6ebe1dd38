"""Summaries, reports and plots, and in `hub/` model cards and publishing."""
