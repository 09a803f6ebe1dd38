# Run vit-gpt2 on the same data first.
description: The self-critical second stage for vit-gpt2.
extends: vit-gpt2
start_from: vit-gpt2
objective: self-critical
rewards: {paragraph_cider: 1.0, bleu: 4.0, syntax: 0.8}
kl_coef: 0.0015
self_critical_temperature: 0.7
freeze_encoder: true
per_device_train_batch_size: 4
num_train_epochs: 3
learning_rate: 1.0e-5
