"""Plans the erasure of a memory, with the message that it came from and the texts that repeat it.

What holds a verbatim copy goes by its derivation. What a model wrote goes only if its thread had
been given the memory or the message, and it repeats the memory.
"""

from collections.abc import Sequence
from functools import partial

from perdure.client.erasure.files import exactly_derived
from perdure.client.erasure.threads import WORKS
from perdure.client.memories import lineage
from perdure.components.memory import upkeep
from perdure.components.memory.events import MEMORY, MemoryChanged, MemoryWritten, ProposalsJudged
from perdure.components.memory.memory_index import (
    IN_FORCE,
    MemoryIndex,
    MemoryRecord,
    duplicate_key,
    read_memories,
)
from perdure.components.memory.repeats import Repeats
from perdure.components.titles import Titled
from perdure.components.tools.events import CallChecked
from perdure.core import events as ev
from perdure.core.event import Event, LogBound, content_text
from perdure.core.log import THREAD
from perdure.errors import NotFound
from perdure.store.contract import GONE, Place, PlanOutdated, Store
from perdure.store.erasure_plan import WHOLE, Derived, ErasurePlan, Removal

# The events that hold the very text of what they derive from, or that exist only for it.
_COPIES = (ev.SideCallOpened, ev.ModelCalled, ev.ToolReturned, ev.EntryRestored, LogBound, Titled)
_MODEL_TEXTS = (ev.ReplyHeld, ev.ModelFailed, ev.ModelInterrupted, ev.PrefixCut, ev.TurnEnded)


async def plan_memory(store: Store, owner: str, id: str) -> ErasurePlan:
    """Return the plan that erases `owner`'s memory `id`, and those that it replaced."""
    index = await read_memories(store, owner)
    memories = _with_twins(index, lineage(index, upkeep.find(index, id)))
    repeats, ids = Repeats(memories), {memory.id for memory in memories}
    plan = ErasurePlan(store, owner, partial(_rule, owner, repeats))
    plan.watch(index.log, index.head, partial(_is_about, ids))
    changes = [change for memory in memories for change in memory.changes]
    own = [Place(index.log, seq) for change in changes for seq in (change.seq, change.wording.seq)]
    messages = [
        (Place(source.log, source.first), change.event.action)
        for change in changes
        for source in change.event.sources
        if source.log not in ("", index.log)
    ]
    proposals = [Place(s.log, s.first) for memory in memories for s in memory.proposing_replies]
    await plan.read([*proposals, *(place for place, _ in messages)])

    def goes(place: Place, action: str) -> bool:
        if action in ("withdrawn", "questioned") and place in plan.records:
            return repeats.found_in(content_text(plan.records[place].event))
        return action in ("added", "proposed")

    roots = [*own, *(place for place, action in messages if goes(place, action))]
    # An extractor's reply exists only for its proposals. A call in the conversation is cut out.
    roots += [p for p in proposals if p in plan.records and not plan.records[p].event.shown()]
    await plan.remove(dict.fromkeys(roots, WHOLE))
    await _remove_repeats(plan, repeats, proposals)
    return plan


def _with_twins(index: MemoryIndex, memories: list[MemoryRecord]) -> list[MemoryRecord]:
    """Add the memories with the same words that are no longer in force."""
    wordings = {duplicate_key(c.wording.text) for memory in memories for c in memory.changes}
    return memories + [
        other
        for other in index.items.values()
        if other.status not in IN_FORCE and duplicate_key(other.wording.text) in wordings
    ]


def _is_about(ids: set[str], event: Event) -> bool:
    if type(event) is ProposalsJudged:
        return bool(ids.intersection(event.repeats))
    return isinstance(event, MemoryWritten | MemoryChanged) and event.id in ids


def _rule(owner: str, repeats: Repeats, derived: Derived) -> Removal | None:
    event = derived.record.event
    if derived.is_copy:
        return derived.cause.removal
    if derived.log.kind in WORKS or type(event) is MemoryWritten or _is_from_person(event):
        return None
    is_copied = derived.cause.log.kind == MEMORY or isinstance(event, _COPIES)
    is_copied = is_copied or _imported_role(event) == "tool"
    is_elsewhere = derived.log.owner != owner or derived.log.kind not in (THREAD, MEMORY)
    if is_copied or is_elsewhere or repeats.found_in(content_text(event)):
        return exactly_derived(derived)
    return None


