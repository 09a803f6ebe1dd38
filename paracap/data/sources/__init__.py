"""Recognising a data source, and reading it as a corpus."""

from paracap.data.sources.recognition import open_corpus

__all__ = ["open_corpus"]
