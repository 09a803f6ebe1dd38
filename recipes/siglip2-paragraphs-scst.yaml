# Run siglip2-paragraphs on the same data first. The reward `objects` takes its labels from --objects.
description: The self-critical second stage for siglip2-paragraphs.
extends: siglip2-paragraphs
start_from: siglip2-paragraphs
objective: self-critical
rewards: {paragraph_cider: 1.0, bleu: 4.0, syntax: 0.8, objects: 0.2}
kl_coef: 0.0015
self_critical_temperature: 0.7
num_train_epochs: 1
learning_rate: 3.0e-4
weight_decay: 0
