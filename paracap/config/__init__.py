"""The typed settings and how they load. Imports no torch."""
