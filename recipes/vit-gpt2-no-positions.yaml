description: An ablation of vit-gpt2-coco, with no position embeddings in the encoder.
extends: vit-gpt2-coco
encoder_positions: false
