"""Prompts that have a system message or earlier chat turns."""

from typing import Literal, NamedTuple


class Message(NamedTuple):
    role: Literal["system", "user", "assistant"]
    text: str
    has_image: bool = False
    """Whether the image is attached to this user message instead of the last one."""


type History = tuple[Message, ...]
"""The messages before the last user message, in order."""


class ChatPrompt(NamedTuple):
    """The last user message and its history. Models without a chat template read only `text`."""

    text: str = ""
    """An empty string selects the model's default prompt."""
    history: History = ()
    answer_prefix: str = ""
    """The first words of the answer, which generation continues and does not return."""


type Prompt = str | ChatPrompt


def get_system_prompt(history: History) -> str:
    """Return the text of the system messages, or an empty string."""
    return "\n\n".join(message.text for message in history if message.role == "system")


def to_chat_prompt(prompt: Prompt) -> ChatPrompt:
    return ChatPrompt(prompt) if isinstance(prompt, str) else prompt
