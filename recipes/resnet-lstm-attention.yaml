description: Frozen ResNet-50 and an LSTM with soft attention (Show, Attend and Tell) on Flickr8k.
extends: resnet-transformer
decoder: new:attention-lstm
decoder_config: {hidden_size: 384}
summary: false

global_batch_size: 32
num_train_epochs: 8
learning_rate: 2.0e-3
weight_decay: 0.2
patch_dropout: 0.5
feature_dropout: 0.3
token_dropout: 0.2

expected: {bleu4: 22.5, meteor: 20.9, cider: 56.9}
tolerance: 3
