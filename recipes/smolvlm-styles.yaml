# Paragraphs and alt texts in one pass. docs/vision-language.md says how to build its data.
description: SmolVLM-500M, tuned on model-labelled paragraphs and alt texts.
extends: smolvlm
style: null  # Each row has its own prompt.
lora_rank: 6  # With the second stage's 2, the adapter stays under 10 MB.
lora_alpha: 24

global_batch_size: 16
per_device_train_batch_size: 16
num_train_epochs: 3
learning_rate: 6.0e-4
metric_for_best_model: loss

max_target_length: 128
max_new_tokens: 160
trigram_penalty: 0
