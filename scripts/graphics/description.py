"""Expansion of the templates in words.yaml, whose header documents their syntax."""

import re
from dataclasses import dataclass
from pathlib import Path
from random import Random

import yaml
from PIL import Image

WORDS = yaml.safe_load(Path(__file__).with_name("words.yaml").read_text(encoding="utf-8"))


class ConstraintError(Exception):
    """A sampled layout or description violates a constraint and must be resampled."""


@dataclass(frozen=True)
class Graphic:
    """An RGB image and its descriptions. `key_text` is empty for an icon without text."""

    image: Image.Image
    kind: str
    paragraph: str
    alt_text: str
    key_text: str


def expand_template(template: str | list[str], facts: dict[str, str], rng: Random) -> str:
    """Expand `template`, or a random element if it is a list. `facts` takes precedence over rules."""

    def resolve_reference(match: re.Match[str]) -> str:
        name = match[1]
        if name[0].isdigit():
            return str(rng.randint(*map(int, name.split("-"))))
        return facts[name] if name in facts else expand_template(WORDS["rules"][name], facts, rng)

    text = template if isinstance(template, str) else rng.choice(template)
    text = re.sub(r"\(([^()]*)\)", lambda match: rng.choice(match[1].split("|")), text)
    text = re.sub(r"<([\w-]+)>", resolve_reference, text)
    return re.sub(r"\b([Aa])/an (?=([aeiou])?)", lambda match: match[1] + ("n " if match[2] else " "), text)


def describe_image(
    image: Image.Image, kind: str, variant: str, facts: dict[str, str], rng: Random
) -> Graphic:
    """Sample descriptions of `variant` until they satisfy the length limits."""
    templates = WORDS[kind][variant]
    for _ in range(30):
        paragraph = " ".join(expand_template(sentence, facts, rng) for sentence in templates["paragraph"])
        alt_text = expand_template(templates["alt"], facts, rng)
        if 25 <= len(paragraph.split()) <= 60 and len(alt_text) <= 120:
            return Graphic(image, kind, paragraph, alt_text, facts["key"])
    raise ConstraintError(f"the descriptions of variant {variant!r} violate the length limits")
