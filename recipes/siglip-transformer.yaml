# For people with no GPU. Each photo is encoded once, into 0.6 MB of cache; then only a small decoder trains.
#   make recipe=siglip-transformer data=FLICKR8K_FOLDER
description: Frozen SigLIP with cached features and a small transformer decoder, on Flickr8k.
encoder: google/siglip-base-patch16-224@7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed
decoder: new:gpt2  # On 6,000 photos a wider or deeper one scores no better.
decoder_config: {n_layer: 2, n_embd: 256, n_inner: 512, n_head: 8, n_positions: 512, attn_pdrop: 0.0, embd_pdrop: 0.0}
vocab_size: 3000
embedding_std: 0.05
freeze_encoder: true
summary: true  # Worth about 2 CIDEr-D, as is the whole grid against `pool: 7`.
data: flickr8k

global_batch_size: 16
num_train_epochs: 12
learning_rate: 8.0e-4
warmup_steps: 0.05
adam_beta2: 0.98
weight_decay: 0.2
label_smoothing_factor: 0.2
patch_dropout: 0.5  # With so few photos, hiding part of each example is what helps most.
feature_dropout: 0.3
token_dropout: 0.2

max_target_length: 256
num_beams: 5
length_penalty: 0.7

expected: {bleu4: 33.1, meteor: 26.6, cider: 87.5}
tolerance: 3
