description: NLP Connect's ViT and GPT-2 captioner, trained on COCO, fine-tuned on Stanford paragraphs.
extends: vit-gpt2
start_from: nlpconnect/vit-gpt2-image-captioning
