"""`paracap serve`: captions over HTTP."""
