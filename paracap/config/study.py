"""A study: a list of recipes to train on the same data and compare."""

from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeInt, model_validator

from paracap.common.errors import UserError, format_suggestion
from paracap.common.locations import get_bundled_path
from paracap.config.settings import Settings
from paracap.config.syntax import parse_yaml


class Study(Settings):
    description: str = ""
    recipes: list[str] = Field(min_length=1)
    """Built-in names, or files beside the study's own."""
    photos: list[NonNegativeInt] = Field(default_factory=list)
    """Training set sizes. Each run is scored on the validation split. 0 is the starting model."""

    @model_validator(mode="after")
    def _validate_train_sizes(self) -> Self:
        if self.photos and not any(self.photos):
            raise ValueError("'photos' needs a number above 0. `paracap evaluate` scores an untouched model.")
        return self


def list_built_in_studies() -> dict[str, Path]:
    paths = get_bundled_path("recipes").glob("studies/*.yaml")
    return dict(sorted((path.stem, path) for path in paths))


def load_study(study: str, **changes: object) -> Study:
    """Load the built-in study or the file `study`. Each of its `recipes` is a name for `load_recipe`."""
    known = list_built_in_studies()
    path = known.get(study, Path(study).expanduser())
    if not path.is_file():
        raise UserError(
            f"No study or file '{study}'.{format_suggestion(study, known)} Studies: {', '.join(known)}."
        )
    values = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict) or "recipes" not in values:
        raise UserError(f"{path} is not a study: it should hold `recipes: [NAME, ...]`.")
    config = Study.parse(values | changes)
    sources = [str(path.parent / name) if (path.parent / name).is_file() else name for name in config.recipes]
    return config.model_copy(update={"recipes": sources})
