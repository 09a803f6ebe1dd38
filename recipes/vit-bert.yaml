description: ViT encoder and BERT decoder on Stanford paragraphs. Writes in lower case.
extends: vit-gpt2
decoder: google-bert/bert-base-uncased@86b5e0934494bd15c9632b12f734a8a67f723594
