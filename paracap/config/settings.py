"""The base class of all settings groups, which converts validation errors to `UserError`."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from paracap.common.errors import UserError, format_suggestion


class Settings(BaseModel):
    """A group of recipe keys. The docstring under a field is its `--help` text."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate values from a file, a command line or a caller."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            messages = dict.fromkeys(cls._format_error(detail) for detail in error.errors())
            raise UserError("\n".join(messages)) from None

    def get_values(self, group: type[Settings]) -> dict[str, Any]:
        """Return the values of the keys in `group`."""
        return {key: getattr(self, key) for key in group.model_fields}

    def get_non_default_values(self, group: type[Settings]) -> dict[str, Any]:
        """Return the values of the keys in `group` that differ from their defaults."""
        fields = group.model_fields.items()
        defaults = {key: field.get_default(call_default_factory=True) for key, field in fields}
        return {key: value for key, value in self.get_values(group).items() if value != defaults[key]}

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic would read `pool: true` as 1.
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError("This key does not take true or false")
        return value

    @classmethod
    def _format_error(cls, detail: Mapping[str, Any]) -> str:
        if not detail["loc"]:
            return str(detail["ctx"]["error"])
        key = str(detail["loc"][0])
        if key not in cls.model_fields:
            return f"Unknown key '{key}'.{format_suggestion(key, cls.model_fields)}"
        if detail["type"] == "missing":
            return f"The key '{key}' is required."
        return f"'{key}' cannot be {detail['input']!r}. {detail['msg'].removeprefix('Value error, ')}."
