"""Routes to send messages to threads, and to follow, control and read them."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import datetime
from typing import Annotated, cast

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from perdure.agent.hosting import spec_of
from perdure.agent.reply import Receipt
from perdure.agent.thread import require_agent
from perdure.client.history import Message, PageStart, read_page
from perdure.client.operator_access import is_shared
from perdure.client.pending import Pending
from perdure.client.search import Hit
from perdure.components.feedback import MAX_COMMENT_CHARS, Rating
from perdure.components.titles import read_title
from perdure.core import events as ev
from perdure.core import exact_json
from perdure.core.events.common import ERASED_FILE
from perdure.core.log import THREAD, LogInfo
from perdure.core.thread import Status
from perdure.errors import NotFound
from perdure.models.attachments import Attachment
from perdure.runtime.folds import read_thread
from perdure.server import updates
from perdure.server.access import UserRequest
from perdure.server.problems import HttpError
from perdure.server.responses import BYTES, EVENTS, StreamResponse, download, event
from perdure.server.routing import (
    BAD_CURSOR,
    PAGE_ITEMS,
    Cursor,
    Id,
    Limit,
    Number,
    Page,
    RouteGroup,
    paged,
)
from perdure.server.update_stream import Bookmark, follow
from perdure.system.clock import as_datetime
from perdure.threads import submit
from perdure.threads.inputs import checked_id

route = RouteGroup("Threads")

Query = Annotated[str, Meta(min_length=1, max_length=2000)]


class ThreadRow(Struct):
    """`status` is "running" while work is owed. `last_seq` is the position of its last event."""

    id: str
    title: str
    agent: str
    status: Status
    created: datetime
    updated: datetime
    last_seq: int


class ThreadDetail(ThreadRow):
    """With `retry_at`, the running turn waits for the model, which is asked again at that time.

    `current_agent` has the thread now. It is `agent`, unless the thread has been handed off.
    """

    pending: tuple[Pending, ...]
    retry_at: datetime | None = None
    current_agent: str = ""
    shared_with_operators: bool = False


class Upload(Struct, forbid_unknown_fields=True):
    name: Id
    data: bytes


class NewMessage(Struct, forbid_unknown_fields=True):
    """A `message_id` sent again is the same message. With `steer`, it joins a running turn.

    `timezone` is the user's, such as "Europe/Oslo". The default is the server's.
    """

    text: str
    message_id: Id | None = None
    model: Id | None = None
    steer: bool = False
    timezone: Id | None = None
    attachments: Annotated[list[Upload], Meta(max_length=100)] = []


class EditedMessage(Struct, forbid_unknown_fields=True):
    text: str
    message_id: Id | None = None
    model: Id | None = None


class Feedback(Struct, forbid_unknown_fields=True):
    """A rating of null takes an earlier one back."""

    rating: Rating | None
    comment: Annotated[str, Meta(max_length=MAX_COMMENT_CHARS)] = ""


class Title(Struct, forbid_unknown_fields=True):
    title: str


class Cancel(Struct, forbid_unknown_fields=True):
    """By default, the oldest turn that is unfinished."""

    message_id: Id | None = None


class Cancelled(Struct):
    cancelled: bool


class Fork(Struct, forbid_unknown_fields=True):
    """`at` is a message's id, to copy up to the end of its turn, or a `seq`. `id` is the fork's."""

    at: Id | Number | None = None
    id: Id | None = None
    model: Id | None = None


class ModelRow(Struct):
    id: str
    default: bool


@route("GET", "/api/threads")
async def list_threads(req: UserRequest, limit: Limit = 50, cursor: Cursor = "") -> Page[ThreadRow]:
    """The caller's threads, the most recently active first. Children's are left out."""
    at, _, id = cursor.partition("-")
    if cursor and not (at.isdigit() and len(at) < 18):
        raise HttpError(422, BAD_CURSOR)
    after = (int(at), id) if cursor else None
    logs = await req.engine.store.page_logs(THREAD, req.user, after, limit + 1)
    logs, more = logs[:limit], logs[limit:]
    rows = []
    for log in logs:
        with suppress(NotFound):  # it was erased meanwhile
            rows.append(await thread_row(req, log))
    return Page(rows, f"{logs[-1].updated_ms}-{logs[-1].id}" if more else None)


@route("GET", "/api/threads/{id}")
async def get_thread(req: UserRequest, id: Id) -> ThreadDetail:
    """A thread's status, and what it waits for."""
    log = await req.log(id)
    row, thread = await thread_row(req, log), req.thread(id)
    pending = await thread.pending() if log.status != "idle" else ()
    retry_at = await _retry_at(req, log) if log.status == "running" else None
    spec, current = req.engine.spec, log.agent
    if spec.mount.specialists and log.agent == spec.name:
        current = (await spec.folds.peek(req.engine.store, log.id)).agent or log.agent
    fields = msgspec.structs.asdict(row)
    fields["shared_with_operators"] = await is_shared(req.engine.store, log)
    return ThreadDetail(**fields, pending=pending, retry_at=retry_at, current_agent=current)


