description: ViT and GPT-2 on COCO, whole, without position embeddings, and without cross-attention.
recipes: [vit-gpt2-coco, vit-gpt2-no-positions, vit-gpt2-prefix]
