description: Swin encoder and GPT-2 decoder on Stanford paragraphs.
extends: vit-gpt2
encoder: microsoft/swin-base-patch4-window7-224@20d6c26ef6455d36c0a78671d787c5da57513d4b
