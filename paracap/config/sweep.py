"""Options for the decoding sweep."""

from typing import Any, Literal

from pydantic import Field

from paracap.config.decoding import Decoding
from paracap.config.settings import Settings

PENALTIES = {
    "repetition_penalty": "repetition penalty",
    "no_repeat_ngram_size": "n-gram ban",
    "trigram_penalty": "trigram penalty",
}


class SweepSettings(Settings):
    num_beams: list[int] = Field(default=[1, 3, 5], min_length=1)
    """Comma-separated beam counts to try; by default 1,3,5."""
    repetition_penalty: list[float] = Field(default=[1.2])
    """The values to try, or `none`; by default 1.2."""
    no_repeat_ngram_size: list[int] = Field(default=[3])
    """The values to try, or `none`; by default 3."""
    trigram_penalty: list[float] = Field(default=[1.386, 2.772])
    """The values to try, or `none`; by default 1.386,2.772."""
    metric: Literal["cider", "bleu1", "bleu4", "rouge_l"] = "cider"
    """The selection metric: cider (the default), bleu1, bleu4 or rouge_l."""
    max_repeated_trigrams: float = Field(default=100, ge=0, le=100)
    """Choose only among settings that repeat at most this percentage of trigrams."""

    def build_grid(self) -> list[dict[str, Any]]:
        """Return the settings for each beam count, with no penalty and with one penalty at a time."""
        defaults = Decoding().model_dump(include={*PENALTIES, "do_sample"})
        penalties = [{}, *({key: value} for key in PENALTIES for value in getattr(self, key))]
        grid = [
            defaults | {"num_beams": beams} | penalty for beams in self.num_beams for penalty in penalties
        ]
        for changes in grid:
            Decoding.parse(changes)
        return grid
