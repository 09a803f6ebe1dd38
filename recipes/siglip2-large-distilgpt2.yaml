# A larger encoder and a pretrained decoder. With its self-critical stage it takes hours on a CPU with bf16.
#   make recipe=siglip2-large-distilgpt2
description: Frozen SigLIP 2 large and DistilGPT2, on Stanford paragraphs.
extends: siglip2-paragraphs
encoder: google/siglip2-large-patch16-256@787800c8990e6f058423089178e718139608408c
decoder: distilbert/distilgpt2@2290a62682d06624634c1f46a6ad5be0f47f38aa
pool: 8

per_device_train_batch_size: 16
num_train_epochs: 4
learning_rate: 1.5e-4
new_layers_learning_rate: 4.0e-4
patch_dropout: 0.25
feature_dropout: 0.1
token_dropout: 0.1
