"""A fake model that answers from a script. It gets the same request bytes as a real server."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from perdure.core import exact_json
from perdure.core.request import Completion, Failure, ModelInfo, ToolCall
from perdure.core.text import clean, estimate_tokens
from perdure.core.usage import Prices, Usage
from perdure.models.endpoint import Endpoint
from perdure.models.failures import classify
from perdure.models.model import Model, ModelOptions
from perdure.models.pool import Pool
from perdure.models.reply_buffer import ReplyBuffer

if TYPE_CHECKING:
    from perdure.client.memories import Remembered

_SIDE_ANSWERS = {
    "summary": "Goal: (a scripted summary)",
    "extraction": '{"verdicts": []}',
    "title": "A scripted title",
}


@dataclass(frozen=True, slots=True)
class Call:
    """A step of a script in which the model calls a tool.

    Args:
        tool: The tool's name.
        arguments: The arguments. A string is sent as it is, to imitate a model's bad JSON.
        id: The id that the provider gives the call. It may be left out.
    """

    tool: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    id: str = ""


@dataclass(frozen=True, slots=True)
class Say:
    """A step of a script that gives a whole reply.

    A script may use a string, a `Call` or a list of calls as shorthand for one.

    Args:
        text: The reply's text.
        calls: The tool calls that the reply makes.
        reasoning: The reasoning that is streamed before the text.
        truncated: Whether the reply was cut off at the limit on its length.
    """

    text: str = ""
    calls: Sequence[Call] = ()
    reasoning: str = ""
    truncated: bool = False


@dataclass(frozen=True, slots=True)
class Fail:
    """A step of a script in which the request fails. It is handled like a provider's HTTP error.

    Args:
        status: The HTTP status.
        message: The error's message.
        code: The provider's error code, such as "context_length_exceeded".
        retry_after: The seconds in the Retry-After header.
        partial: Text that is streamed before the failure.
    """

    status: int = 500
    message: str = "scripted failure"
    code: str | None = None
    retry_after: float | None = None
    partial: str = ""


@dataclass(frozen=True, slots=True)
class Remember:
    """A step of a `side` script in which the extractor proposes a memory. A list proposes several.

    Args:
        text: The memory.
        quote: Words of the user's sentence that it comes from. The default is the first sentence.
        kind: "fact" or "rule". A replacement keeps the kind of the memory that it replaces.
        replaces: The known memory that it outdates, or its id or its text.
        topics: Further words by which a search finds it.
        reason: Why it is kept.
    """

    text: str
    quote: str = ""
    kind: str = "fact"
    replaces: "str | Remembered" = ""
    topics: str = ""
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Withdraw:
    """A step of a `side` script in which the extractor proposes to drop a memory.

    Args:
        memory: The known memory, or its id or its text.
        quote: Words of the user's sentence that asks for it. The default is the first sentence.
        reason: Why it is dropped.
    """

    memory: "str | Remembered"
    quote: str = ""
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Request:
    """A request that a `ScriptedModel` received.

    Args:
        body: The request's JSON body, in OpenAI's Chat Completions format.
        purpose: The purpose of a side call, such as "summary", "extraction" or "title". It is
            empty for a request of the conversation itself.
    """

    body: dict[str, Any]
    purpose: str

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The request's messages, in the Chat Completions format."""
        return list(self.body["messages"])

    @property
    def tools(self) -> list[str]:
        """The names of the tools that the request offers."""
        return [tool["function"]["name"] for tool in self.body.get("tools", ())]

    @property
    def text(self) -> str:
        """The text of all the messages, instructions included."""
        contents = [message["content"] or "" for message in self.messages]
        parts = [part for c in contents for part in (c if isinstance(c, list) else [{"text": c}])]
        return "\n".join(part["text"] for part in parts if "text" in part)


Change = Remember | Withdraw
Step = str | Call | Sequence[Call] | Say | Fail | Change | Sequence[Change]
ScriptItem = Step | Callable[[Request], Step | Awaitable[Step]]
Script = Iterable[ScriptItem] | Callable[[Request], Step | Awaitable[Step]]


class ScriptedModel(Model):
    """A model that answers from a script, for tests.

    For example: `ScriptedModel([Call("lookup", {"key": "k7"}), "It holds 42."])`.

    Args:
        script: A list of steps, used in order, or a function from a `Request` to a step. A step is
            a string, a `Call`, a list of calls, a `Say` or a `Fail`, and a list may hold functions
            too. A list starts over in a new process, so use a function to test recovery.
        side: The script for side calls. By default, summaries and titles get a placeholder, and
            memory extraction finds nothing. An extraction's step is a `Remember`, a `Withdraw` or a
            list of them, which may be empty.
        name: The model's name.
        context_window: The size of its context window, in tokens.
        max_output: The most tokens in one reply.
        prices: Its prices, for testing costs and budgets.

    Attributes:
        requests: Every `Request` that the model has received, side calls included.
    """

    _lockable = False

    def __init__(
        self,
        script: Script,
        *,
        side: Script | None = None,
        name: str = "scripted",
        context_window: int = 128_000,
        max_output: int | None = None,
        prices: Prices | None = None,
    ) -> None:
        super().__init__(
            f"openai-chat:{name}",
            context_window=context_window,
            max_output=max_output,
            prices=prices,
        )
        self._endpoint = _ScriptedEndpoint(self.label, script, side)
        self.requests = self._endpoint.requests

    @property
    def label(self) -> str:
        """The model's name in messages, such as `scripted:scripted`."""
        return f"scripted:{self._name}"

    def _connect(self, terms: ModelOptions) -> tuple[ModelInfo, Endpoint]:
        return self._info(self._provider, "scripted", "", terms), self._endpoint


