#   make recipe=resnet-transformer data=FLICKR8K_FOLDER
description: Frozen ResNet-50 and a transformer decoder trained from scratch on Flickr8k.
extends: siglip-transformer
encoder: microsoft/resnet-50@34c2154c194f829b11125337b98c8f5f9965ff19
image_size: 224  # The whole photo; the checkpoint's own preprocessing crops to the centre.

weight_decay: 0.6
patch_dropout: 0.25
feature_dropout: 0.5
token_dropout: 0.1

expected: {bleu4: 23.1, meteor: 21.5, cider: 58.9}
tolerance: 3
