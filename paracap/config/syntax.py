"""The YAML parser for recipes, studies and option values."""

import re
from typing import Any

import yaml

from paracap.common.errors import UserError


class _Loader(yaml.SafeLoader):
    """Rejects duplicate keys, and parses scientific notation and leading zeros as decimal numbers."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise UserError(f"line {key.start_mark.line + 1} repeats the key '{key.value}'. Keep one.")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 5e-5 as text, and 010 as eight.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]+[eE][-+]?\d+$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    except yaml.MarkedYAMLError as error:
        mark: Any = error.context_mark or error.problem_mark
        line = mark.buffer.rstrip("\0").split("\n")[mark.line : mark.line + 1]
        location = f"line {mark.line + 1}, {''.join(line)!r}"  # Quoted so that tabs and odd spaces show.
        raise UserError(f"{origin} is not valid YAML at {location}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None
