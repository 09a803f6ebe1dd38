"""Options for scoring a saved model."""

from typing import Literal

from pydantic import Field

from paracap.config.settings import Settings


class GroundingSettings(Settings):
    objects: str | None = None
    """For CHAIR: COCO instance annotations, or a JSON mapping from each image's id to its objects' names."""
    grounded: bool = False
    """Also score each text against its image, with a model of 1.5 GB that is downloaded once."""


class ComparisonSettings(GroundingSettings):
    metrics: list[str] = Field(default_factory=list)
    """Comma-separated metrics; the first sets the ranking. By default cider, bleu4 and any grounded ones."""
    split: Literal["train", "validation", "test"] | None = None
    """Compare the runs' recorded results on this split; by default, on the one that each was scored on."""
    shared: bool = False
    """If the systems were scored on different images, compare on those that all have."""


class LeakageSettings(Settings):
    score_seen_images: bool = False
    """Also score held-out images that the model was trained on, or copies of them."""


class EvaluationSettings(Settings):
    batch_size: int = Field(default=16, gt=0)
    """Images captioned at once."""
    max_samples: int | None = Field(default=None, gt=0)
    """Use only the split's first N images."""
    max_unreadable_share: float = Field(default=0.05, ge=0, lt=1)
    """Stop when more than this share of the images, rounded up, cannot be read."""
    cache_features: bool = True
    """Keep each image's features on disk, so that the next evaluation or sweep need not encode it."""
    seed: int = Field(default=42, ge=0)
    """Seeds sampling."""
