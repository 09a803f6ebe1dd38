# As quick as siglip-transformer, and a little better after its self-critical stage.
#   make recipe=siglip2-transformer data=FLICKR8K_FOLDER
description: siglip-transformer with SigLIP 2 as its encoder.
extends: siglip-transformer
encoder: google/siglip2-base-patch16-224@75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2

expected: {bleu4: 32.5, meteor: 26.5, cider: 88.7}
tolerance: 3
