description: A lighter pair for Stanford paragraphs, DINOv2-small and DistilGPT2.
extends: vit-gpt2
encoder: facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056
decoder: distilbert/distilgpt2@2290a62682d06624634c1f46a6ad5be0f47f38aa
image_size: 224  # The whole photo; the checkpoint's own preprocessing crops to the centre.
