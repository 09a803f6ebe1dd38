"""Scoring a system's texts, and comparing two systems, by the COCO caption protocol."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from paracap.common.errors import UserError
from paracap.metrics import bootstrap
from paracap.metrics.bleu import compute_bleu
from paracap.metrics.bootstrap import SIGNIFICANCE, Difference, Measure, compute_interval, compute_p_value
from paracap.metrics.chair import compute_chair, match_objects
from paracap.metrics.chrf import compute_chrf
from paracap.metrics.cider import Cider
from paracap.metrics.language import is_english
from paracap.metrics.meteor import MeteorUnavailable, compute_meteor
from paracap.metrics.ngrams import Comparison
from paracap.metrics.notes import NoteCode, Notes
from paracap.metrics.rouge import SUMMARY_ROUGE_KEYS, compute_rouge_l, compute_summary_rouge
from paracap.metrics.tokenizer import tokenize

IMPLEMENTATION = (
    "COCO caption protocol (PTB tokens, BLEU, ROUGE-L, CIDEr-D) in paracap, after pycocoevalcap 1.2; "
    "METEOR 1.5; ROUGE-1/2/Lsum by rouge-score, unstemmed; chrF by sacrebleu"
)
FEW_IMAGES = 30


@dataclass(frozen=True)
class Scores:
    values: dict[str, float | None]
    """Metrics x100, lengths in words, shares in percent. None where a metric could not be computed."""
    intervals: dict[str, tuple[float, float]]
    """95% bootstrap intervals over images."""
    per_image_cider: list[float]
    """In the order of the predictions, x100."""
    notes_by_code: Notes
    measures: dict[str, Measure]
    """The values that can be resampled."""

    @property
    def notes(self) -> list[str]:
        """The caveats to display with these scores."""
        return list(self.notes_by_code.values())

    def with_measures(self, added: dict[str, Measure]) -> Scores:
        values = self.values | {key: measure.compute_score() for key, measure in added.items()}
        intervals = self.intervals | {key: compute_interval(m) for key, m in added.items() if len(m.rows) > 1}
        return replace(self, values=values, intervals=intervals, measures=self.measures | added)


def score_without_references(predictions: Sequence[str]) -> Scores:
    lengths = [len(tokenize(text).split()) for text in predictions]
    return Scores({"mean_length": float(np.mean(lengths))}, {}, [], {}, {})


def score(predictions: Sequence[str], references: Sequence[Sequence[str]], *, full: bool = True) -> Scores:
    """Score one raw text for each image. `full=False` leaves out METEOR, rouge-score, chrF and intervals."""
    groups = tokenize_references(references)
    candidates = _tokenize_predictions(predictions, len(groups))
    comparison = Comparison(candidates, groups)
    measures = _compute_measures(candidates, groups, comparison)
    notes = _check_texts(candidates, groups)
    values: dict[str, float | None] = {key: measure.compute_score() for key, measure in measures.items()}
    if full:
        values["chrf"] = compute_chrf(predictions, references)
    if full and not is_english(text for group in groups for text in group):
        values |= dict.fromkeys(("meteor", *SUMMARY_ROUGE_KEYS))
        notes[NoteCode.NOT_ENGLISH] = (
            "The references are not in English, so METEOR and ROUGE-1, -2 and -Lsum, which are for English "
            "only, are withheld. In scripts written without spaces, each character counts as a word."
        )
    elif full:
        try:
            measures["meteor"] = compute_meteor(candidates, groups)
            values["meteor"] = measures["meteor"].compute_score()
        except MeteorUnavailable as error:
            values["meteor"] = None
            notes[NoteCode.METEOR_UNAVAILABLE] = f"METEOR was not computed. {error}"
        values.update(compute_summary_rouge(predictions, references))
    values.update(_compute_text_statistics(candidates, comparison))
    resampled = measures if full and len(candidates) > 1 else {}
    intervals = {key: compute_interval(measure) for key, measure in resampled.items()}
    if resampled and len(candidates) < FEW_IMAGES:
        notes[NoteCode.FEW_IMAGES] = (
            f"On only {len(candidates)} images the scores are rough, and the intervals too narrow."
        )
    return Scores(values, intervals, (100 * measures["cider"].rows[:, 0]).tolist(), notes, measures)


def paired_difference(
    a: Sequence[str],
    b: Sequence[str],
    references: Sequence[Sequence[str]],
    objects: Sequence[Collection[str]] | None = None,
) -> dict[str, Difference]:
    """Return system `a` minus system `b` in BLEU, ROUGE-L, CIDEr-D and, with `objects`, CHAIR."""
    if len(references) == 1:
        raise UserError("A paired test resamples images, so it needs at least two. Compare on a whole split.")
    first, second = _compute_paired_measures(a, b, references)
    if objects:
        for measures, texts in ((first, a), (second, b)):
            measures |= compute_chair(list(map(match_objects, texts, objects, references, strict=True)))
    return {key: bootstrap.compare_measures(first[key], second[key]) for key in first}


def is_clearly_better(
    a: Sequence[str], b: Sequence[str], references: Sequence[Sequence[str]], metric: str
) -> bool:
    """Return whether system `a` is significantly better than system `b` in `metric`."""
    first, second = (measures[metric] for measures in _compute_paired_measures(a, b, references))
    return first.compute_score() > second.compute_score() and compute_p_value(first, second) < SIGNIFICANCE


def _compute_paired_measures(
    a: Sequence[str], b: Sequence[str], references: Sequence[Sequence[str]]
) -> list[dict[str, Measure]]:
    groups = tokenize_references(references)
    systems = (_tokenize_predictions(system, len(groups)) for system in (a, b))
    return [_compute_measures(texts, groups, Comparison(texts, groups)) for texts in systems]


def tokenize_references(references: Iterable[Sequence[str]]) -> list[list[str]]:
    groups = []
    for index, group in enumerate(references):
        if isinstance(group, str) or not len(group):
            raise UserError(
                f"Each image needs a list of one or more references; image {index} has {group!r}."
            )
        groups.append([tokenize(text) for text in group])
    if not groups:
        raise UserError("There are no references. Give at least one image.")
    return groups


def _tokenize_predictions(predictions: Sequence[str], images: int) -> list[str]:
    if len(predictions) != images:
        raise UserError(f"Give one prediction for each image: there are {len(predictions)} for {images}.")
    return [tokenize(text) for text in predictions]


def _compute_measures(
    candidates: list[str], groups: list[list[str]], comparison: Comparison
) -> dict[str, Measure]:
    rouge_l = np.array(list(map(compute_rouge_l, candidates, groups, strict=True)))
    return {
        **compute_bleu(comparison),
        "rouge_l": Measure.from_image_scores(rouge_l),
        "cider": Measure.from_image_scores(Cider(groups)(comparison)),
    }


def _check_texts(candidates: list[str], groups: list[list[str]]) -> Notes:
    notes: Notes = {}
    if len(groups) == 1:
        notes[NoteCode.SINGLE_IMAGE] = (
            "CIDEr-D weighs words by how few images use them, so on one image it is always 0."
        )
    if empty := candidates.count(""):
        notes[NoteCode.EMPTY_PREDICTIONS] = f"Predictions with no words: {empty:,} of {len(candidates):,}."
    if empty := sum(group.count("") for group in groups):
        notes[NoteCode.EMPTY_REFERENCES] = (
            f"References with no words: {empty:,}. They count as the COCO toolkit counts them."
        )
    return notes


def _compute_text_statistics(candidates: Sequence[str], comparison: Comparison) -> dict[str, float]:
    """Return the length, diversity and repetition of `candidates`."""
    trigrams = comparison.overlaps[2].counts
    counts = trigrams.count[trigrams.document < comparison.size]
    return {
        "mean_length": float(comparison.lengths[: comparison.size].mean()),
        "reference_length": float(comparison.lengths[comparison.size :].mean()),
        "distinct": 100 * len(set(candidates)) / len(candidates),
        "repeated_trigrams": 100 * int((counts - 1).sum()) / max(int(counts.sum()), 1),
    }
