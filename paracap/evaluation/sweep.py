"""The decoding sweep: many settings on the same validation images, each image encoded once."""

import time
from collections.abc import Set
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

import torch

from paracap.common.errors import UserError
from paracap.common.progress import create_progress_bar
from paracap.config.decoding import Decoding
from paracap.config.evaluation import EvaluationSettings
from paracap.config.sweep import SweepSettings
from paracap.data.leakage import SeenImages
from paracap.data.records import Corpus, Split
from paracap.data.sampler import limit_split
from paracap.data.unreadable import check_missing, check_unreadable
from paracap.engine.native.offline import generate
from paracap.engine.protocol import Caption
from paracap.evaluation.evaluator import find_seen_images, select_excluded_ids
from paracap.evaluation.predicting import score_captions
from paracap.features.batches import BatchReader
from paracap.metrics.scoring import is_clearly_better
from paracap.models.backend import Backend
from paracap.runs.record import Run

TOO_FEW_IMAGES = "A sweep needs at least two validation images: CIDEr-D is always 0 on one."


@dataclass
class Trial:
    decoding: Decoding
    captions: list[Caption] = field(default_factory=list)
    references: list[tuple[str, ...]] = field(default_factory=list)
    seconds: float = 0.0
    scores: dict[str, Any] = field(default_factory=dict)

    @property
    def texts(self) -> list[str]:
        return [caption.text for caption in self.captions]


def select_validation_images(corpus: Corpus, settings: EvaluationSettings) -> Split:
    if "validation" not in corpus.splits:
        raise UserError(f"{corpus.name} has no validation split, and a sweep never chooses on another.")
    split = limit_split(corpus.splits["validation"], settings.max_samples)
    if len(split) < 2:
        raise UserError(TOO_FEW_IMAGES)
    check_missing(split, name="validation", share=settings.max_unreadable_share)
    return split


def find_excluded_ids(seen: SeenImages, corpus: Corpus, split: Split, image_side: int) -> set[str]:
    """Return the ids of the training images in `split` that `paracap evaluate` would not score either."""
    matches = find_seen_images(seen, corpus, split, image_side)
    excluded_ids = select_excluded_ids(seen, matches, corpus, "validation", len(split))
    if len(split) - len(excluded_ids) < 2:
        raise UserError(
            f"{TOO_FEW_IMAGES} The others are training images; --score_seen_images true scores them."
        )
    return set(excluded_ids)


@torch.no_grad()
def run_sweep(
    reader: BatchReader,
    split: Split,
    grid: list[dict[str, Any]],
    settings: EvaluationSettings,
    excluded_ids: Set[str],
) -> list[Trial]:
    """Return a scored trial for the model's own settings, then one for each other in `grid`."""
    backend, reader, references = reader.backend, reader.fit_cache_to(split), []
    trials = list(map(Trial, dict.fromkeys(backend.resolve_decoding(**changes) for changes in [{}, *grid])))
    unreadable: dict[str, str] = {}
    torch.manual_seed(settings.seed)
    records = (record for record in split if record.id not in excluded_ids)
    text_count = (len(split) - len(excluded_ids)) * len(trials)
    with create_progress_bar("Sweeping", total=text_count, unit="text") as bar:
        for batch in reader.read(batched(records, settings.batch_size, strict=False)):
            unreadable |= batch.unreadable
            check_unreadable(
                unreadable, split="validation", images=len(split), share=settings.max_unreadable_share
            )
            if batch.examples:
                features = reader.compute_features(batch)
                references += batch.texts
                for trial in trials:
                    start_time = time.perf_counter()
                    trial.captions += generate(backend, features, trial.decoding, batch.prompts)
                    trial.seconds += time.perf_counter() - start_time
                    bar.update(len(features))
    for trial in trials:
        trial.references, trial.scores = references, score_captions(trial.captions, references)
    return trials


def select_trial(trials: list[Trial], settings: SweepSettings) -> Trial | None:
    """Return the best trial within `max_repeated_trigrams`, or None if there is none.

    The model's current settings, `trials[0]`, are preferred unless the best is significantly better.
    """
    allowed = [t for t in trials if t.scores["repeated_trigrams"] <= settings.max_repeated_trigrams]
    best, own = max(allowed, key=lambda trial: trial.scores[settings.metric], default=None), trials[0]
    if best is None or allowed[0] is not own:
        return best
    return best if is_clearly_better(best.texts, own.texts, own.references, settings.metric) else own


def save_decoding(backend: Backend, decoding: Decoding, model_directory: Path) -> None:
    """Save `decoding` as the settings of the model in `model_directory`.

    Its run's scores stay as they were measured, with the settings they record, and gain a note.
    """
    if run := Run.from_model_directory(model_directory):
        for _, _, result in run.results.scored:
            result.update_decoding_note(decoding)
        run.results.write(run.directory)
    backend.set_decoding(decoding)
    backend.save_settings(model_directory)
