description: Three decoders trained from scratch on a frozen ResNet-50, on Flickr8k.
recipes: [resnet-transformer, resnet-lstm-attention, resnet-lstm]
