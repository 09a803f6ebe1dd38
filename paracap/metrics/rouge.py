"""ROUGE (Lin 2004): ROUGE-L by the COCO protocol, and ROUGE-1, -2 and -Lsum by rouge-score."""

import re
from collections.abc import Sequence
from statistics import fmean

lazy from rouge_score.rouge_scorer import RougeScorer
lazy from rouge_score.tokenizers import DefaultTokenizer

SUMMARY_ROUGE_KEYS = ("rouge1", "rouge2", "rougeLsum")
RECALL_WEIGHT = 1.2**2


def compute_rouge_l(candidate: str, references: Sequence[str]) -> float:
    """Score one tokenized text from 0 to 1, with the best precision and the best recall over `references`."""
    words = candidate.split(" ")
    position_masks = _build_position_masks(words)
    precision = recall = 0.0
    for reference in references:
        reference_words = reference.split(" ")
        lcs_length = _compute_lcs_length(position_masks, len(words), reference_words)
        precision = max(precision, lcs_length / len(words))
        recall = max(recall, lcs_length / len(reference_words))
    if not precision:
        return 0.0
    return (1 + RECALL_WEIGHT) * precision * recall / (recall + RECALL_WEIGHT * precision)


def _build_position_masks(words: Sequence[str]) -> dict[str, int]:
    """Return a bit mask of each word's positions."""
    position_masks: dict[str, int] = {}
    for position, word in enumerate(words):
        position_masks[word] = position_masks.get(word, 0) | 1 << position
    return position_masks


def _compute_lcs_length(position_masks: dict[str, int], length: int, reference_words: Sequence[str]) -> int:
    """Bit-parallel LCS: a row of the DP table is one integer, with a zero bit where its value increases."""
    row = ones = (1 << length) - 1
    for word_mask in filter(None, map(position_masks.get, reference_words)):
        matched = row & word_mask
        row = (row + matched) | (row - matched)
    return length - (row & ones).bit_count()


def compute_summary_rouge(
    predictions: Sequence[str], references: Sequence[Sequence[str]]
) -> dict[str, float]:
    """Return the mean F-measure x100 of raw texts, each against its best reference, without stemming."""
    # Without an explicit `tokenizer`, the scorer logs through absl, which configures the root logger.
    scorer = RougeScorer(SUMMARY_ROUGE_KEYS, tokenizer=DefaultTokenizer())
    results = [
        scorer.score_multi([_split_sentences(text) for text in group], _split_sentences(prediction))
        for prediction, group in zip(predictions, references, strict=True)
    ]
    return {key: 100 * fmean(result[key].fmeasure for result in results) for key in SUMMARY_ROUGE_KEYS}


def _split_sentences(text: str) -> str:
    """Put one sentence on each line, as ROUGE-Lsum requires. The library's splitter needs a download."""
    return re.sub(r"(?<=[.!?]) ", "\n", " ".join(text.split()))
