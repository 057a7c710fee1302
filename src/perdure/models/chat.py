"""OpenAI's Chat Completions protocol, as OpenAI and the servers that follow it speak it."""

import json
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from perdure.core.request import Completion, Entry, Failure, Request, Settings, ToolCall
from perdure.core.text import clean
from perdure.core.usage import Usage
from perdure.models.codec import Codec, Decoder, wire_id, wire_name
from perdure.models.draft import Draft
from perdure.models.failures import FILTERED


class ChatCodec(Codec):
    version = 1

    def path(self, settings: Settings) -> str:
        return "/chat/completions"

    def credentials(self, api_key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {api_key}"}

    def opening(self, request: Request) -> bytes:
        settings = request.settings
        body: dict[str, Any] = {"model": settings.name, "stream": True}
        body["stream_options"] = {"include_usage": True}
        if request.max_output is not None:
            # OpenAI's reasoning models refuse the older name, and many servers know no other.
            limit = "max_completion_tokens" if settings.provider == "openai" else "max_tokens"
            body[limit] = request.max_output
        if settings.temperature is not None:
            body["temperature"] = settings.temperature
        if request.tools:
            body["tools"] = [
                {
                    "type": "function",
                    "function": {
                        "name": tool.name,
                        "description": tool.description,
                        "parameters": Raw(tool.parameters),
                    },
                }
                for tool in request.tools
            ]
        if request.schema:
            schema = {"name": "answer", "strict": True, "schema": Raw(request.schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        body |= settings.extra_body or {}
        body = {
            key: value for key, value in body.items() if value is not None and key != "messages"
        }
        system = [{"role": "system", "content": request.instructions}]
        return encode(body | {"messages": system if request.instructions else []})[:-2]

    def piece(self, request: Request, entry: Entry, previous: Entry | None) -> bytes:
        message: dict[str, Any] = {"role": entry.role, "content": entry.text}
        if entry.answers:
            message["tool_call_id"] = wire_id(entry.answers.id)
        if entry.calls:
            message["content"] = entry.text or None
            message["tool_calls"] = [
                {
                    "id": wire_id(call.id),
                    "type": "function",
                    "function": {"name": wire_name(call.name), "arguments": call.arguments},
                }
                for call in entry.calls
            ]
        return (b"," if previous or request.instructions else b"") + encode(message)

    def closing(self, request: Request) -> bytes:
        return b"]}"

    def decoder(self, draft: Draft) -> Decoder:
        return ChatDecoder(draft)


@dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    fragments: list[str] = field(default_factory=list)

    def is_whole(self) -> bool:
        if not (self.fragments and self.fragments[-1].rstrip().endswith("}")):
            return False
        try:
            json.loads("".join(self.fragments))
        except ValueError:
            return False
        return True


class ChatDecoder(Decoder):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._calls: list[_Call] = []
        self._by_index: dict[Any, _Call] = {}
        self._by_id: dict[str, _Call] = {}
        self._finish_reason = ""
        self._usage: Usage | None = None

    def feed(self, event: Any) -> None:
        self.error = self.error or event.get("error")
        if usage := event.get("usage"):
            self._usage = _read_usage(usage)
        for choice in event.get("choices") or ():
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            # A server that ignores `stream` sends the whole message at once.
            if delta := choice.get("delta") or choice.get("message"):
                self._read_delta(delta)

    def finish(self) -> Completion | Failure | None:
        if self._finish_reason == "content_filter":
            return FILTERED
        # Snowflake sends no finish reason, and other servers send no [DONE].
        if self._finish_reason == "error" or not (self._finish_reason or self.done):
            return None
        return Completion(
            self.draft.joined("text"),
            self.draft.joined("reasoning"),
            tuple(
                ToolCall(clean(call.id), clean(call.name), clean("".join(call.fragments)))
                for call in self._calls
            ),
            self._finish_reason in ("length", "model_length"),
            self._usage,
        )

    def _read_delta(self, delta: Any) -> None:
        reasoning = delta.get("reasoning_content") or delta.get("reasoning")
        details = () if reasoning else delta.get("reasoning_details") or ()
        for thought in (reasoning, *(detail.get("text") for detail in details)):
            if thought:
                self.draft.add("reasoning", thought)
        content = delta.get("content") or delta.get("refusal")
        if isinstance(content, list):  # Mistral
            for part in content:
                for thought in part.get("thinking") or ():
                    self.draft.add("reasoning", thought.get("text") or "")
                self.draft.add("text", part.get("text") or "")
        elif content:
            self.draft.add("text", content)
        for fragment in delta.get("tool_calls") or ():
            self._read_call(fragment)
        self.started = bool(self.draft.pieces or self._calls)

    def _read_call(self, fragment: Any) -> None:
        function = fragment.get("function") or {}
        index, call_id = fragment.get("index"), str(fragment.get("id") or "")
        name, arguments = function.get("name") or "", function.get("arguments") or ""
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments)
        if not (call_id or name or arguments):
            return
        call = self._continued(index, call_id, name, arguments)
        if call is None:
            self._calls.append(call := _Call())
        call.id, call.name = call.id or call_id, call.name or name
        if arguments:
            call.fragments.append(arguments)
        self._by_index[index] = self._by_id[call.id] = call

    def _continued(self, index: Any, call_id: str, name: str, arguments: str) -> _Call | None:
        """The call that a fragment adds to, or None if it starts one.

        Servers leave out the index, send 0 for every call or count fragments with it; they leave
        out the id or repeat it; and some repeat the name. So no one of the three is trusted alone.
        """
        new_index = index is not None and index not in self._by_index
        if not self._calls or (new_index and name):
            return None
        call = self._by_index.get(index) or self._calls[-1]
        if call_id and call_id != call.id:
            if call_id in self._by_id:
                call = self._by_id[call_id]
            elif new_index or (call.id and (name or not arguments)):
                return None
        if not (name and call.name):
            return call
        if name != call.name:
            return None
        if call.is_whole():
            return call if call_id and not arguments else None
        return call if call_id or arguments or call.fragments else None


def _read_usage(usage: Any) -> Usage:
    prompt = usage.get("prompt_tokens_details") or {}
    completion = usage.get("completion_tokens_details") or {}
    return Usage(
        input_tokens=int(usage.get("prompt_tokens") or 0),
        output_tokens=int(usage.get("completion_tokens") or 0),
        cache_read_tokens=int(prompt.get("cached_tokens") or 0),
        cache_write_tokens=int(prompt.get("cache_write_tokens") or 0),
        reasoning_tokens=int(completion.get("reasoning_tokens") or 0),
    )


CODEC = ChatCodec()
