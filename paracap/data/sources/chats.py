"""Conversations in a row's cells, recognized by their structure and not by their key names."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from paracap.common.errors import UserError
from paracap.common.messages import History, Message
from paracap.common.plain_text import normalize_text
from paracap.data.sources.column_names import (
    ANSWER_NAMES,
    IMAGE_FILE_NAMES,
    IMAGE_NAMES,
    PROMPT_NAMES,
    find_name,
    format_names,
    normalize_name,
)

type Role = Literal["system", "user", "assistant"]
type RawMessage = tuple[str, object, Mapping[str, Any]]  # The speaker, the content and all fields.

USER_NAMES = (*PROMPT_NAMES, "prompter")
ASSISTANT_NAMES = (*ANSWER_NAMES, "model", "bot", "chatbot", "chatgpt", "ai", "agent")
ROLES: dict[str, Role | None] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(USER_NAMES, "user"),
    **dict.fromkeys(ASSISTANT_NAMES, "assistant"),
    **dict.fromkeys(("tool", "toolcall", "toolresponse", "function", "functioncall", "observation"), None),
}
ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "parts", "text", "message", "utterance")
IMAGE_KEY = re.compile(r"image|img|filedata|inlinedata")
IMAGE_REFERENCE_KEY = re.compile(rf"{IMAGE_KEY.pattern}|ur[li]|location|path|source|value|content|text")
# In the tags that have a path, the path is the only group that matches.
IMAGE_TAG = re.compile(
    r"(?:Picture \d+: ?)?(?:<img>(?:<ImageHere>|([^<>]*))</img>|<img\s[^<>]*?src=[\"']([^\"']*)[^<>]*>"
    r"|\(<image>\./</image>\)|<\|?image(?:[_ ]\d+|_pad|_placeholder|here)?\|?>|</image>"
    r"|!\[[^\[\]]*\]\(([^()]+)\)|<\|vision_(?:start|end)\|>|<start_of_image>|\[IMG\])",
    re.IGNORECASE,
)


class Turn(NamedTuple):
    role: Role
    text: str
    images: tuple[Any, ...] = ()
    """Paths, URLs or embedded images. None is a placeholder for the image in the row's image column."""
    is_target: bool = True
    """False for an assistant turn that is context only."""


class Conversation(NamedTuple):
    history: History
    prompt: str
    answer: str | None
    images: list[Any]
    """The images that the turns name."""
    has_later_answers: bool


def is_chat(cell: object) -> bool:
    return next(_find_messages(cell), None) is not None


def is_turn_list(value: object) -> bool:
    """Whether the items of `value` are the turns of one conversation, as opposed to rows."""
    if not isinstance(value, list) or not value:
        return False
    if _read_pair(value[0]):  # Pairs that each name their own image are rows.
        return len(value) == 1 or not all(
            any(any(turn.images) for turn in read_turns([item])) for item in value
        )
    return bool(is_standard_message(value[0]) or _find_role_key(value) or _read_role_items(value))


def has_answer(cell: object) -> bool:
    return any(ROLES.get(normalize_name(speaker)) == "assistant" for speaker, _, _ in _find_messages(cell))


def is_standard_message(value: object) -> bool:
    """Whether `value` is certain to be one message, without the evidence of the messages around it."""
    return isinstance(value, dict) and any(
        isinstance(value.get(role_key), str) and content_key in value
        for role_key in ROLE_KEYS
        for content_key in CONTENT_KEYS[:3]
    )


def read_turns(cell: object) -> Iterator[Turn]:
    """Yield the turns in `cell`, at any depth, without tool calls and their results."""
    for speaker, content, message in _find_messages(cell):
        if normalize_name(speaker) not in ROLES:
            raise UserError(f"The chat role '{speaker[:40]}' is unknown. Use system, user or assistant.")
        if role := ROLES[normalize_name(speaker)]:
            attachments = [value for key, value in message.items() if IMAGE_KEY.match(key) and value]
            turn = create_turn(role, [content, *({"image": image} for image in _flatten(attachments))])
            is_masked = any(message.get(key) == 0 for key in ("weight", "loss_weight", "loss"))
            yield turn._replace(is_target=not is_masked)


def create_turn(role: Role, content: object) -> Turn:
    """Create a turn from `content`: a string, a content part or a list of those."""
    texts: list[str] = []
    images: list[Any] = []
    for part in _flatten(content):
        if isinstance(part, dict) and _is_image_part(part):
            images.append(_find_image_reference(part))
        elif isinstance(part, dict):
            if "text" in str(part.get("type") or "text") and not part.get("thought"):
                inner = create_turn(role, next(filter(None, map(part.get, CONTENT_KEYS)), None))
                texts.append(inner.text)
                images += inner.images
        elif part is not None:
            texts.append(IMAGE_TAG.sub("", str(part)))
            images += [next(filter(None, tag.groups()), None) for tag in IMAGE_TAG.finditer(str(part))]
    return Turn(role, "\n".join(filter(None, texts)).strip(), tuple(images))


def build_conversation(turns: list[Turn]) -> Conversation:
    """Split `turns` at the first answer that follows the image. Without one, every turn is context."""
    image_index = next((index for index, turn in enumerate(turns) if turn.images), None)
    if image_index is None:
        image_index = next((index for index, turn in enumerate(turns) if turn.role == "user"), 0)
    answer_indices = [
        index
        for index, turn in enumerate(turns)
        if index >= image_index and turn.role == "assistant" and turn.is_target and turn.text
    ]
    end = answer_indices[0] if answer_indices else len(turns)
    messages = _merge_turns(turns[:end])
    prompt = messages.pop().text if messages and messages[-1].role == "user" else ""
    images = [image for turn in turns[: end + 1] for image in turn.images if image]
    answer = turns[end].text if answer_indices else None
    return Conversation(tuple(messages), prompt, answer, images, len(answer_indices) > 1)


