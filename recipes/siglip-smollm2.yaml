description: Frozen SigLIP as a prefix to SmolLM2, on Stanford paragraphs.
extends: vit-gpt2
encoder: google/siglip-base-patch16-224@7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed
decoder: HuggingFaceTB/SmolLM2-135M@93efa2f097d58c2a74874c7e644dbc9b0cee75a2
bridge: prefix
pool: 7
freeze_encoder: true

num_train_epochs: 5
learning_rate: 1.0e-4
new_layers_learning_rate: 1.0e-3
