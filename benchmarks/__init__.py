"""Both sides of the speed comparison: paracap, and the stock transformers stack."""