@route("PATCH", "/api/threads/{id}", status=204)
async def rename_thread(req: UserRequest, id: Id, body: Title) -> None:
    """Give a thread a title."""
    await req.thread(id).rename(body.title)


@route("POST", "/api/threads/{id}/messages", status=202, files=True)
async def send_message(req: UserRequest, id: Id, body: NewMessage) -> Receipt:
    """Send a message, and create the thread if it is new. It answers once the message is durable.

    The turn then belongs to the server. Follow it at the thread's events.
    """
    limits = req.state.limits
    if len(body.text) > limits.body_mb * 2**20:
        raise HttpError(413, f"The text is over {limits.body_mb} MB. Send it as an attachment.")
    if sum(len(file.data) for file in body.attachments) > limits.upload_mb * 2**20:
        raise HttpError(413, f"The attachments are over {limits.upload_mb} MB. Send fewer.")
    async with req.state.thread_lock(req.user, id):
        await require_queue_space(req, id, body.message_id)
        return await req.state.agent.send(
            body.text,
            thread=id,
            user=req.user,
            message_id=body.message_id,
            context=req.identity.context,
            model=checked_model(req, body.model),
            steer=body.steer,
            timezone=body.timezone,
            attachments=[Attachment(file.data, name=file.name) for file in body.attachments],
        )


@route("GET", "/api/threads/{id}/messages")
async def list_messages(
    req: UserRequest,
    id: Id,
    superseded: bool = False,
    limit: Limit = PAGE_ITEMS,
    cursor: Cursor = "",
) -> Page[Message]:
    """Every message, reply and tool result, whole, oldest first."""
    found = re.fullmatch(r"(?:([0-9]{1,10})-)?([0-9]{1,10})", cursor or "0")
    if found is None:
        raise HttpError(422, BAD_CURSOR)
    log, start = await req.log(id), PageStart(int(found[1] or 0), int(found[2]))
    items, following = await read_page(
        req.engine.store, log, start, limit, superseded=superseded, end_user=req.end_user
    )
    return Page(items, following and f"{following.seq}-{following.skip}")


@route("GET", "/api/threads/{id}/events", gives=EVENTS)
async def follow_thread(req: UserRequest, id: Id, after: str = "") -> Response:
    """All that has happened in a thread, and then all that happens, as server-sent events.

    Each one's data fits the schema `Update`. To rejoin, send the last id that you saw, as
    `Last-Event-ID` or as `after`.
    """
    log = await req.log(id)
    bookmark = Bookmark.read(req.http.headers.get("last-event-id") or after, log)

    async def chunks() -> AsyncGenerator[bytes]:
        following = follow(req.engine, log, bookmark, end_user=req.end_user)
        async with aclosing(following) as batches:
            async for batch in batches:
                yield b"".join(
                    event(exact_json.encode(u), updates.name_of(u), at) for at, u in batch
                )

    return StreamResponse(req, chunks())


@route("POST", "/api/threads/{id}/messages/{message_id}/edit", status=202)
async def edit_message(req: UserRequest, id: Id, message_id: Id, body: EditedMessage) -> Receipt:
    """Put a new message in the place of an earlier one. All that followed it is superseded."""
    model, context = checked_model(req, body.model), req.identity.context
    sent = await req.thread(id)._rewind(
        message_id, body.text, body.message_id, model, context, background=True
    )
    await req.wake(await req.log(id))
    return Receipt(id, sent.id)


@route("PUT", "/api/threads/{id}/messages/{message_id}/feedback", status=204)
async def give_feedback(req: UserRequest, id: Id, message_id: Id, body: Feedback) -> None:
    """Rate the answer to a message."""
    await req.thread(id).feedback(message_id, body.rating, body.comment)


@route("POST", "/api/threads/{id}/cancel")
async def cancel_turn(req: UserRequest, id: Id, body: Cancel) -> Cancelled:
    """Stop a turn, with its tools and children. `cancelled` is false if it had ended."""
    return Cancelled(await req.thread(id).cancel(body.message_id))


