"""The inputs and outputs of `compute_metrics`, and its default."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction

from paracap.evaluation.predicting import Prediction, Predictions, score_captions

IGNORE_INDEX = -100


class CaptionMetrics(dict[str, Any]):
    """The metrics of `evaluate` or `predict`, with the `predictions` that they were computed from."""

    def __init__(self, metrics: dict[str, Any], predictions: Predictions):
        super().__init__(metrics)
        self.predictions = predictions


class CaptionEvalPrediction(EvalPrediction):
    """`predictions` and `label_ids` are token ids, (images, length), of each caption and first reference.

    `images` has each caption's text and all its references as written. Decoding token ids would change them.
    """

    def __init__(self, predictions: np.ndarray, label_ids: np.ndarray, images: list[Prediction]):
        super().__init__(predictions, label_ids)
        self.images = images


def compute_caption_metrics(prediction: CaptionEvalPrediction) -> dict[str, Any]:
    """Return BLEU, ROUGE-L, CIDEr-D and the other text metrics that need neither Java nor a model."""
    captions = [image.caption for image in prediction.images if image.caption]
    return score_captions(captions, [image.references for image in prediction.images])


def pad_token_rows(rows: Iterable[list[int]]) -> Tensor:
    """Return the rows as one tensor, (rows, longest length), padded with `IGNORE_INDEX`."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=IGNORE_INDEX)
