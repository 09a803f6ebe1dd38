"""Published results, for comparison with a run's."""

from dataclasses import dataclass
from pathlib import Path

import yaml


@dataclass(frozen=True)
class Published:
    system: str
    scores: dict[str, float]
    read_in: str | None = None
    """Where the figures were read, which is seldom the paper itself."""
    caution: str | None = None


def get_published_results(dataset: str | None) -> list[Published]:
    figures = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    return [Published(**entry) for entry in figures.get(dataset, [])]
