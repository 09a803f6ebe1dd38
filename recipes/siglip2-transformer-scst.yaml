# Run siglip2-transformer on the same data first.
description: The self-critical second stage for siglip2-transformer.
extends: siglip-transformer-scst
start_from: siglip2-transformer

expected: {bleu4: 35.7, meteor: 27.3, cider: 99.8}
tolerance: 3
