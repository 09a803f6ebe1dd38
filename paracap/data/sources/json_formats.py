"""Reading rows from the common JSON and JSON Lines layouts of caption data."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path
from typing import Any

from paracap.common.errors import warn_left_out
from paracap.common.text_files import iter_json_values
from paracap.data.image_files import is_image_name
from paracap.data.sources.chats import is_standard_message, is_turn_list
from paracap.data.sources.column_names import (
    ANSWER_NAMES,
    CAPTION_NAMES,
    ID_NAMES,
    IMAGE_FILE_NAMES,
    IMAGE_NAMES,
    PREDICTION_NAMES,
    filter_names,
    find_name,
    normalize_name,
)
from paracap.data.sources.columns import NoSuchColumn, Row, find_chat_columns
from paracap.data.sources.splits import ALIASES

OFFICIAL_ID = "official id"  # A key for the id that a format gives an image, beside its file name.


def read_json_rows(path: Path, encoding: str | None, *, any_keys: bool) -> Iterator[tuple[str, Row]]:
    """Yield each row with its position. `any_keys` also accepts `{"42": "text"}`, which may be a config."""
    for line, value in iter_json_values(path, encoding):
        try:
            rows = _iter_mapped_rows(value) if any_keys and _is_mapping(value) else _iter_rows(value)
            for number, row in enumerate(rows, 1):
                position = f"line {line}" if row is value else f"item {number}"
                if not isinstance(row, dict):
                    raise NoSuchColumn(f'{path}, {position}: expected {{"image": ..., "caption": ...}}.')
                yield position, row
        except (KeyError, TypeError) as error:
            raise NoSuchColumn(f"{path} has COCO's layout, but a field is invalid: {error}.") from error


def _iter_rows(value: Any) -> Iterator[Any]:
    match value:
        case [{"data": dict(), "annotations": list()}, *_]:
            yield from _iter_label_studio_rows(value)
        case [first, *_] if is_standard_message(first):
            yield {"messages": value}
        case list():
            yield from map(_flatten_row, value)
        case {"images": [{"file_name": _, "id": _}, *_], "annotations": list()}:
            yield from _iter_coco_rows(value)
        case {"annotations": [{"image_id": _}, *_] | []} if "image" not in value:
            yield from filterfalse(_is_flagged, value["annotations"])
            _warn_of_flagged(value["annotations"])
        case {"images": [{"filename": _, "sentences": _}, *_]}:
            yield from map(_convert_karpathy_row, value["images"])
        case dict() if _contains_rows(value) or _is_row_mapping(value):
            yield from _iter_mapped_rows(value)
        case dict() if any(key.lower() in ALIASES and _contains_rows(value[key]) for key in value):
            for split in filter(lambda key: _contains_rows(value[key]), value):
                yield from ({**row, "split": split} for row in _iter_rows(value[split]))
        case dict() if inner := _unwrap_rows(value):
            yield from _iter_rows(inner)
        case _:
            yield _flatten_row(value)


def _flatten_row(row: Any) -> Any:
    match row:
        case [first, *_] if is_standard_message(first):
            return {"messages": row}
        case {"doc": dict(document), "filtered_resps": outputs}:  # lmms-eval's `--log_samples`.
            image_key = find_name(tuple(document), IMAGE_NAMES)
            if image_key is None:
                return document | {"filtered_resps": outputs}
            return {image_key: document[image_key], "filtered_resps": outputs}
    return row


def _is_mapping(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and {normalize_name(key) for key in value}.isdisjoint(
            {*IMAGE_NAMES, *ID_NAMES, *ANSWER_NAMES, "annotations"}
        )
        and not any(map(is_turn_list, value.values()))
        and all(isinstance(texts, str | list) and not _contains_rows(texts) for texts in value.values())
    )


def _iter_mapped_rows(mapping: dict[str, Any]) -> Iterator[Row]:
    has_captions = any(isinstance(inner, dict) and "caption" in inner for inner in mapping.values())
    for name, inner in mapping.items():
        if not isinstance(inner, dict):
            yield {"messages" if is_turn_list(inner) else "caption": inner, "image": name}
        elif not is_image_name(name) and find_name(tuple(inner), (*IMAGE_FILE_NAMES, "imageid")):
            yield inner
        else:  # kohya's metadata also lists the images that have tags and no caption.
            yield {**({"caption": None} if has_captions else {}), **inner, "image": name}


def _is_row_mapping(value: dict[str, Any]) -> bool:
    """Whether `value` maps ids to objects with a text, as kohya's `meta_cap.json` does."""
    return (
        all(isinstance(row, dict) for row in value.values())
        and find_name(tuple(value), IMAGE_NAMES) is None
        and any(
            filter_names(tuple(row), CAPTION_NAMES + PREDICTION_NAMES) or find_chat_columns(row).answered
            for row in value.values()
        )
    )