def _merge_turns(turns: Iterable[Turn]) -> list[Message]:
    """Join adjacent turns of one role, as when the image and the question are separate messages."""
    messages: list[Message] = []
    for turn in turns:
        text, has_image = normalize_text(turn.text), bool(turn.images) and turn.role == "user"
        if messages and messages[-1].role == turn.role:
            previous = messages.pop()
            text, has_image = f"{previous.text}\n{text}".strip(), has_image or previous.has_image
        if text or has_image:
            messages.append(Message(turn.role, text, has_image))
    return messages


def _find_messages(value: object) -> Iterator[RawMessage]:
    if isinstance(value, str):
        if value[:1] == "[" and value[1:].lstrip().startswith("{"):
            yield from _find_messages(_parse_literal(value))
    elif isinstance(value, list):
        if role_key := _find_role_key(value):
            content_key = _find_content_key(value, role_key)
            for item in value:
                yield item[role_key], item.get(find_name(tuple(item), CONTENT_KEYS) or content_key), item
        elif messages := _read_role_items(value):
            yield from messages
        else:
            for item in value:
                yield from _read_pair(item) or _find_messages(item)
    elif isinstance(value, dict):
        if is_standard_message(value):
            role_key = next(key for key in ROLE_KEYS if isinstance(value.get(key), str))
            yield value[role_key], value[_find_content_key([value], role_key)], value
        elif any(isinstance(value.get(key), list) for key in ROLE_KEYS):
            # `datasets` stores a `Sequence` of objects as an object of lists.
            columns = {key: column for key, column in value.items() if isinstance(column, list)}
            rows = zip(*columns.values(), strict=False)
            yield from _find_messages([dict(zip(columns, row, strict=True)) for row in rows])
        else:
            for item in value.values():
                yield from _find_messages(item)


def _find_role_key(items: list[Any]) -> str | None:
    """Return the key whose values are roles. An unusual key must name both the user and the assistant."""
    if not items or not all(isinstance(item, dict) for item in items):
        return None
    for key, value in items[0].items():
        if not isinstance(value, str) or normalize_name(value) not in ROLES:
            continue
        speakers = [normalize_name(str(item.get(key))) for item in items]
        has_both_roles = {"user", "assistant"} <= set(map(ROLES.get, speakers))
        # Rows of a table may also have a column such as `"source": "human"`.
        are_rows = all(find_name(tuple(item), (*IMAGE_FILE_NAMES, "imageid")) for item in items)
        if ROLES.keys() >= set(speakers) and (key in ROLE_KEYS or has_both_roles) and not are_rows:
            return str(key)
    return None


def _find_content_key(messages: list[dict[str, Any]], role_key: str) -> str:
    """Return the key of the text: one with a common name, or else the only one whose value varies."""
    keys = tuple(dict.fromkeys(key for message in messages for key in message if key != role_key))
    if key := find_name(keys, CONTENT_KEYS):
        return key
    varying_keys = [
        key
        for key in keys
        if not find_name((key,), IMAGE_NAMES)
        and all(isinstance(message.get(key), str | list) for message in messages)
        and (len(messages) == 1 or any(message[key] != messages[0][key] for message in messages))
    ]
    if len(varying_keys) > 1:
        raise UserError(
            f"Any of {format_names(varying_keys)} could be a chat message's text. Name it 'content'."
        )
    return next(iter(varying_keys), "")


def _read_role_items(items: list[Any]) -> list[RawMessage]:
    """Read a list of `["user", TEXT]` or of `{"user": TEXT}`, which must have both speakers."""
    messages: list[RawMessage] = []
    for item in items:
        match [*item.items()] if isinstance(item, dict) else [item]:
            case [[str(speaker), content]] if normalize_name(speaker) in ROLES:
                messages.append((speaker, content, {}))
            case _:
                return []
    roles = {ROLES[normalize_name(speaker)] for speaker, _, _ in messages}
    return messages if {"user", "assistant"} <= roles else []


def _read_pair(item: object) -> list[RawMessage]:
    """Read `{"user": ..., "assistant": ...}`. An object that names an image is a row, and not a pair."""
    keys = tuple(item) if isinstance(item, dict) else ()
    user_key = keys and find_name(keys, (*USER_NAMES, "q"))
    assistant_key = user_key and find_name(keys, (*ASSISTANT_NAMES, "a"))
    if not isinstance(item, dict) or not assistant_key or find_name(keys, IMAGE_NAMES):
        return []
    system: list[RawMessage] = [("system", item["system"], {})] if item.get("system") else []
    return [*system, ("user", item[user_key], {}), ("assistant", item[assistant_key], {})]


def _parse_literal(text: str) -> object:
    """Parse a list that a CSV or Parquet file stores as a string, in JSON or as pandas writes it."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return None


def _flatten(value: object) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _flatten(item)
    else:
        yield value


def _is_image_part(part: dict[str, Any]) -> bool:
    if part.get("type"):
        return bool(IMAGE_KEY.search(normalize_name(str(part["type"]))))
    return any(IMAGE_KEY.match(normalize_name(key)) and value for key, value in part.items())


def _find_image_reference(value: object) -> Any:
    match value:
        case str() | {"bytes": bytes()}:
            return value
        case {"data": str(data)}:
            return f"data:;base64,{data}"
        case dict():
            inner = (item for key, item in value.items() if IMAGE_REFERENCE_KEY.search(normalize_name(key)))
            return next(filter(None, map(_find_image_reference, inner)), None)
    return None
