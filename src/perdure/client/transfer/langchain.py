"""Rewrites LangChain's messages in Chat Completions form."""

import mimetypes
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from perdure.client.transfer.rows import Json

REASONING = "blocks of a model's reasoning"
OTHER_BLOCKS = "blocks that only their provider can read, such as the calls of its own tools"

ROLES = {
    "human": "user",
    "HumanMessageChunk": "user",
    "ai": "assistant",
    "AIMessageChunk": "assistant",
    "system": "system",
    "SystemMessageChunk": "system",
    "tool": "tool",
    "ToolMessageChunk": "tool",
    "function": "tool",
    "FunctionMessageChunk": "tool",
}

# A message has LangChain's standard blocks or its provider's own, so both are named here.
_CALLS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "tool_use", "function_call")
_REASONING = ("reasoning", "reasoning_content", "thinking", "redacted_thinking")
_MEDIA = ("image", "audio", "video", "file", "document", "text-plain")
_CHAT_PARTS = ("text", "input_text", "output_text", "refusal", "image_url", "input_audio", "file")


def chat_row(row: Json, left_out: Counter[str]) -> Json:
    """Return a message, whose fields may be under "data", and count the blocks that it loses."""
    role = ROLES[row["type"]]
    fields = {**row, **row["data"]} if isinstance(row.get("data"), Mapping) else {**row}
    call_blocks: list[Json] = []
    if isinstance(blocks := fields.get("content"), list):
        fields["content"] = parts = []
        for block in _with_results_opened(blocks):
            kind = block.get("type", "text") if isinstance(block, Mapping) else "text"
            if kind in _MEDIA and (part := _media_part(block, role)):
                parts.append(part)
            elif kind == "input_image" and block.get("image_url"):
                parts.append({"type": "image_url", "image_url": block["image_url"]})
            elif kind in _CHAT_PARTS or role == "tool":  # a result may be a list of any data
                parts.append(block)
            elif kind in _CALLS:
                call_blocks.append(block)
            else:
                left_out[REASONING if kind in _REASONING else OTHER_BLOCKS] += 1
    if isinstance(extra := fields.get("additional_kwargs"), Mapping) and "function_call" in extra:
        fields["function_call"] = extra["function_call"]  # the older form of a call
    if isinstance(calls := fields.get("tool_calls") or [], list):
        # A result may answer a call whose arguments LangChain could not parse.
        invalid = fields.get("invalid_tool_calls")
        calls = [*calls, *filter(_is_named, invalid if isinstance(invalid, list) else ())]
        # The blocks repeat the calls, unless the message was made without `tool_calls`.
        fields["tool_calls"] = [*map(_chat_call, calls or filter(_is_named, call_blocks))]
    return fields | {"role": role, "error": fields.get("status") == "error"}


def _with_results_opened(blocks: list[Any]) -> Iterator[Any]:
    """Yield the blocks, with each of Anthropic's tool results replaced by its content."""
    for block in blocks:
        if isinstance(block, Mapping) and block.get("type") == "tool_result":
            content = block.get("content") or []
            yield from content if isinstance(content, list) else [content]
        else:
            yield block


def _is_named(call: object) -> bool:
    return isinstance(call, Mapping) and bool(call.get("name"))


def _chat_call(call: Any) -> Any:
    if not isinstance(call, Mapping):
        return call
    id = call.get("call_id") or call.get("id")
    return {"arguments": call.get("args", call.get("input")), **call, "id": id}


def _media_part(block: Json, role: str) -> Json | None:
    """Return the part for a block with an image or a file, or None if the block names none."""
    source = {**block, **block["source"]} if isinstance(block.get("source"), Mapping) else block
    media_type = str(source.get("mime_type") or source.get("media_type") or "")
    data = source.get("base64") or source.get("data")
    if role == "tool" and not (media_type and data):
        return None  # it may be a tool's own data, which must keep all its fields
    if "text" in (source.get("type"), source.get("source_type")) or "text" in source:
        return {"type": "text", "text": source.get("text") or source.get("data")}
    address = source.get("url") or source.get("file_id") or source.get("id")
    if not (data or address):
        return None
    url = f"data:{media_type};base64,{data}" if data else str(address)
    if block["type"] == "image":
        return {"type": "image_url", "image_url": url}
    if not url.startswith("data:"):
        return {"type": "file", "file": {"file_id": url}}
    name = source.get("filename") or f"file{mimetypes.guess_extension(media_type) or ''}"
    return {"type": "file", "file": {"filename": name, "file_data": url}}
