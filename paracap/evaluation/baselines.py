"""The baselines of a run: one constant text, and its starting model."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np

from paracap.data.records import Split
from paracap.metrics.cider import Cider
from paracap.metrics.labels import LABELS
from paracap.metrics.ngrams import Comparison
from paracap.metrics.notes import NoteCode, Notes
from paracap.metrics.scoring import score, tokenize_references
from paracap.runs.record import BASELINES, Baseline

CANDIDATE_COUNT, SAMPLE_SIZE = 50, 200  # Texts, and training images.


def score_constant_baseline(train: Split, references: Sequence[Sequence[str]]) -> Baseline:
    text = select_typical_text(record.texts for record in train)
    return Baseline(scores=score([text] * len(references), references, full=False).values, text=text)


def select_typical_text(groups: Iterable[Sequence[str]]) -> str:
    """Return the candidate text with the highest CIDEr-D against the other images' references."""
    sample = list(islice(groups, SAMPLE_SIZE))
    references = tokenize_references(sample)
    cider = Cider(references)

    def score_candidate(index: int) -> float:
        scores = cider(Comparison([references[index][0]] * len(sample), references))
        return float(np.delete(scores, index).sum())

    return sample[max(range(min(CANDIDATE_COUNT, len(sample))), key=score_candidate)][0]


def describe_unbeaten_baselines(
    scores: Mapping[str, float | None], baselines: Mapping[str, Baseline], metric: str
) -> str | None:
    """Return a sentence that names the baselines that `scores` do not beat by `metric`, if there are any.

    CIDEr-D replaces the metric "loss", which baselines lack. BLEU-1 breaks a tie, such as 0 against 0.
    """
    metric = "cider" if metric == "loss" else metric

    def get_sort_key(system_scores: Mapping[str, float | None]) -> tuple[float, float]:
        return system_scores[metric] or 0, system_scores["bleu1"] or 0

    unbeaten = [
        BASELINES[key].lower()
        for key, baseline in baselines.items()
        if get_sort_key(baseline.scores) >= get_sort_key(scores)
    ]
    if not unbeaten:
        return None
    names = f"neither {' nor '.join(unbeaten)}" if unbeaten[1:] else f"not even {unbeaten[0]}"
    return f"This run beats {names}, by {LABELS[metric]}."


def check_baselines(
    scores: Mapping[str, float | None], baselines: Mapping[str, Baseline], metric: str
) -> Notes:
    """Return a note if `scores` do not beat every baseline by `metric`."""
    if sentence := describe_unbeaten_baselines(scores, baselines, metric):
        return {
            NoteCode.BASELINE_NOT_BEATEN: f"{sentence} Give it more images or epochs, or check its texts."
        }
    return {}