def _contains_rows(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value) and all(map(is_image_name, value))
    if not isinstance(value, list) or not value:
        return False
    return is_turn_list(value[0]) or (isinstance(value[0], dict) and not is_turn_list(value))


def _unwrap_rows(wrapper: dict[str, Any]) -> Any:
    """Return the rows in `{"data": [...]}`, but not the texts in `{"image": ..., "captions": [...]}`."""
    inner = [value for value in wrapper.values() if _contains_rows(value)]
    scalars = {normalize_name(key) for key, value in wrapper.items() if isinstance(value, str | int)}
    names_an_image = (scalars - {"name"}).intersection(IMAGE_NAMES)  # A dataset may well have a name.
    has_text = scalars.intersection(CAPTION_NAMES + ANSWER_NAMES + PREDICTION_NAMES)
    is_row = names_an_image or has_text or any(map(is_turn_list, wrapper.values()))
    return inner[0] if len(inner) == 1 and not is_row else None


def _iter_coco_rows(document: dict[str, Any]) -> Iterator[Row]:
    captions = defaultdict(list)
    flagged = []
    for annotation in document.pop("annotations"):
        if _is_flagged(annotation):
            flagged.append(annotation)
        else:
            captions[str(annotation["image_id"])].append(annotation["caption"])
    for image in document["images"]:
        id = str(image["id"])
        yield {"image": image["file_name"], "caption": captions.pop(id, []), OFFICIAL_ID: id}
    for id, texts in captions.items():  # Their images are not listed, and so have only an id.
        yield {"image": id, "caption": texts, OFFICIAL_ID: id}
    _warn_of_flagged(flagged)


def _is_flagged(annotation: dict[str, Any]) -> bool:
    """Return whether it is flagged as spam or as a canned answer. VizWiz's own tools exclude these too."""
    return bool(annotation.get("is_rejected") or annotation.get("is_precanned"))


def _warn_of_flagged(annotations: list[dict[str, Any]]) -> None:
    texts = [repr(annotation["caption"]) for annotation in annotations if _is_flagged(annotation)]
    warn_left_out(texts, "texts that are flagged as rejected or precanned")


def _iter_label_studio_rows(tasks: list[dict[str, Any]]) -> Iterator[Row]:
    """Yield a column for each text area of the form. Drafts, predictions and skipped tasks are ignored."""
    answers: list[dict[str, list[str]]] = [defaultdict(list) for _ in tasks]
    for task, fields in zip(tasks, answers, strict=True):
        for annotation in task["annotations"]:
            for result in () if annotation.get("was_cancelled") else annotation["result"]:
                if result.get("type") == "textarea":
                    fields[result["from_name"]] += result["value"]["text"]
    names = sorted({name for fields in answers for name in fields})
    for task, fields in zip(tasks, answers, strict=True):
        data = {key: value for key, value in task["data"].items() if normalize_name(key) not in CAPTION_NAMES}
        yield data | {name if len(names) > 1 else "caption": fields[name] for name in names}


def _convert_karpathy_row(image: dict[str, Any]) -> Row:
    row = {"image": image["filename"], "caption": image["sentences"], OFFICIAL_ID: image.get("cocoid", "")}
    return {**row, "split": image["split"]} if "split" in image else row
