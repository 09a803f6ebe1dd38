"""Finding the image, the texts and the split among a row's columns."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from paracap.common.errors import UserError, format_suggestion
from paracap.common.plain_text import normalize_text
from paracap.config.data import PredictionSource, SourceSettings
from paracap.config.prompting import fill_template, list_template_columns
from paracap.data.image_files import is_image_name
from paracap.data.job_rows import RELATIVE_TO, STAMP
from paracap.data.sources import chats
from paracap.data.sources.cells import (
    cache_image,
    decode_embedded_image,
    parse_image_name,
    parse_object_names,
    parse_texts,
)
from paracap.data.sources.chats import Conversation
from paracap.data.sources.column_names import (
    ANSWER_NAMES,
    CHAT_NAMES,
    ID_NAMES,
    IMAGE_FILE_NAMES,
    IMAGE_NAMES,
    PROMPT_NAMES,
    SPLIT_NAMES,
    SYSTEM_NAMES,
    Names,
    filter_names,
    find_name,
    find_prediction_columns,
    find_text_columns,
    format_names,
    normalize_name,
)
from paracap.data.sources.index import Entry
from paracap.data.sources.splits import parse_split

Row = Mapping[str, Any]

OBJECTS = "objects"
HISTORY = "history"  # Alpaca's and ms-swift's earlier turns, as `[question, answer]` pairs.
# Columns whose turns are never the answer.
CONTEXT_NAME = re.compile(rf"(?i)rejected|^system|^{HISTORY}$")
# A list of captions may record who wrote each one, as `"source": "human"`, which is not a role.
CAPTION_LIST_NAME = re.compile(r"(?i)caption|sentence|reference")
UNLABELLED = "?"  # A placeholder for a row's text, when only its image and its prompt are needed.


class NoSuchColumn(UserError):
    """The rows are not image captions, or their columns must be named."""


class EmptyPromptCell(UserError):
    """A `{column}` of the prompt is empty, so the model would be asked an incomplete question."""


class ChatColumns(NamedTuple):
    """The columns of one row that contain chat turns."""

    answered: Names = ()
    """Those with an assistant turn."""
    unanswered: Names = ()


NO_CHATS = ChatColumns()


@dataclass(frozen=True)
class Columns:
    image: str
    """Without an image column, the conversation or the prompt, which may name the image."""
    texts: Names
    split: str | None
    id: str | None = None
    prompts: Names = ()
    """The columns that precede the answer, in order: a question and its input, or chat turns."""
    template: str | None = None
    """The user's prompt template, which overrides the data's prompts."""
    unlabelled: bool = False
    objects: str | None = None
    chats: Names = ()
    """The columns of `texts` and `prompts` that contain chat turns."""
    system: str | None = None
    is_image_explicit: bool = False
    """Whether the `image_column` setting selected `image`."""

    def __str__(self) -> str:
        texts = f", text in {format_names(self.texts)}" if self.texts else ""
        split = f", split in '{self.split}'" if self.split else ""
        return f"image in '{self.image}'{texts}{split}"

    def get_split(self, row: Row) -> str | None:
        return parse_split(row.get(self.split)) if self.split else None

    def create_entry(self, row: Row, conversation: Conversation | None = None) -> Entry:
        """Return the entry for `row`. Pass `conversation` if `read_conversation` has already read it."""
        conversation = conversation or self.read_conversation(row)
        entry = self.read_texts(row, conversation)
        image = self.get_image(row, conversation)
        if data := decode_embedded_image(image):
            path = cache_image(data)
            entry.name, entry.image = path.name, str(path)
        else:
            entry.name = parse_image_name(image)
        entry.split = self.get_split(row)
        if self.id and isinstance(row_id := row.get(self.id), str | int):
            entry.row_id = str(row_id)
        if self.objects:
            entry.objects = parse_object_names(row.get(self.objects))
        return entry

    def read_conversation(self, row: Row) -> Conversation | None:
        """Return the row's system message, earlier turns, prompt and answer, or None for a plain caption."""
        if not (self.prompts or self.chats):
            return None
        turns = [chats.create_turn("system", row[self.system])] if self.system else []
        turns += _read_history(row.get(HISTORY))
        for name in self.prompts:
            turns += (
                chats.read_turns(row[name]) if name in self.chats else [chats.create_turn("user", row[name])]
            )
        turns = [turn._replace(is_target=False) for turn in turns]
        for name in self.texts:
            turns += chats.read_turns(row[name]) if name in self.chats else ()
        return chats.build_conversation(turns)

    def read_texts(self, row: Row, conversation: Conversation | None) -> Entry:
        """Return an entry without an image: the texts, and the prompt and history of each."""
        name = self.texts[0] if self.texts else ""
        if self.unlabelled:
            texts = [UNLABELLED]
        elif conversation and name in self.chats:
            texts = [] if conversation.answer is None else [conversation.answer]
        elif normalize_name(name) in CHAT_NAMES and row[name] and isinstance(row[name], list):
            raise UserError(f"The turns in '{name}' have no roles. Give each a 'role' and a 'content'.")
        else:
            texts = [text for column in self.texts for text in parse_texts(row.get(column))]
        entry = Entry("", texts)
        if self.template:
            try:
                entry.prompts = (fill_prompt(self.template, row),) * len(texts)
            except EmptyPromptCell:
                if not self.unlabelled and any(map(str.strip, texts)):
                    raise
                entry.prompts = ("",) * len(texts)  # A caption job reports the row, and continues.
        elif conversation:
            entry.prompts = (conversation.prompt,) * len(texts)
        if conversation and conversation.history:
            entry.histories = (conversation.history,) * len(texts)
        return entry

    def get_image(self, row: Row, conversation: Conversation | None) -> Any:
        """Return the cell or the message part that gives the image. A text-only conversation has none."""
        cell = None if self.image in self.texts + self.prompts else row.get(self.image)
        if not conversation or self.is_image_explicit or (cell and not self.chats):
            return cell
        name = normalize_name(self.image)
        if cell and name in IMAGE_FILE_NAMES:
            return cell
        file_names = [value for value in row.values() if _is_image_file(value)]
        if conversation.images or len(file_names) == 1:
            return conversation.images or file_names[0]
        if file_names:
            raise UserError("Several columns name an image file. Choose with --image_column.")
        # A conversation's `id` is its own, whereas that of a row of captions may be its image's.
        return None if name in ("id", "name") else cell


