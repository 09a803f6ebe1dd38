"""A system's texts for some images, and their per-image scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from paracap.common.errors import UserError
from paracap.config.evaluation import GroundingSettings
from paracap.data.records import Record, Split
from paracap.evaluation.objects import ObjectLists
from paracap.metrics.bootstrap import Measure
from paracap.metrics.chair import Findings, compute_chair, get_coco_name, match_objects
from paracap.metrics.notes import NoteCode, Notes
from paracap.metrics.scoring import Scores, score, score_without_references
lazy from paracap.evaluation.judge import Judge

PER_IMAGE_KEYS = ("cider", "rouge_l", "image_match", "reference_match")


@dataclass(frozen=True)
class Output:
    id: str
    text: str
    references: tuple[str, ...] = ()
    objects: tuple[str, ...] | None = None
    name: str = ""
    """The image's file name, if it differs from `id`."""


def create_outputs(records: Iterable[Record], texts: dict[str, str]) -> list[Output]:
    """Return an output for each record whose id is in `texts`."""
    return [
        Output(r.id, texts[r.id], r.texts, r.objects, r.image if isinstance(r.image, str) else "")
        for r in records
        if r.id in texts
    ]


@dataclass(frozen=True)
class Assessed:
    outputs: Sequence[Output]
    scores: Scores
    findings: Sequence[Findings | None] = ()

    def build_rows(self) -> list[dict[str, Any]]:
        """Return a row per image, worst first: by the judge's score, or else by hallucinated objects."""
        rows = [self._build_row(index) for index in range(len(self.outputs))]
        sort_key = next((key for key in ("reference_match", "image_match") if key in rows[0]), "")
        return sorted(
            rows, key=lambda row: (row.get(sort_key, 0), -len(row.get("invented", ())), row.get("cider", 0))
        )

    def _build_row(self, index: int) -> dict[str, Any]:
        output, measures = self.outputs[index], self.scores.measures
        row: dict[str, Any] = {"image_id": output.id, "caption": output.text, "references": output.references}
        row |= {key: 100 * float(measures[key].rows[index, 0]) for key in PER_IMAGE_KEYS if key in measures}
        if self.findings and (found := self.findings[index]):
            row["invented"] = [output.text[mention.start : mention.end] for mention in found.hallucinated]
            row["named"], row["missed"] = sorted(found.named), sorted(found.present - found.named)
        return row


@dataclass
class Assessor:
    """Holds the object lists and the judge, so that several systems or splits share them."""

    settings: GroundingSettings = field(default_factory=GroundingSettings)
    instance_files: Sequence[Path] = ()

    def __post_init__(self) -> None:
        self.object_lists = ObjectLists(self.settings.objects, self.instance_files)

    @cached_property
    def judge(self) -> Judge:
        return Judge(keep_photos=True)

    def __call__(
        self, outputs: Sequence[Output], images: Iterable[str | bytes] = (), *, full: bool = True
    ) -> Assessed:
        """`images`, one for each output, are read only for the judge."""
        texts, references = [one.text for one in outputs], [one.references for one in outputs]
        scores = score(texts, references, full=full) if any(references) else score_without_references(texts)
        findings, notes = self.find_objects(outputs)
        scores = replace(scores, notes_by_code=scores.notes_by_code | notes).with_measures(
            compute_chair(findings) if findings else {}
        )
        if self.settings.grounded:
            values = self.judge.score(images, texts, references if any(references) else None)
            measures = {key: Measure.from_image_scores(np.array(values[key]) / 100) for key in values}
            scores = scores.with_measures(measures)
        return Assessed(outputs, scores, findings)

    def check(self, split: Split) -> None:
        """Refuse an `objects` file that labels no image of `split`, before any work is done."""
        if self.settings.objects:
            self.find_objects(create_outputs(split, {record.id: "" for record in split}))

    def find_objects(self, outputs: Sequence[Output]) -> tuple[list[Findings | None], Notes]:
        """Return each output's findings, None where its image has no labels, and notes for the result."""
        labels = [self.object_lists.find_labels(one.name or one.id, one.id, one.objects) for one in outputs]
        labelled_count = len(labels) - labels.count(None)
        if not labelled_count and self.settings.objects:
            raise UserError(
                f"{self.settings.objects} labels none of these {len(outputs):,} images, such as "
                f"'{outputs[0].id}'. Give --objects the file for this split."
            )
        if not labelled_count:
            return [], {}
        findings = [
            None if own is None else match_objects(one.text, own, one.references)
            for one, own in zip(outputs, labels, strict=True)
        ]
        notes: Notes = {}
        if unknown := sorted({label for own in labels for label in own or () if not get_coco_name(label)}):
            notes[NoteCode.UNKNOWN_OBJECT_NAMES] = (
                f"CHAIR knows only COCO's 80 objects, and ignored {len(unknown):,} names, "
                f"such as '{unknown[0]}'."
            )
        if labelled_count < len(labels):
            notes[NoteCode.PARTIAL_OBJECT_LABELS] = (
                f"CHAIR covers the {labelled_count:,} of {len(labels):,} images with object labels."
            )
        return findings, notes
