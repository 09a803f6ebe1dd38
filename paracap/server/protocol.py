"""Parsing request bodies: OpenAI's chat completion request, and an uploaded file."""

import base64
import uuid
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import unquote

from pydantic import AliasChoices, BaseModel, Field, ValidationError
from python_multipart import create_form_parser
from python_multipart.exceptions import FormParserError

from paracap.common.messages import ChatPrompt, Message
from paracap.config.decoding import MAX_SCALE, Decoding
from paracap.config.prompting import escape_template
from paracap.engine.protocol import CaptionRequest, SamplingParams
from paracap.server.errors import APIError
from paracap.server.limits import MAX_BODY_BYTES, MAX_PROMPT_CHARACTERS

SETTING_KEYS = ("style", *Decoding.model_fields)
SAMPLING_KEYS = {"seed", "min_p", "presence_penalty", "frequency_penalty"}
# Each asks for an output that the server cannot give, so ignoring it would be wrong.
UNSUPPORTED_KEYS = (
    *("logprobs", "top_logprobs", "logit_bias", "audio", "web_search_options"),
    *("max_image_tiles", "prompt", "system_prompt"),
)
# Other servers' keys that are ignored, and are similar enough to a supported key to be taken for a typo.
FOREIGN_KEYS = ("mode", "top_a", "typical_p", "max_length", "min_length", "repetition_penalty_range")
TYPO_SIMILARITY = 0.8
ROLES: dict[str, Literal["system", "user", "assistant"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "tool": "user",
    "function": "user",
    "assistant": "assistant",
}


class ParsedRequest(NamedTuple):
    request: CaptionRequest
    include_usage: bool = False


class _ImageURL(BaseModel):
    url: str


class _ContentPart(BaseModel):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: _ImageURL | str | None = None


class _ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "tool", "function", "assistant"]
    content: list[_ContentPart] | str | None = None

    def get_text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        return "\n".join(part.text for part in self.content if part.type == "text" and part.text)

    def get_image_urls(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else []
        images = [part.image_url or "" for part in parts if part.type == "image_url"]
        return [image if isinstance(image, str) else image.url for image in images]


class _ChatRequest(BaseModel, extra="allow"):
    messages: list[_ChatMessage]
    model: Any = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_new_tokens: int | None = Field(None, validation_alias=AliasChoices("min_new_tokens", "min_tokens"))
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty", "rep_pen")
    )
    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, ge=0)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    seed: int | None = None
    stop: Annotated[list[str], Field(max_length=32)] | str | None = None
    n: Literal[1] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    tool_choice: Any = None
    function_call: Any = None


def parse_chat_request(body: bytes) -> ParsedRequest:
    try:
        chat = _ChatRequest.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        param = str(problem["loc"][0]) if problem["loc"] else None
        raise APIError(f"{f'In {param!r}: ' if param else ''}{problem['msg']}.", param=param) from None
    _check_keys(chat)
    image_url, (*history, last) = _parse_messages(chat.messages)
    stop = [chat.stop] if isinstance(chat.stop, str) else chat.stop or []
    request = CaptionRequest(
        f"chatcmpl-{uuid.uuid4().hex}",
        _decode_image_url(image_url),
        ChatPrompt(history=tuple(history)),
        _get_settings(chat) | _to_prompt_setting(last.text),
        SamplingParams(
            stop=tuple(filter(None, stop)), **chat.model_dump(include=SAMPLING_KEYS, exclude_none=True)
        ),
        stream=bool(chat.stream),
    )
    return ParsedRequest(request, bool((chat.stream_options or {}).get("include_usage")))


def _check_keys(chat: _ChatRequest) -> None:
    """Reject unsupported and misspelt keys. Clients send many others, for other servers: ignore those."""
    for key in ("tool_choice", "function_call"):
        if getattr(chat, key) not in (None, "auto", "none"):
            raise APIError(f"This server calls no tools, so '{key}' must be 'auto' or 'none'.", param=key)
    supported_keys = [*_ChatRequest.model_fields, *SETTING_KEYS]
    known_keys = {*supported_keys, *UNSUPPORTED_KEYS, *FOREIGN_KEYS, "min_tokens", "repeat_penalty"}
    extra = chat.model_extra or {}
    if len(extra) > 256:  # The similarity search is slow.
        raise APIError(f"The request has {len(extra):,} unknown keys.")
    for key, value in extra.items():
        if value and key in UNSUPPORTED_KEYS:
            raise APIError(f"This server describes images, and does not support '{key}'.", param=key)
        similar_keys = get_close_matches(key[:64].lower(), supported_keys, 1, TYPO_SIMILARITY)
        if similar_keys and key not in known_keys:
            raise APIError(f"Unknown key '{key}'. Did you mean '{similar_keys[0]}'?", param=key)


