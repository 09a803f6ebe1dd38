description: The self-critical second stage for smolvlm-styles, on photos with object labels.
extends: smolvlm-styles
start_from: smolvlm-styles  # It keeps the prompt of that run, which asks for a paragraph.
lora_rank: 2
lora_alpha: 16

objective: self-critical
rewards: {objects: 1.0, absent_objects: 0.1}
kl_coef: 0.01
self_critical_samples: 6
self_critical_temperature: 0.7

global_batch_size: 32
per_device_train_batch_size: 2
max_steps: 150
min_steps: 0
learning_rate: 2.0e-4
lr_scheduler_type: constant_with_warmup
warmup_steps: 5
max_new_tokens: 110
