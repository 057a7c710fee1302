"""Routes to read, edit and review a user's memories."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

from perdure.agent.remembering import remember
from perdure.agent.screening import screen
from perdure.client.memories import Remembered, Why
from perdure.components.memory.events import MemoryKind
from perdure.components.memory.memory_index import duplicate_key, read_memories
from perdure.core.text import clean, parse_json
from perdure.server.access import UserRequest
from perdure.server.problems import HttpError
from perdure.server.routing import PAGE_ITEMS, Cursor, Id, Limit, Number, Page, RouteGroup, paged
from perdure.system.clock import now_ms
from perdure.threads.inputs import checked_json

route = RouteGroup("Memories")

When = Annotated[str, Meta(max_length=100, description='A time, a day, or "last March".')]
Query = Annotated[str, Meta(max_length=2000)]
Filter = Annotated[str, Meta(description="A JSON object of the values that each must have.")]
Which = Literal["active", "pending", "all"]


class NewMemory(Struct, forbid_unknown_fields=True):
    text: str
    kind: MemoryKind = "fact"
    metadata: dict[str, Any] | None = None
    at: When | None = None
    until: When | None = None


class Said(Struct, forbid_unknown_fields=True):
    role: Literal["user", "assistant", "system"]
    content: str
    at: When | None = None
    id: Id | None = None


class Conversation(Struct, forbid_unknown_fields=True):
    """`metadata` goes to each new memory, and `timezone` says what "tomorrow" meant."""

    messages: list[Said]
    thread: Id | None = None
    metadata: dict[str, Any] | None = None
    timezone: Id | None = None


class MemorySearch(Struct, forbid_unknown_fields=True):
    """With `as_of`, it finds what was true then. A list in `metadata` allows any of its items."""

    query: Query
    limit: Limit = 10
    kind: MemoryKind | None = None
    metadata: dict[str, Any] | None = None
    as_of: When | None = None
    timezone: Id | None = None


class PromptBlock(Struct):
    text: str


class EditedMemory(Struct, forbid_unknown_fields=True):
    text: str | None = None
    kind: MemoryKind | None = None
    metadata: dict[str, Any] | None = None


class Review(Struct, forbid_unknown_fields=True):
    accept: bool


class Switch(Struct, forbid_unknown_fields=True):
    on: bool


@route("GET", "/api/memories")
async def list_memories(
    req: UserRequest, which: Which = "active", limit: Limit = PAGE_ITEMS, cursor: Cursor = ""
) -> Page[Remembered]:
    """The caller's memories, oldest first: those in force, those that wait for review, or all."""
    return paged(await req.user_store.memories(which=which), cursor, limit)


@route("POST", "/api/memories", status=201)
async def add_memory(req: UserRequest, body: NewMemory, only_new: bool = False) -> Remembered:
    """Add a memory by hand. A known text gives its memory, or with `only_new`, the status 409."""
    given: dict[str, Any] = asdict(body) | {"text": await _screened(req, body.text)}
    if only_new:
        index = await read_memories(req.engine.store, req.user)
        known = index.by_duplicate_key.get(duplicate_key(given["text"]))
        if known and known.holds(now_ms()):
            raise HttpError(409, "That is remembered already, so nothing was added.")
    return await req.user_store.add_memory(**given)


@route("POST", "/api/memory/remember")
async def remember_conversation(req: UserRequest, body: Conversation) -> Page[Remembered]:
    """Store a conversation from elsewhere, and extract memories. It gives those that changed.

    If it is cut short, send it again: only what is unread is read.
    """
    given = asdict(body) | {"messages": [asdict(message) for message in body.messages]}
    context = checked_json(req.identity.context, "context")
    return Page(await remember(req.engine, req.user, context=context, **given))


@route("POST", "/api/memory/search")
async def search_memories(req: UserRequest, body: MemorySearch) -> Page[Remembered]:
    """The caller's memories that best match a text, the best first."""
    return Page(await req.user_store.search_memories(**asdict(body)))


@route("GET", "/api/memory/prompt")
async def memory_prompt(
    req: UserRequest, q: Query = "", budget_tokens: Number = 1000, metadata: Filter = "{}"
) -> PromptBlock:
    """The caller's memories as a block for a system prompt. Those that match `q` go first."""
    try:
        filters = parse_json(metadata)
    except ValueError as error:
        raise HttpError(422, f"metadata must be a JSON object, but is not JSON: {error}.") from None
    store = req.user_store
    return PromptBlock(await store.memory_prompt(q, budget_tokens=budget_tokens, metadata=filters))


@route("GET", "/api/memories/{id}")
async def get_memory(req: UserRequest, id: Id) -> Why:
    """A memory with its history, and the threads that were given it."""
    return await req.user_store.why(id)


@route("PATCH", "/api/memories/{id}")
async def edit_memory(req: UserRequest, id: Id, body: EditedMemory) -> Remembered:
    """Change its text, its kind or all of its metadata."""
    text = body.text and await _screened(req, body.text)
    return await req.user_store.edit_memory(id, text, kind=body.kind, metadata=body.metadata)


@route("DELETE", "/api/memories/{id}")
async def delete_memory(req: UserRequest, id: Id) -> Remembered:
    """Stop using it. It stays as history until it is forgotten."""
    return await req.user_store.delete_memory(id)


@route("POST", "/api/memories/{id}/undo")
async def undo_memory(req: UserRequest, id: Id, changes: Number | None = None) -> Remembered:
    """Take back its latest change. It is refused if it has had more than `changes` changes."""
    return await req.user_store.undo_memory(id, changes=changes)


@route("POST", "/api/memories/{id}/restore")
async def restore_memory(req: UserRequest, id: Id) -> Remembered:
    """Bring back one that is out of force. One that is in force stays as it is."""
    return await req.user_store.restore_memory(id)


@route("POST", "/api/memories/{id}/review")
async def review_memory(req: UserRequest, id: Id, body: Review) -> Remembered:
    """Accept or reject a proposal."""
    return await req.user_store.review_memory(id, accept=body.accept)


@route("GET", "/api/memory")
async def get_switch(req: UserRequest) -> Switch:
    """Whether memory is on for the caller."""
    return Switch(await req.user_store.memory_is_on())


@route("PUT", "/api/memory")
async def set_switch(req: UserRequest, body: Switch) -> Switch:
    """Off keeps the memories, and stops both their use and all learning."""
    await req.user_store.switch_memory(body.on)
    return body


async def _screened(req: UserRequest, text: str) -> str:
    """Return a memory's text as the agent's hooks pass it. It is for no thread."""
    context = checked_json(req.identity.context, "context")
    return await screen(req.engine, req.user, "", clean(text), context)