def _get_settings(chat: _ChatRequest) -> dict[str, Any]:
    """Translate OpenAI's and vLLM's conventions into decoding keys."""
    settings = chat.model_dump(include=set(SETTING_KEYS) - {"temperature"}, exclude_none=True)
    if (max_tokens := chat.max_completion_tokens or chat.max_tokens or 0) > 0:  # 0 and -1 mean no limit.
        settings["max_new_tokens"] = max_tokens
    if chat.top_k == -1:
        settings["top_k"] = 0
    if chat.top_p == 0:  # Only the likeliest token remains.
        settings |= {"top_p": 1.0, "top_k": 1}
    if chat.temperature is None:
        return settings
    if chat.temperature < 1 / MAX_SCALE:
        return {"do_sample": False} | settings
    return {"do_sample": True, "top_k": 0, "temperature": chat.temperature} | settings


def _parse_messages(chat_messages: list[_ChatMessage]) -> tuple[str, list[Message]]:
    """Return the URL of the most recent image, and the messages, the last of which is the user's."""
    if sum(len(message.get_text()) for message in chat_messages) > MAX_PROMPT_CHARACTERS:
        raise APIError(f"The messages have more than {MAX_PROMPT_CHARACTERS:,} characters.", param="messages")
    with_images = [message for message in chat_messages if message.get_image_urls()]
    image_urls = with_images[-1].get_image_urls() if with_images else []
    if len(image_urls) != 1:
        raise APIError(f"Send one image in a message. This one has {len(image_urls)}.", param="messages")
    messages = [
        Message("user" if has_image else ROLES[message.role], message.get_text(), has_image)
        for message in chat_messages
        if (has_image := message is with_images[-1]) or message.get_text().strip()
    ]
    messages.sort(key=lambda message: message.role != "system")
    if messages[-1].role != "user":
        raise APIError("The last message must have the role 'user'.", param="messages")
    return image_urls[0], messages


def _decode_image_url(url: str) -> bytes:
    """Decode a data URL or bare base64: either alphabet, padded or not, wrapped, or percent-encoded."""
    header, _, data = url.rpartition(",")
    is_data_url = header.strip().lower().startswith("data:")
    data = "".join(unquote(data).split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), validate=True)
    except ValueError:
        if is_data_url:
            raise APIError("The image is not valid base64.", param="messages") from None
        raise APIError(
            "This server fetches no URL and reads no path. Send the image as data:image/jpeg;base64,...",
            param="messages",
        ) from None


def parse_upload(body: bytes, content_type: str, query: Mapping[str, str]) -> ParsedRequest:
    """The image is a form's one file, or the whole body. Keys are its other fields, or in the query."""
    files, fields = _parse_form(body, content_type) if content_type.startswith("multipart/") else ([body], {})
    if len(files) != 1 or not files[0]:
        raise APIError("Upload one image, as in: curl -F file=@photo.jpg", param="file")
    keys = {key: value for key, value in {**query, **fields}.items() if value}
    if unknown := keys.keys() - {"prompt", *SETTING_KEYS}:
        raise APIError(f"'{min(unknown)}' is not prompt, style or a decoding key.", param=min(unknown))
    if len(prompt := keys.pop("prompt", "")) > MAX_PROMPT_CHARACTERS:
        raise APIError(f"The prompt has more than {MAX_PROMPT_CHARACTERS:,} characters.", param="prompt")
    return ParsedRequest(
        CaptionRequest(uuid.uuid4().hex, files[0], settings=keys | _to_prompt_setting(prompt))
    )


def _parse_form(body: bytes, content_type: str) -> tuple[list[bytes], dict[str, str]]:
    """Parse in memory, so that no image is written to disk."""
    form_fields: list[Any] = []
    form_files: list[Any] = []
    try:
        headers, config = {"Content-Type": content_type.encode()}, {"MAX_MEMORY_FILE_SIZE": MAX_BODY_BYTES}
        parser = create_form_parser(headers, form_fields.append, form_files.append, config=config)
        parser.write(body)
        parser.finalize()
        fields = {field.field_name.decode(): (field.value or b"").decode() for field in form_fields}
    except FormParserError, ValueError:
        raise APIError("The form cannot be read.") from None
    return [file.file_object.getvalue() for file in form_files], fields


def _to_prompt_setting(text: str) -> dict[str, str]:
    """Escape braces, so that the client's text is not read as a template."""
    return {"prompt": escape_template(text)} if text.strip() else {}