class _ScriptedEndpoint(Endpoint):
    def __init__(self, label: str, script: Script, side: Script | None) -> None:
        self.requests: list[Request] = []
        self._label = label
        self._main = _as_function(script)
        self._side = _as_function(side or (lambda request: _SIDE_ANSWERS.get(request.purpose, "")))

    async def complete(
        self, parts: Sequence[bytes], draft: ReplyBuffer, pool: Pool, purpose: str
    ) -> Completion | Failure:
        request = Request(json.loads(b"".join(parts)), purpose)
        self.requests.append(request)
        next_step = self._side if purpose else self._main
        step: Any = next_step(request)
        step = await step if inspect.isawaitable(step) else step
        if step is None:
            detail = f"{self._label} has no step left for request {len(self.requests)}. Add one."
            return Failure("script_exhausted", detail, "give_up")
        if isinstance(step, Fail):
            draft.add("text", step.partial)
            headers = {"retry-after": str(step.retry_after or 0)}
            failure = classify(step.status, {"message": step.message, "code": step.code}, headers)
            return replace(failure, detail=f"{self._label} {failure.detail}")
        if purpose == "extraction" and isinstance(step, Remember | Withdraw | list | tuple):
            step = extraction_answer(request.messages[-1]["content"], step)
        if isinstance(step, str):
            step = Say(step)
        elif isinstance(step, Call):
            step = Say(calls=[step])
        elif not isinstance(step, Say):
            step = Say(calls=step)
        return _stream_reply(step, draft, estimate_tokens(request.text))


def extraction_answer(asked: str, changes: Change | Sequence[Change]) -> str:
    """Return the answer that proposes `changes` to the extraction whose last message is `asked`."""
    listed: dict[str, str] = {
        label: json.loads(text)
        for label, text in re.findall(r'^(\w+\.?) (".*")$', asked, re.MULTILINE)
    }
    ids = {text: label for label, text in listed.items() if not label.endswith(".")}
    sentences = {int(label[:-1]): text for label, text in listed.items() if label.endswith(".")}

    def label_of(memory: "str | Remembered") -> str:
        if isinstance(memory, str):
            return ids.get(memory, memory)
        return ids.get(memory.text, memory.id)

    verdicts = []
    for change in [changes] if isinstance(changes, Remember | Withdraw) else changes:
        quote = " ".join(change.quote.casefold().split())
        number = next(
            (n for n, text in sentences.items() if quote in " ".join(text.casefold().split())), 0
        )
        verdict = {"sentence": number, "quote": change.quote, "reason": change.reason}
        if isinstance(change, Withdraw):
            verdict |= {"verdict": "forget", "id": label_of(change.memory)}
        else:
            verdict |= {"verdict": change.kind, "text": change.text, "topics": change.topics}
            if change.replaces:
                verdict |= {"verdict": "change", "id": label_of(change.replaces)}
        verdicts.append(verdict)
    return json.dumps({"verdicts": verdicts})


def _as_function(script: Script) -> Callable[[Request], Any]:
    """Return a function that gives the script's next step, or None once it has run out."""
    if callable(script):
        return script
    steps = iter([script] if isinstance(script, str | Remember | Withdraw) else script)

    def next_step(request: Request) -> Any:
        step = next(steps, None)
        return step(request) if callable(step) else step

    return next_step


def _stream_reply(say: Say, draft: ReplyBuffer, input_tokens: int) -> Completion:
    draft.add("reasoning", say.reasoning)
    for word in re.findall(r"\S*\s*", say.text):
        draft.add("text", word)
    calls = tuple(
        ToolCall(
            clean(call.id),
            clean(call.tool),
            clean(call.arguments)
            if isinstance(call.arguments, str)
            else exact_json.dumps(call.arguments),
        )
        for call in say.calls
    )
    text = draft.joined("text")
    output_tokens = estimate_tokens(text + "".join(call.arguments for call in calls))
    usage = Usage(input_tokens=input_tokens, output_tokens=output_tokens)
    return Completion(
        text=text,
        reasoning=draft.joined("reasoning"),
        calls=calls,
        truncated=say.truncated,
        usage=usage,
    )
