# What bare `make` runs: minutes on two cores, with nothing to download. A demonstration, not a benchmark.
description: A small ViT and GPT-2, from random weights, describing generated scenes.
encoder: new:vit
encoder_config: {hidden_size: 128, intermediate_size: 512, num_hidden_layers: 2, num_attention_heads: 4, image_size: 48, patch_size: 16}
decoder: new:gpt2
decoder_config: {n_layer: 2, n_embd: 128, n_head: 4, n_positions: 128, attn_pdrop: 0.0, embd_pdrop: 0.0, resid_pdrop: 0.0}
data: scenes

global_batch_size: 32
num_train_epochs: 8
learning_rate: 1.5e-3
warmup_steps: 0.05
max_target_length: 64
