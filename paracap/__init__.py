"""Recipes for image captioning, paragraphs above all."""

# Lazy, so that commands which need no model do not wait for torch.
lazy from paracap.evaluation.judge import Judge
lazy from paracap.inference.captioner import Captioner

__all__ = ["Captioner", "Judge"]
