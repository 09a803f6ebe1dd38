"""The common names of columns, and which column holds the text or the prediction."""

import re
from collections.abc import Iterable
from functools import lru_cache

from paracap.common.errors import UserError
from paracap.data.job_rows import STAMP

Names = tuple[str, ...]

# Names are compared without case, spaces or punctuation. Earlier ones win.
IMAGE_FILE_NAMES = (
    *("image", "img", "filename", "imagepath", "imgpath"),
    *("imagefile", "imagefilename", "imagename", "imgname"),
    *("filepath", "file", "path", "photo", "picture", "images", "jpg", "jpeg", "png", "webp"),
    *("imageurl", "imgurl"),
)
IMAGE_NAMES = (*IMAGE_FILE_NAMES, "url", "imageid", "imgid", "photoid", "customid", "id", "name")
ID_NAMES = ("imageid", "imgid", "photoid", "key", "id")
SPLIT_NAMES = ("split", "subset", "partition", "set")
SYSTEM_NAMES = ("system", "systemprompt", "systemmessage", "systeminstruction")
CHAT_NAMES = ("conversations", "conversation", "messages")
PROMPT_NAMES = ("prompt", "question", "instruction", "query", "prefix", "input", "human", "user")

# The following names may be plural or numbered.
CAPTION_NAMES = ("caption", "text", "paragraph", "txt", "imagecaption", "captiontext")
DESCRIPTION_NAMES = ("description", "sentence", "imagedescription")
ALT_TEXT_NAMES = ("alttext", "alt")
OTHER_TEXT_NAMES = (*ALT_TEXT_NAMES, "comment", "prompt", "raw", "reference", "title")
ANSWER_NAMES = ("completion", "response", "answer", "output", "suffix", "chosen", "assistant", "gpt")
LABEL_NAMES = ("label", "target", "gt", "groundtruth", "solution")
PREDICTION_NAMES = (
    *("prediction", "pred", "predict", "predicted", "hypothesis", "hyp", "generated", "generation"),
    "filteredresp",  # lmms-eval's `filtered_resps`.
    *(
        prefix + noun
        for prefix in ("pred", "predicted", "generated", "gen", "model")
        for noun in ("caption", "text", "description", "answer", "response", "output", "prediction")
    ),
)


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def format_names(names: Iterable[object]) -> str:
    return ", ".join(f"'{str(name)[:40]}'" for name in list(names)[:12])


def find_name(names: Names, choices: Iterable[str]) -> str | None:
    """Return the name that matches the earliest of `choices`."""
    by_normalized_name = {normalize_name(name): name for name in reversed(names)}
    return next((by_normalized_name[choice] for choice in choices if choice in by_normalized_name), None)


@lru_cache(maxsize=1024)
def get_base_name(name: str) -> str:
    """Normalize `name`, and remove a plural ending and a number: `Captions_2` gives `caption`."""
    return re.sub(r"(?<!si)s?\d*$", "", normalize_name(name))


def filter_names(names: Names, choices: Iterable[str]) -> Names:
    return tuple(name for name in names if get_base_name(name) in choices)


def find_text_columns(names: Names, answered_chats: Names) -> Names:
    """Return the columns of reference texts. `answered_chats` are the columns that have an assistant turn."""
    answers = filter_names(names, ANSWER_NAMES)
    has_prompt = find_name(names, PROMPT_NAMES)
    if found := filter_names(names, CAPTION_NAMES) or filter_names(names, DESCRIPTION_NAMES):
        # Visual question answering datasets keep the question in `text`.
        may_be_prompt = normalize_name(found[0]) == "text" and not has_prompt
        return _require_unambiguous(found + answers if may_be_prompt else found)
    if chat := find_name(answered_chats, CHAT_NAMES):
        return (chat,)
    if answered_chats:
        return _require_unambiguous(answered_chats)
    if answers and (has_prompt or find_name(names, CHAT_NAMES)):
        return filter_names(names, [min(map(get_base_name, answers), key=ANSWER_NAMES.index)])
    if chat := find_name(names, CHAT_NAMES):
        return (chat,)
    predictions = filter_names(names, PREDICTION_NAMES)
    found = filter_names(names, OTHER_TEXT_NAMES)
    if find_name(found, PROMPT_NAMES):  # Diffusion datasets keep the caption in `prompt`.
        found += predictions + filter_names(names, LABEL_NAMES)
    return _require_unambiguous(found or predictions)


def find_prediction_columns(names: Names, answered_chats: Names) -> Names:
    """Return the columns of a model's output. A name that can mean a prompt or a reference never matches."""
    if STAMP in names and "caption" in names:  # An output of `paracap caption` keeps its input's columns.
        return ("caption",)
    predictions = filter_names(names, PREDICTION_NAMES)
    outputs = filter_names(names, ("completion", "response", "output", "result"))
    # Beside a prediction, evaluation tools keep the reference in `answer`.
    answers = () if predictions else filter_names(names, ["answer"])
    captions = (
        filter_names(names, CAPTION_NAMES)
        or filter_names(names, DESCRIPTION_NAMES)
        or filter_names(names, ALT_TEXT_NAMES)
    )
    return _require_unambiguous(predictions + outputs + answers + captions or answered_chats)


def _require_unambiguous(names: Names) -> Names:
    if len(set(map(get_base_name, names))) > 1:
        raise UserError(f"Any of {format_names(names)} could be the text. Choose with --text_column.")
    return names
