"""Exporting threads as rows of JSON: their messages, or their events and objects."""

import base64
import logging
from collections.abc import AsyncGenerator
from typing import Any

from perdure.client.history import (
    TranscriptItem,
    as_message_event,
    event_row,
    find_thread,
    given_id,
    transcript,
)
from perdure.core.event import Unknown
from perdure.core.log import THREAD, LogInfo
from perdure.core.request import File
from perdure.models.attachments import sniff
from perdure.runtime.children import ChildStarted
from perdure.runtime.folds import read_thread
from perdure.store.contract import Store
from perdure.store.objects import ObjectLost
from perdure.store.tenants import USER
from perdure.system.clock import as_datetime
from perdure.threads.inputs import checked_id
from perdure.visibility.allowed import ALLOWED
from perdure.visibility.viewer import scan_shown

Json = dict[str, Any]

FIRST_EVENTS = 8  # are read at a time, to find a thread's first message


async def export_rows(
    store: Store, user: str, thread: str | None, *, end_user: bool
) -> AsyncGenerator[Json]:
    """Yield the messages of one thread, or of all a user's threads, in Chat Completions form."""
    if thread is None:
        logs = await store.list_logs(kind=THREAD, owner=user)
    else:
        logs = [await find_thread(store, user, checked_id(thread, "thread"))]
    began = {log.id: await _first_said_ms(store, log) for log in logs}
    for log in sorted(logs, key=lambda log: (began[log.id], log.name)):
        state = await read_thread(store, log.id)
        async for item in transcript(store, log, end_user=end_user):
            if not state.is_superseded(item.seq):
                yield await _row(store, log, item)


async def _first_said_ms(store: Store, log: LogInfo) -> int:
    """Return when a thread's first message was said. An import keeps that, unlike its creation."""
    after = 0
    while page := await store.read(log.id, after, limit=FIRST_EVENTS):
        if message := next(filter(None, map(as_message_event, page)), None):
            return message.said_ms or 0
        after = page[-1].seq
    return log.created_ms


async def _row(store: Store, log: LogInfo, item: TranscriptItem) -> Json:
    message = item.message
    content: str | list[Json] = message.text
    if message.files:
        content = [{"type": "text", "text": message.text}] if message.text else []
        content += [await _part(store, file) for file in message.files]
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.unreadable or call.arguments},
        }
        for call in message.calls
    ]
    optional = {
        "tool_calls": calls,
        "tool_call_id": item.call_id,
        "error": message.error,
        "id": given_id(message),
        "name": message.name,
        "at": as_datetime(message.said_ms or 0).isoformat(timespec="milliseconds")[:-6] + "Z",
        "agent": log.agent,
    }
    row = {"thread": log.name, "role": message.role, "content": content}
    return row | {key: value for key, value in optional.items() if value}


async def _part(store: Store, file: File) -> Json:
    """Return a content part with the file as it was attached, before any scaling or clipping."""
    if not file.digest:  # it has been erased
        return {"type": "file", "file": {"filename": file.name}}
    try:
        data = await store.get_object(file.original or file.digest)
    except ObjectLost as error:
        logging.getLogger("perdure").warning("%s The export goes on without %r.", error, file.name)
        return {"type": "text", "text": f"[The file {file.name!r} was missing from the store.]"}
    is_image = file.media_type.startswith("image/") and not file.text_tokens
    media_type = (is_image and sniff(data)) or file.media_type
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    if is_image:
        return {"type": "image_url", "image_url": {"url": url}, "filename": file.name}
    part = {"type": "file", "file": {"filename": file.name, "file_data": url}}
    return part | {"upload": True} if file.hidden else part


async def export_events(store: Store, user: str, thread: str) -> AsyncGenerator[dict[str, Any]]:
    """Yield all that a replay needs: a thread, its children, their objects and the tenant."""
    logs = [await find_thread(store, user, checked_id(thread, "thread"))]
    for log in logs:
        async for record in store.scan(log.id):
            if isinstance(record.event, ChildStarted):
                logs += filter(None, [await store.find_log(THREAD, user, record.event.thread)])
    logs += filter(None, [await store.find_log(USER, user, "")])
    async for row in log_rows(store, logs):
        yield row


async def log_rows(
    store: Store, logs: list[LogInfo], *, end_user: bool = False
) -> AsyncGenerator[dict[str, Any]]:
    """Yield a row for each event of these logs, and then one for each object that they name."""
    digests: dict[str, None] = {}
    for log in logs:
        records = scan_shown(store, log.id, end_user=True) if end_user else store.scan(log.id)
        async for record in records:
            event = record.event
            digests |= dict.fromkeys(event.objects())
            fields = event_row(record)
            if end_user:  # the other fields hold their defaults, which would read as real values
                listed = ("seq", "type", "at", *ALLOWED[event.type])
                fields = {name: fields[name] for name in listed}
            row = {"type": "event", "log": log.kind, "name": log.name, "event": fields}
            if isinstance(event, Unknown):  # its version is not known, so no reader may decode it
                yield row | {"version": 2**31, "ignorable": event.skippable}
            else:
                yield row | {"version": event.version, "ignorable": event.ignorable}
    for digest in digests:
        try:
            data: str | None = base64.b64encode(await store.get_object(digest)).decode()
        except ObjectLost:
            data = None
        yield {"type": "object", "sha256": digest, "base64": data}
