"""The caller, and all that is stored of them."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from msgspec import Struct
from starlette.responses import Response

from perdure.agent.forgetting import Forgotten
from perdure.server.access import Guest, Visit
from perdure.server.problems import Refused
from perdure.server.responses import Stream
from perdure.server.routing import Id, Routes
from perdure.server.tokens import TOKEN

route = Routes("Account")

LINES = "application/x-ndjson"


class Health(Struct):
    ready: bool


class Caller(Struct):
    user: str
    operator: bool


class Forget(Struct, forbid_unknown_fields=True):
    """Name one thing. `path` is a file's, or `stories/NAME`. `everything` ends the tokens too."""

    thread: Id | None = None
    memory: Id | None = None
    path: str | None = None
    everything: bool = False
    keep_memories: bool = False
    keep_files: bool = False
    dry_run: bool = False


@route("GET", "/healthz", level="anyone")
async def health(guest: Guest) -> Health:
    """200 while the server takes work and its store answers."""
    if guest.site.closing:
        raise Refused(503, "The server is stopping.")
    await guest.engine.store.find_log(TOKEN, "", "")
    return Health(True)


@route("GET", "/api/me")
async def get_caller(visit: Visit) -> Caller:
    """Whose token this is."""
    return Caller(visit.user, visit.identity.operator)


@route("GET", "/api/export", gives=LINES)
async def export(visit: Visit, thread: Id | None = None) -> Response:
    """All that is stored of the caller, or one thread's messages, as JSON Lines."""
    name = (await visit.log(thread)).name if thread else "perdure-export"

    async def lines() -> AsyncGenerator[bytes]:
        async with aclosing(
            visit.own.export_messages(thread) if thread else visit.own.export()
        ) as rows:
            async for row in rows:
                yield msgspec.json.encode(row) + b"\n"

    return Stream(visit, lines(), LINES, f"{name}.jsonl")


@route("POST", "/api/forget")
async def forget(visit: Visit, body: Forget) -> Forgotten:
    """Erase a thread, a memory, a file, a story or everything, and all that derives from it."""
    options = msgspec.structs.asdict(body)
    named = sum(one is not None for one in (body.thread, body.memory, body.path))
    if named + options.pop("everything") != 1:
        raise Refused(422, "Name exactly one of thread, memory, path and everything.")
    return await visit.own.forget(user=visit.user, **options)
