"""The families of vision-language models that paracap runs, by transformers' `model_type`."""

from typing import Any

from paracap.models.vision_language.families.blip import Blip
from paracap.models.vision_language.families.florence import Florence
from paracap.models.vision_language.families.gemma import Gemma
from paracap.models.vision_language.families.git import Git
from paracap.models.vision_language.families.idefics import Idefics
from paracap.models.vision_language.families.llava import Llava, Pixtral
from paracap.models.vision_language.families.qwen import Qwen
from paracap.models.vision_language.family import Family

FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), Qwen),
    "gemma3": Gemma,
    "llava": Llava,
    "blip": Blip,
    "git": Git,
    "florence2": Florence,
}


def get_family(config: Any) -> type[Family]:
    """Return the family of a model whose `model_type` is in `FAMILIES`. Pixtral's is "llava"."""
    return Pixtral if config.vision_config.model_type == "pixtral" else FAMILIES[config.model_type]
