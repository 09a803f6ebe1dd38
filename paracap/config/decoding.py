"""Generation settings."""

from typing import Literal, Self

from pydantic import Field, model_validator

from paracap.config.settings import Settings

MAX_SCALE = 1e10  # Scaled by more than this, scores could overflow.


class Decoding(Settings):
    max_new_tokens: int | None = Field(default=None, gt=0)
    """The maximum number of generated tokens; by default `max_target_length`."""
    min_new_tokens: int = Field(default=0, ge=0)
    """The minimum number of generated tokens."""
    num_beams: int = Field(default=1, gt=0, le=64)
    """The beam count; 1 is greedy search."""
    length_penalty: float = Field(default=1.0, ge=-50, le=50)
    """A finished beam's log-probability is divided by its length to this power."""
    early_stopping: bool | Literal["never"] = False
    """When beam search ends, as in transformers. For training, see `early_stopping_patience`."""
    do_sample: bool = False
    """Sample tokens from the model's distribution."""
    temperature: float = Field(default=1.0, ge=1 / MAX_SCALE, le=MAX_SCALE)
    """Sampling temperature."""
    top_k: int = Field(default=50, ge=0)
    """Sample among this many tokens; 0 is all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that hold this much probability."""
    repetition_penalty: float = Field(default=1.0, ge=1 / MAX_SCALE, le=MAX_SCALE)
    """Above 1, discourages every token already used."""
    no_repeat_ngram_size: int = Field(default=0, ge=0)
    """Bans repeating any n-gram of this many tokens; 0 is off."""
    trigram_penalty: float = Field(default=0.0, ge=0, le=MAX_SCALE)
    """Log-probability taken off a word for each earlier use of the word trigram it would complete."""

    guidance_scale: float = Field(default=1.0, gt=0, le=100)
    """Classifier-free guidance: above 1, favours tokens whose probability the image raises; 1 is off."""

    def describe(self) -> str:
        """Return `num_beams` and the non-default settings as one line of text."""
        values = {"num_beams": 1} | self.get_non_default_values(Decoding)
        return ", ".join(f"{key} {value}" for key, value in values.items())

    @model_validator(mode="after")
    def _validate_strategy(self) -> Self:
        if self.do_sample and self.num_beams > 1:
            raise ValueError("'do_sample' does not work with beams. Set 'num_beams' to 1.")
        return self
