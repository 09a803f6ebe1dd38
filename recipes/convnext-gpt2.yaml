description: ConvNeXt encoder and GPT-2 decoder on Stanford paragraphs.
extends: vit-gpt2
encoder: facebook/convnext-base-224-22k
image_size: 224  # The whole photo; the checkpoint's own preprocessing crops to the centre.
