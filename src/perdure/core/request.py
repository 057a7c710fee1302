"""A request and its outcome, in terms that belong to no provider."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from perdure.core.text import estimate_tokens
from perdure.core.usage import Prices, Usage

FRAME_TOKENS = 6  # the role and delimiters around a message, a call or a tool specification

Role = Literal["user", "assistant", "tool"]
Kind = Literal["message", "note", "summary"]


class ToolSpec(Struct, frozen=True):
    name: str
    description: str
    parameters: str  # a JSON Schema, encoded

    def tokens(self) -> int:
        return FRAME_TOKENS + estimate_tokens(self.name + self.description + self.parameters)


class ToolCall(Struct, frozen=True, omit_defaults=True):
    """A call as recorded: `id` is unique in the view, and `arguments` is a JSON object."""

    id: str
    name: str
    arguments: str = "{}"
    unreadable: str = ""  # what the model wrote, if that was not a JSON object


class Entry(Struct, frozen=True, omit_defaults=True):
    """One item that the model sees. `id` is the position of the event that it came from."""

    id: int
    role: Role
    text: str
    kind: Kind = "message"
    calls: tuple[ToolCall, ...] = ()
    answers: ToolCall | None = None  # the call that a tool result belongs to, less its arguments
    error: bool = False
    length: int = 0  # characters in the whole value, when `text` stands in for it

    def tokens(self) -> int:
        size = FRAME_TOKENS + estimate_tokens(self.text)
        for call in self.calls:
            size += FRAME_TOKENS + estimate_tokens(call.name + call.arguments)
        return size


class Settings(Struct, frozen=True, omit_defaults=True):
    """All that a codec needs to know of a model. It is logged, so it never holds a key."""

    protocol: str
    provider: str
    name: str
    max_output: int | None = None
    temperature: float | None = None
    extra_body: dict[str, Any] | None = None


class ModelInfo(Struct, frozen=True):
    """A permitted model. `id` tells it from the agent's other models."""

    id: str
    settings: Settings
    window: int | None
    reserve: int  # tokens kept free for the reply
    prices: Prices | None


class Prompt(Struct, frozen=True, omit_defaults=True):
    """The whole of a side call's request."""

    instructions: str
    text: str
    max_output: int
    schema: str = ""  # a JSON Schema for the answer, encoded

    def tokens(self) -> int:
        return 2 * FRAME_TOKENS + estimate_tokens(self.instructions + self.text + self.schema)


class Request(Struct, frozen=True):
    """What a codec turns into bytes."""

    settings: Settings
    instructions: str
    tools: tuple[ToolSpec, ...]
    entries: Sequence[Entry]
    max_output: int | None
    schema: str = ""


class Completion(Struct, frozen=True):
    """A whole reply as it arrived. Its calls are not checked yet."""

    text: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    truncated: bool = False
    usage: Usage | None = None


Remedy = Literal["retry", "fall_back", "shrink", "give_up"]


class Failure(Struct, frozen=True):
    """Why an attempt failed, and what might cure it."""

    cause: str
    detail: str
    remedy: Remedy
    wait_s: float = 0.0  # the provider's Retry-After
    input_tokens: int = 0  # the provider's count of a request that it found too long
    usage: Usage | None = None
