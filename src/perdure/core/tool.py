"""The values that describe a tool, one of its calls and that call's result."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from msgspec import Struct

from perdure.core import events as ev
from perdure.core.event import Event, Source
from perdure.core.request import File, ToolCall, ToolSpec
from perdure.core.usage import Usage

OnCrash = Literal["rerun", "report", "ask"]
Approval = bool | Literal["operator"]

_NO_USAGE = Usage()


class Condition(Struct, frozen=True):
    """Says whether some tools are enabled. It is asked before each request, and before each call.

    `key` names it in the log, and `holds` takes the `Runtime`.
    """

    key: str
    holds: Callable[[Any], Awaitable[bool]]


class ToolTraits(Struct, frozen=True):
    """How the runtime must treat a tool's calls. For a function, `@tool(...)` sets these."""

    on_crash: OnCrash | None = None
    """By default it is "ask" for an approved call, "rerun" if `read_only`, and else "report"."""
    approval: Approval | Callable[..., Any] = False
    approval_timeout_s: float | None = None
    read_only: bool = False
    transient: bool = False
    """Its calls leave the model's view when the view is next made smaller."""
    echo: bool = False
    """Its results only repeat what the store has, so search leaves them out."""
    searchable: bool = True
    """If False, search leaves its calls out, so that a search tool does not find its own query."""
    durable: bool = False
    """It keeps a log of its own, so a second run continues the first and repeats nothing."""
    question: bool = False
    """A person's answer is its result, and `call` is never reached."""
    starts_late: bool = False
    """It may wait or give up before it acts, so it calls `ToolRequest.start` itself."""
    shown_errors: tuple[type[BaseException], ...] = ()
    """The model may read the message of an exception of one of these types."""
    enabled: Condition | None = None
    """The tool is offered and run only while this holds."""
    uses_deps: bool = False
    """It asks for the turn's `deps`, and then calls `ToolRequest.start` itself."""
    always_offered: bool = False
    """The model must know of it without a search, so `ToolSearch` never takes it away."""
    calls_tools: bool = False
    """It makes nested calls, with `run_program`. It must be `durable` too."""
    returns: Callable[[], dict[str, Any]] | None = None
    """Returns the JSON Schema of what a program gets from it, if that is known."""


def may_be_nested(spec: ToolSpec, traits: ToolTraits) -> bool:
    """Return whether a program may call this tool. Those that steer the conversation it may not."""
    return not (traits.calls_tools or traits.always_offered or spec.optional)


class BadArguments(Exception):
    """A call's arguments do not fit its tool. The message tells the model what is wrong."""


class CallRef(Struct, frozen=True):
    """Names call `index` of the reply at position `reply`.

    `made_at` is the position at which a nested call was made, and 0 for one of the model's own.
    """

    reply: int
    index: int
    made_at: int = 0

    @property
    def ask(self) -> str:
        """The prefix of the id of everything that this call asks of a person."""
        return f"call-{self.reply}-{self.index}"

    @classmethod
    def from_ask(cls, id: str) -> "CallRef | None":
        """Return the call whose own ask has this id, or None. A child's ask has a longer one."""
        match = re.fullmatch(r"call-([0-9]{1,10})-([0-9]{1,6})(?:-[0-9]{1,6})?", id)
        return cls(int(match[1]), int(match[2])) if match else None

    def key(self, log: str) -> str:
        """Return the key under which this call writes to another log, once. `log` is the thread's
        id.
        """
        return f"{log}:{self.reply}:{self.index}"

    def source(self, log: str = "") -> Source:
        """Return this call as the source of whatever it produces. `log` is its thread's id."""
        return Source(self.reply, self.reply, log, self.index)

    def argument_sources(self, log: str = "") -> tuple[Source, ...]:
        """Return the sources of an event that repeats its arguments. `log` is as in `source`."""
        made = (Source(self.made_at, self.made_at, log),) if self.made_at else ()
        return (self.source(log), *made)


class NestedCalls(Struct, frozen=True):
    """The further `calls` that a call makes, now that it has had so many nested `results`.

    The ids of the calls are not used. `sources` are the events that their arguments may repeat.
    """

    calls: tuple[ToolCall, ...]
    results: int
    sources: tuple[Source, ...]


class Progress(Struct, frozen=True):
    """How far a running call has come: in words, and as `done` out of `total` where known."""

    call: CallRef
    message: str = ""
    done: float | None = None
    total: float | None = None


class ToolOutcome(Struct, frozen=True):
    """What a call gives back: `text` for the model, and the `sources` that the text repeats.

    `events` are recorded together with the result. With `asks` there is no result yet, and the tool
    is called again once a person answers one of them. `usage`, `steps` and `tool_calls` count what
    the call spent in another thread.

    `copies` are the stored events that hold the result too. If an interceptor takes anything out of
    `text`, they are erased before the next request, the `events` that cite them are dropped, and
    `without_copies` is added to the text.
    """

    text: str
    sources: tuple[Source, ...] = ()
    files: tuple[File, ...] = ()
    error: bool = False
    reported: bool = False  # the result is a report from another thread
    usage: Usage = _NO_USAGE
    steps: int = 0
    tool_calls: int = 0
    asks: tuple[ev.Asked, ...] = ()
    events: tuple[Event, ...] = ()  # recorded with the result
    outcome: ev.Outcome = ""  # why it is an error although the tool did not fail, such as "denied"
    attachments: tuple[Any, ...] = ()  # files that are not stored yet, and will join `files`
    wait: Any = None  # a `Deferred` or a `Sleep`, in place of a result
    copies: tuple[Source, ...] = ()
    without_copies: str = ""  # tells the model what it can no longer use
    nested: NestedCalls | None = None  # in place of a result; it is called again once one returns
    is_json: bool | None = None  # whether a program gets `text` parsed, if the tool knows
