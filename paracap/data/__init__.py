"""Data sources, image decoding and batch order, independent of any model."""
