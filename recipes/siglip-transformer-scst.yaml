# Run siglip-transformer on the same data first.
description: The self-critical second stage for siglip-transformer.
extends: siglip-transformer
start_from: siglip-transformer
objective: self-critical
self_critical_temperature: 0.6  # 0.5 to 0.7 do alike. At 1, this label-smoothed model gets worse.
global_batch_size: 64
num_train_epochs: 6
learning_rate: 1.0e-4
weight_decay: 0

expected: {bleu4: 35.6, meteor: 26.7, cider: 96.7}
tolerance: 3
