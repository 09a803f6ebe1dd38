# Run siglip2-large-distilgpt2 on the same data first. The reward `objects` takes its labels from --objects.
description: The self-critical second stage for siglip2-large-distilgpt2.
extends: siglip2-paragraphs-scst
start_from: siglip2-large-distilgpt2
per_device_train_batch_size: 16  # About 9 GB on a CPU.
learning_rate: 5.0e-5