def _is_image_file(cell: object) -> bool:
    match cell:
        case str():
            return is_image_name(cell.partition("?")[0])
        case [inner, *_] | {"path": inner}:
            return _is_image_file(inner)
    return False


def _read_history(cell: object) -> Iterator[chats.Turn]:
    yield from chats.read_turns(cell)
    for pair in cell if isinstance(cell, list) else ():
        if isinstance(pair, list) and len(pair) == 2:
            yield from (chats.create_turn("user", pair[0]), chats.create_turn("assistant", pair[1]))


def find_chat_columns(row: Row) -> ChatColumns:
    names = [name for name, cell in row.items() if _is_chat_column(name, cell)]
    if not names:
        return NO_CHATS
    # In prompt-completion data, the prompt may contain earlier answers.
    has_completion = filter_names(tuple(row), ANSWER_NAMES)
    answered = tuple(
        name
        for name in names
        if chats.has_answer(row[name]) and not (has_completion and normalize_name(name) in PROMPT_NAMES)
    )
    return ChatColumns(answered, tuple(name for name in names if name not in answered))


def _is_chat_column(name: str, cell: Any) -> bool:
    if not cell or (isinstance(cell, str) and cell[0] != "[") or CONTEXT_NAME.search(name):
        return False
    if CAPTION_LIST_NAME.search(name):
        return isinstance(cell, list) and chats.is_standard_message(cell[0])
    return chats.is_chat(cell)


