# The single-caption study. Its appendix gives other settings: a rate of 5e-5 and a batch of 50.
#   make recipe=vit-gpt2-coco data=COCO_FOLDER args="--also_evaluate FLICKR8K_FOLDER,FLICKR30K_FOLDER"
description: ViT and GPT-2 trained on COCO captions, and scored also on Flickr8k and Flickr30k.
extends: vit-gpt2
data: coco
also_evaluate: [flickr8k, flickr30k]

global_batch_size: 6  # The study's 32 counts image-caption pairs; 6 images are 30.
num_train_epochs: 300
learning_rate: 3.0e-5
new_layers_learning_rate: null
weight_decay: 1.0e-4
lr_scheduler_type: cosine
warmup_steps: 0
max_grad_norm: 1.0
metric_for_best_model: loss
early_stopping_patience: 10

random_crop: 0.8
random_flip: true
color_jitter: 0.2

max_target_length: 80
max_new_tokens: 40
trigram_penalty: 0
no_repeat_ngram_size: 0
