description: An ablation of vit-gpt2-coco, with no cross-attention. The image enters as a prefix.
extends: vit-gpt2-coco
bridge: prefix
