# Krause et al. 2017 took regions from DenseCap, and began the word LSTM from DenseCap's. Here DETR finds
# the regions and the word LSTM starts from random weights. Needs the timm extra.
description: The hierarchical baseline, with DETR's regions in place of DenseCap's, on Stanford paragraphs.
extends: vit-gpt2
encoder: facebook/detr-resnet-50@1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b
decoder: new:hierarchical-lstm
decoder_config: {hidden_size: 512, embedding_size: 512}
freeze_encoder: true
image_size: 640
regions: 50

per_device_train_batch_size: 32
num_train_epochs: 25
learning_rate: 1.0e-3
new_layers_learning_rate: null
trigram_penalty: 0  # As published: the sentence LSTM alone varies the sentences.
no_repeat_ngram_size: 0
