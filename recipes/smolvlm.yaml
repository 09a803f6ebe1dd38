# Describes photos as it is, and is tuned on a hundred of yours in minutes, on a CPU.
#   paracap caption smolvlm PHOTOS
#   paracap train smolvlm --data PHOTOS
description: SmolVLM-500M, tuned with LoRA on Stanford paragraphs.
start_from: HuggingFaceTB/SmolVLM-500M-Instruct@753c1752602b5e739af7a7fa6947a635051897a3
data: stanford-paragraphs
style: paragraph
max_image_tiles: 1

freeze_encoder: true
lora_rank: 16
lora_alpha: 32

global_batch_size: 4
per_device_train_batch_size: 4
num_train_epochs: 2
min_steps: 100
learning_rate: 4.0e-4
warmup_steps: 0.05

max_target_length: 352  # The longest validation paragraph has 334 tokens.
trigram_penalty: 2.772  # Once tuned on paragraphs, it loops without one.
max_eval_samples: 200
