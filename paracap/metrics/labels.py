"""The metrics' keys and labels, and score formatting."""

from collections.abc import Iterable, Mapping, Sequence

LABELS = {
    "bleu1": "BLEU-1",
    "bleu2": "BLEU-2",
    "bleu3": "BLEU-3",
    "bleu4": "BLEU-4",
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    "cider": "CIDEr-D",
    "chrf": "chrF",
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeLsum": "ROUGE-Lsum",
    "image_match": "Image match",
    "reference_match": "Reference match",
    "chair_s": "CHAIRs (lower is better)",
    "chair_i": "CHAIRi (lower is better)",
    "object_recall": "Object recall",
    "mean_length": "Mean length (words)",
    "reference_length": "Reference length (words)",
    "distinct": "Distinct outputs (%)",
    "repeated_trigrams": "Repeated trigrams (%)",
    "cut_off": "Cut off by the length limit (%)",
}
SCORES = ("bleu1", "bleu2", "bleu3", "bleu4", "meteor", "rouge_l", "chrf", "cider")
"""The metrics that tables compare, and that a recipe may expect."""
GROUNDED = ("image_match", "reference_match", "chair_s", "chair_i", "object_recall")
"""The metrics that use the image or its object labels."""
LOWER_IS_BETTER = ("chair_s", "chair_i")
WITH_INTERVALS = ("bleu4", "cider", *GROUNDED)
"""The metrics whose intervals are shown in a narrow table."""


def add_grounded(keys: Iterable[str], scores: Iterable[Mapping[str, float | None]]) -> list[str]:
    """Append the grounded keys in all `scores`, and `mean_length` with CHAIR, which favours short texts."""
    all_scores = list(scores)
    grounded = [key for key in GROUNDED if all(key in one for one in all_scores)]
    return [*keys, *grounded, "mean_length"] if "chair_s" in grounded else [*keys, *grounded]


def format_score(
    value: float | None, interval: Sequence[float] | None = None, *, digits: int = 1, missing: str = "n/a"
) -> str:
    if value is None:
        return missing
    return f"{value:z.{digits}f}" + (f" ({format_interval(interval, digits=digits)})" if interval else "")


def format_interval(interval: Sequence[float] | None, *, digits: int = 1) -> str:
    return " to ".join(format_score(end, digits=digits) for end in interval or ())


def format_scores(values: Mapping[str, float | None], intervals: Mapping[str, Sequence[float]]) -> str:
    """Format the values that have a label as a plain-text table, in the order of `LABELS`."""
    rows = [("Metric", "Value", "95% interval" if intervals else "")]
    for key in (key for key in LABELS if key in values):
        remark = "not computed" if values[key] is None else format_interval(intervals.get(key), digits=2)
        rows.append((LABELS[key], format_score(values[key], digits=2, missing="-"), remark))
    width = max(len(label) for label, _, _ in rows)
    return "\n".join(f"{label:{width}}  {value:>7}  {remark}".rstrip() for label, value, remark in rows)
