"""Pretrained vision-language models, run on their own layers. Start at `family.py`."""
