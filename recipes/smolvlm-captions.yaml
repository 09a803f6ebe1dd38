# One sentence a photo. Each photo is encoded and read once, for all five of its captions.
#   make recipe=smolvlm-captions data=FLICKR8K_FOLDER
description: SmolVLM-500M, tuned with LoRA on Flickr8k's captions.
extends: smolvlm
data: flickr8k
style: null
prompt: Describe this image in one short sentence.

num_train_epochs: 1
min_steps: 100
max_new_tokens: 40
trigram_penalty: 0