async def _remove_repeats(plan: ErasurePlan, repeats: Repeats, proposals: Sequence[Place]) -> None:
    """Read each thread from where it was given something erased, and take what repeats it."""
    read_from: dict[str, int] = {}

    def matters(event: Event) -> bool:
        return _repeating(repeats, event) is not None

    while True:
        starts: dict[str, int] = {}
        for log, seq in sorted([*plan.removals(), *proposals]):
            if log in plan.logs and (plan.logs[log].kind, plan.logs[log].owner) == (
                THREAD,
                plan.owner,
            ):
                starts.setdefault(log, seq)
        starts = {log: seq for log, seq in starts.items() if seq < read_from.get(log, seq + 1)}
        if not starts:
            return
        read_from |= starts  # also for a thread that another erasure has just taken
        removals: dict[Place, Removal] = {}
        for thread in await plan.store.with_children(plan.owner, starts):
            # A child knows only its task, which may repeat the memory, so it is read whole.
            read_from[thread.id] = start = 1 if thread.parent else starts[thread.id]
            if thread.status != GONE:
                plan.watch(thread.id, thread.head, matters)
                removals |= await _repeats_in(plan.store, thread.id, start, repeats)
        await plan.remove(removals)


async def _repeats_in(store: Store, log: str, start: int, repeats: Repeats) -> dict[Place, Removal]:
    """Return what goes from the position `start` of a thread to its end."""
    found: dict[Place, Removal] = {}
    try:
        async for record in store.scan(log, start - 1):
            event = record.event
            removal = _repeating(repeats, event)
            if type(event) is ev.ToolReturned and (call := found.get(Place(log, event.reply))):
                was_given = call.parts is None or event.index in call.parts
                if was_given and (event.whole or repeats.found_in(event.text)):
                    removal = WHOLE
            if removal:
                found[Place(log, record.seq)] = removal
    except NotFound:
        raise PlanOutdated from None
    return found


def _repeating(repeats: Repeats, event: Event) -> Removal | None:
    """Return what an event loses for repeating the memory. What a person wrote loses nothing."""
    if isinstance(event, ev.ModelReplied | ev.MessageImported) and _imported_role(event) in (
        "",
        "assistant",
    ):
        if repeats.found_in(event.text):
            return WHOLE
        calls = frozenset(
            i for i, call in enumerate(event.calls) if repeats.found_in(call.arguments)
        )
        # Removing no part still takes the reasoning, and what the provider's tools did.
        return Removal(calls) if calls or repeats.found_in(_workings(event)) else None
    is_task = type(event) is ev.MessageReceived and not event.from_person
    is_from_store = isinstance(event, ev.ToolReturned) and event.sources and event.echo
    # A report that a hook has changed no longer derives from the child's answer.
    is_report = isinstance(event, ev.ToolReturned) and event.reported
    is_hooks = type(event) is CallChecked or (
        type(event) is ev.SideCallOpened and event.purpose == "hook"
    )
    if (
        is_task
        or is_from_store
        or is_report
        or is_hooks
        or type(event) is ev.NestedCallMade
        or _imported_role(event) == "tool"
        or isinstance(event, _MODEL_TEXTS)
    ):
        return WHOLE if repeats.found_in(content_text(event)) else None
    return None


def _workings(event: ev.ModelReplied | ev.MessageImported) -> str:
    """Return a reply's reasoning, with the inputs and outputs of its provider's tools."""
    if isinstance(event, ev.MessageImported):
        return ""
    texts = (text for call in event.provider_calls for text in (call.input, call.output))
    return "\n".join([event.reasoning, *texts])


def _imported_role(event: Event) -> str:
    return event.role if type(event) is ev.MessageImported else ""


def _is_from_person(event: Event) -> bool:
    return type(event) is ev.MessageReceived and event.from_person
