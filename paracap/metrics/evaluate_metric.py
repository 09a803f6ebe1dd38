"""The caption scores as a metric of the `evaluate` library. It needs no network."""

import logging

import datasets
import evaluate

from paracap.metrics.scoring import IMPLEMENTATION, score

logger = logging.getLogger(__name__)


class CaptionMetric(evaluate.Metric):
    """Collects texts with `add` or `add_batch`; `compute` scores them together, as CIDEr-D requires."""

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description=IMPLEMENTATION,
            citation="",
            inputs_description="For each image, one prediction and a reference or a list of references.",
            features=[
                datasets.Features({"predictions": text, "references": references})
                for references in (datasets.List(text), text)
            ],
        )

    def _compute(
        self, predictions: list[str], references: list[list[str]] | list[str], full: bool = True
    ) -> dict[str, float | None]:
        groups = [[group] if isinstance(group, str) else group for group in references]
        scores = score(predictions, groups, full=full)
        for note in scores.notes:
            logger.warning(note)
        return scores.values
