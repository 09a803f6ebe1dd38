"""Locating and loading the files of any model."""
