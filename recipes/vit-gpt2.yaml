# The paragraph study's main pair. 240M parameters; wants a GPU.
#   make recipe=vit-gpt2
description: ViT encoder and GPT-2 decoder, trained end to end on Stanford paragraphs.
encoder: google/vit-base-patch16-224-in21k@b4569560a39a0f1af58e3ddaf17facf20ab919b0
decoder: openai-community/gpt2@607a30d783dfa663caf39e06633721c8d4cfcd7e
data: stanford-paragraphs

global_batch_size: 32
per_device_train_batch_size: 8
num_train_epochs: 10
learning_rate: 5.0e-5
new_layers_learning_rate: 2.0e-4  # Cross-attention starts from random weights.
warmup_steps: 0.03

max_target_length: 352  # The longest validation paragraph has 334 tokens; the study's 60 cut two thirds.
max_new_tokens: 200  # 95% of the references have at most 118.
trigram_penalty: 2.772  # Paragraphs loop without a penalty. docs/results.md has the sweep that chose this one.
no_repeat_ngram_size: 6  # For plain transformers, which ignores the trigram penalty.
