description: Frozen ResNet-50 and a plain LSTM (Show and Tell) on Flickr8k.
extends: resnet-lstm-attention
decoder: new:lstm
decoder_config: {embedding_size: 512, dropout: 0.2}
pool: 1

num_train_epochs: 14
label_smoothing_factor: 0.1
patch_dropout: 0
feature_dropout: 0.1
token_dropout: 0.3

expected: {bleu4: 20.2, meteor: 19.9, cider: 47.8}
tolerance: 3