@route("POST", "/api/threads/{id}/resume", status=202)
async def resume_turn(req: UserRequest, id: Id) -> Receipt:
    """Try a failed turn again."""
    log = require_agent(await req.log(id), req.state.agent.name)
    with req.engine.session(log) as session:
        turn = await submit.resume(session)
    await req.wake(log)
    return Receipt(id, turn.message_id)


@route("POST", "/api/threads/{id}/fork", status=201)
async def fork_thread(req: UserRequest, id: Id, body: Fork) -> ThreadRow:
    """Copy a thread, or its start, into a new one."""
    fork = await req.thread(id).fork(body.at, thread=body.id, model=checked_model(req, body.model))
    return await thread_row(req, await req.log(fork.id))


@route("GET", "/api/threads/{id}/attachments/{seq}/{number}", gives=BYTES)
async def get_attachment(req: UserRequest, id: Id, seq: Number, number: Number) -> Response:
    """A file of the message or the tool result at `seq`. The first is number 1."""
    store, log = req.engine.store, await req.log(id)
    for record in await store.read(log.id, seq - 1, limit=1):
        if isinstance(record.event, ev.MessageReceived | ev.MessageImported | ev.ToolReturned):
            for file in record.event.files[number - 1 : number]:
                if file == ERASED_FILE:
                    raise NotFound("That attachment has been deleted or erased.")
                return download(file.name, await store.get_object(file.original or file.digest))
    raise NotFound(f"The event at {seq} has no attachment {number}.")


@route("GET", "/api/search")
async def search(
    req: UserRequest, q: Query, thread: Id | None = None, limit: Limit = 10, cursor: Cursor = ""
) -> Page[Hit]:
    """The messages that best match a text, in all of the caller's threads or in one."""
    skipped = min(int(cursor), 10_000) if cursor.isdigit() else 0
    return paged(
        await req.user_store.search(q, thread=thread, limit=skipped + limit + 1), cursor, limit
    )


@route("GET", "/api/models")
async def list_models(req: UserRequest) -> Page[ModelRow]:
    """The models that a message may pick: the agent's own, and those that its policy spells out."""
    return Page([ModelRow(id, not index) for index, id in enumerate(model_ids(req))])


async def thread_row(req: UserRequest, log: LogInfo) -> ThreadRow:
    title, status = await read_title(req.engine.store, log.id), cast(Status, log.status)
    created, updated = as_datetime(log.created_ms), as_datetime(log.updated_ms)
    return ThreadRow(
        id=log.name,
        title=title,
        agent=log.agent,
        status=status,
        created=created,
        updated=updated,
        last_seq=log.head,
    )


async def _retry_at(req: UserRequest, log: LogInfo) -> datetime | None:
    """Return when a request that the open turn waits for is sent again, if one has failed."""
    thread = await read_thread(req.engine.store, log.id)
    if (turn := thread.active) is None:
        return None
    awaited = [side.attempts for side in thread.side_calls.values() if not side.follow_up]
    due = [one.due_ms for one in (turn.attempts, *awaited) if one.due_ms and not one.unanswered]
    if turn.delay and not turn.attempts.mark:  # its next round has not begun
        due.append(turn.delay.event.due_ms)
    return as_datetime(max(due)) if due else None


def checked_model(req: UserRequest, model: str | None) -> str | None:
    """Return `model` if a caller may pick it, or raise 422.

    Only models that are named in full qualify, so a caller cannot make up a name that fits a
    pattern.
    """
    if model is not None and model not in (ids := model_ids(req)):
        raise HttpError(422, f"The model {model!r} is not offered. Choose from: {', '.join(ids)}.")
    return model


def model_ids(req: UserRequest) -> list[str]:
    own = [model.id for model in req.engine.model_client.models.main]
    policy = spec_of(req.state.agent).policy
    return [*dict.fromkeys([*own, *(policy._named() if policy else ())])]


async def require_queue_space(req: UserRequest, id: str, message_id: str | None) -> None:
    """Raise 429 if the thread has too many unanswered messages to accept a new one."""
    store, most = req.engine.store, req.state.limits.queued_messages
    log = await store.find_log(THREAD, req.user, checked_id(id, "thread"))
    if log and log.status != "idle":
        waiting = [sent.id for sent in (await read_thread(store, log.id)).unfinished().values()]
        if len(waiting) >= most and message_id not in waiting:
            said = f"This thread has {most} messages with no answer yet. Wait, or cancel some."
            raise HttpError(429, said, {"retry-after": "1"})
