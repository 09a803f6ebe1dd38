# The quickest paragraph recipe on a CPU. Each photo is encoded once; then only a 4M-parameter decoder trains.
#   make recipe=siglip2-paragraphs
description: Frozen SigLIP 2 and a small transformer decoder, on Stanford paragraphs.
extends: siglip2-transformer
data: stanford-paragraphs
vocab_size: 4000

global_batch_size: 32
num_train_epochs: 14
learning_rate: 1.5e-3
label_smoothing_factor: 0

max_target_length: 352  # The longest validation paragraph has 334 GPT-2 tokens.
max_new_tokens: 128
num_beams: 1
length_penalty: 1
trigram_penalty: 2.772