@lru_cache(maxsize=256)
def find_columns(names: Names, settings: SourceSettings, chat_columns: ChatColumns = NO_CHATS) -> Columns:
    """Assign roles to the columns `names`. `chat_columns` is the result of `find_chat_columns` for a row."""
    is_job_output = {STAMP, RELATIVE_TO, "path", "caption"} <= set(names)
    if is_job_output:  # Its other columns are those of the job's input.
        defaults = {"image_column": "path", "text_column": "caption"}
        unset = {key: name for key, name in defaults.items() if not getattr(settings, key)}
        settings = settings.model_copy(update=unset)
    texts = _find_texts(names, settings, chat_columns)
    prompts = _find_prompts(names, texts, chat_columns)
    chat_names = tuple(
        name for name in texts + prompts if name in chat_columns.answered + chat_columns.unanswered
    )
    explicit_image = _find_explicit_column(names, settings.image_column, "image")
    image = explicit_image or find_name(names, IMAGE_NAMES)
    is_image_explicit = bool(settings.image_column)
    if isinstance(settings, PredictionSource) and not is_image_explicit:  # An id is enough to pair them.
        image = image or find_name(names, ID_NAMES)
        is_image_explicit = bool(image)
    image = image or next(iter(chat_names + prompts), None)
    if not image or (settings.needs_texts and not texts):
        role = "text" if image else "image"
        raise NoSuchColumn(f"No {role} column among {format_names(names)}. Name it with --{role}_column.")
    return Columns(
        image=image,
        texts=texts,
        split=_find_explicit_column(names, settings.split_column, "split") or find_name(names, SPLIT_NAMES),
        id=find_name(names, ID_NAMES),
        prompts=tuple(name for name in prompts if name != explicit_image),
        template=settings.prompt,
        unlabelled=not settings.needs_texts,
        objects=find_name(names, [OBJECTS]),
        chats=chat_names,
        system=find_name(names, SYSTEM_NAMES),
        is_image_explicit=is_image_explicit,
    )


def _find_texts(names: Names, settings: SourceSettings, chat_columns: ChatColumns) -> Names:
    explicit = _find_explicit_column(names, settings.text_column, "text")
    if not settings.needs_texts:  # Only the prompt before the first answer is used.
        chat = find_name(chat_columns.answered, CHAT_NAMES)
        return (chat,) if chat else chat_columns.answered[:1]
    if explicit:
        return (explicit,)
    if isinstance(settings, PredictionSource):
        return find_prediction_columns(names, chat_columns.answered)
    in_prompt = {find_name(names, [normalize_name(name)]) for name in list_template_columns(settings.prompt)}
    return find_text_columns(tuple(name for name in names if name not in in_prompt), chat_columns.answered)


def _find_prompts(names: Names, texts: Names, chat_columns: ChatColumns) -> Names:
    """Return the columns that `texts` answers. A plain caption answers none."""
    is_chat = bool(texts) and texts[0] in chat_columns.answered + chat_columns.unanswered
    is_answer = bool(filter_names(texts, ANSWER_NAMES))
    if is_chat and normalize_name(texts[0]) in CHAT_NAMES:
        return ()
    if chat_columns.unanswered and (is_chat or is_answer or not texts):
        return tuple(name for name in chat_columns.unanswered if name not in texts)[:1]
    if is_answer and (prompt := find_name(names, PROMPT_NAMES)):
        has_input = normalize_name(prompt) == "instruction" and "input" in names  # Alpaca's format.
        return (prompt, "input") if has_input else (prompt,)
    return ("prompt",) if texts and STAMP in names and "prompt" in names else ()


def fill_prompt(template: str, row: Row) -> str:
    """Return `template` with each `{column}` filled from `row`."""

    def get_cell_text(requested: str) -> str:
        name = requested if requested in row else find_name(tuple(row), [normalize_name(requested)])
        if name is None:
            raise UserError(
                f"The prompt takes {{{requested}}}, which is not among the columns {format_names(row)}."
                f"{format_suggestion(requested, list(row))} For a brace itself, write it twice."
            )
        if not (words := _format_cell(row[name])):
            raise EmptyPromptCell(f"The prompt takes {{{name}}}, which is empty in this row.")
        return words

    return fill_template(template, get_cell_text)


def _format_cell(cell: object) -> str:
    if isinstance(cell, list):
        return ", ".join(map(_format_cell, cell))
    if cell is None or cell != cell:  # NaN, as pandas writes an empty cell.
        return ""
    is_whole = isinstance(cell, float) and cell.is_integer()
    return unicodedata.normalize("NFC", normalize_text(f"{cell:.0f}" if is_whole else str(cell)))


def _find_explicit_column(names: Names, requested: str | None, role: str) -> str | None:
    if requested is None or requested in names:
        return requested
    if found := find_name(names, [normalize_name(requested)]):
        return found
    suggestion = format_suggestion(requested, names)
    raise NoSuchColumn(f"--{role}_column '{requested}' is not among {format_names(names)}.{suggestion}")
