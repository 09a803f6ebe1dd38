# Run siglip2-large-transformer on the same data first.
description: The self-critical second stage for siglip2-large-transformer.
extends: siglip-transformer-scst
start_from: siglip2-large-transformer
self_critical_samples: 10  # On validation, 5 come within a point of CIDEr-D, in two thirds of the time.

expected: {bleu4: 38.15, meteor: 28.65, cider: 108.5}
tolerance: 3
