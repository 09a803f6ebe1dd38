description: Encoders, decoders, a pretrained captioner and the hierarchical baseline, on Stanford paragraphs.
recipes: [vit-gpt2, swin-gpt2, convnext-gpt2, vit-bert, vit-gpt2-pretrained, regions-hierarchical]
