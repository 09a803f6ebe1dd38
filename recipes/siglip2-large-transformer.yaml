# The best Flickr8k scores, with its self-critical stage. Encoding takes about four times as long as with SigLIP.
#   make recipe=siglip2-large-transformer data=FLICKR8K_FOLDER
description: siglip-transformer with SigLIP 2 large as its encoder.
extends: siglip-transformer
encoder: google/siglip2-large-patch16-256@787800c8990e6f058423089178e718139608408c

expected: {bleu4: 36.4, meteor: 28.25, cider: 99.0}
tolerance: 3
