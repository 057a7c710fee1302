"""Updates a thread's view with the user's memories, keeping the prompt cache where it can.

The block in the instructions is written anew only when something in view is no longer true, or
when a compaction has broken the cache anyway. All else arrives as a note.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from perdure.components.contract import Event, Logs, Runtime, Source, Thread
from perdure.components.contract import events as ev
from perdure.components.contract.toolkit import WHOLE_PROMPT, Meaning, clip, now_ms
from perdure.components.memory import prompts
from perdure.components.memory.edits import apply_edits, apply_stalled_edits
from perdure.components.memory.events import MEMORY, MemoriesDelivered, ShownMemory
from perdure.components.memory.extraction_wait import wait_for_extraction
from perdure.components.memory.memory_index import (
    MemoryIndex,
    MemoryRecord,
    read_memories,
    within_budget,
)
from perdure.components.memory.search import MAX_QUERY_CHARS, has_metadata
from perdure.components.memory.settings import MemorySettings

MAX_RELEVANT = 20

_NO_COMPONENT = ""  # asks `Runtime.models` for the agent's own models


def escaped_text(item: MemoryRecord) -> str:
    """Return a memory's text with markup escaped, so that it cannot close or open a block."""
    return escape(item.wording.text, quote=False)


@dataclass(frozen=True, slots=True)
class Delivery:
    """One update of the memories in a thread's view.

    Args:
        as_of: The thread's head when the delivery was planned.
        shown: The memories that the view holds.
        notes: The positions of the view's notes of memories.
        through: The position in the user's memory log that the view reflects.
        afresh: Whether the block must be rewritten.
        waits: Whether to wait first for extraction in the user's threads.
        warn_of_prompt: Called with the agent's name if its prompt has no placeholder.
    """

    settings: MemorySettings
    thread: Thread
    as_of: int
    shown: Collection[ShownMemory]
    notes: Sequence[int]
    through: int
    afresh: bool
    waits: bool
    warn_of_prompt: Callable[[str], None]

    @property
    def _placeholder(self) -> str:
        """The text that the block replaces in the agent's whole prompt, or "" if it has none."""
        whole = self.thread.view.sections.get(WHOLE_PROMPT, "")
        return prompts.PLACEHOLDER if prompts.PLACEHOLDER in whole else ""

    @property
    def _placeholder_changed(self) -> bool:
        """Whether the prompt has gained or lost its placeholder since the block was written."""
        return self._placeholder != self.thread.view.placeholders.get(MEMORY, "")

    async def run(self, runtime: Runtime) -> Sequence[Event]:
        """Return the events that bring the view up to date."""
        turn, view = self.thread.open_turn(), self.thread.view
        if self.thread.rewinds:
            await apply_edits(runtime.logs, runtime.log, self.thread.rewinds)
        lacks_placeholder = view.sections.get(WHOLE_PROMPT) and not self._placeholder
        if lacks_placeholder:
            self.warn_of_prompt(runtime.log.agent)
        elif self.waits:
            await wait_for_extraction(runtime, self.settings.catch_up_s)
            await apply_stalled_edits(runtime.logs, runtime.log.owner)
        index = await read_memories(runtime.logs, runtime.log.owner)
        if not index.on or lacks_placeholder:
            return self.withdraw(off=not index.on)
        window = runtime.models(_NO_COMPONENT)[0].window
        budget = min(self.settings.budget_tokens, (window or 2**30) // 8)
        matches, now = [], now_ms()
        if self.settings.relevant_tokens and index.tokens > budget:
            query = clip(turn.message.text, MAX_QUERY_CHARS)
            matches = await index.matching(
                runtime.logs,
                query,
                4 * MAX_RELEVANT,
                lambda item: item.holds(now),
                self.settings.meaning,
            )
        afresh = (
            self.afresh
            or self._placeholder_changed
            or not all(_is_still_valid(index, shown, now) for shown in self.shown)
        )
        in_view = {entry.id for entry in view.entries if not entry.length}
        shown_ids = set() if afresh else {shown.id for shown in self.shown}

        def is_unseen(item: MemoryRecord) -> bool:
            if item.has_ended(now):
                return False
            origin = item.origin
            here = origin and origin.log == runtime.log.id and origin.first in in_view
            # The thread that a memory came from knows it already, unless it has been edited.
            return not (item.id in shown_ids or (here and item.wording is item.stack[0].wording))

        successors = [
            successor
            for id in sorted(shown_ids)
            if (successor := index.successor(index.items[id])) and is_unseen(successor)
        ]
        # If the replacements do not fit in a note, rewrite the block to drop what they replace.
        if sum(successor.tokens for successor in successors) > budget:
            afresh, shown_ids = True, set()
        block = index.newest(budget, is_unseen) if afresh else []
        changed = dict.fromkeys([] if afresh else (*successors, *index.changed_since(self.through)))
        noted = within_budget(filter(is_unseen, changed), budget)
        shown_ids |= {item.id for item in (*block, *noted)}
        relevant = [item for item in matches if is_unseen(item)]
        noted += within_budget(relevant[:MAX_RELEVANT], min(self.settings.relevant_tokens, budget))
        events = self._set_block(index, block) if afresh else []
        if noted:
            text, sources = _render(prompts.NOTE, index, noted, shown_ids)
            before = turn.id if view.accepted < turn.started else 0
            events.append(ev.NoteAdded(MEMORY, before, text, "transient", sources=sources))
        shown = tuple(ShownMemory(item.id, item.wording.seq) for item in (*block, *noted))
        return [*events, MemoriesDelivered(turn.id, self.as_of, index.head, shown, afresh)]

    def withdraw(self, *, off: bool) -> list[Event]:
        """Return the events that remove every memory from the view."""
        done = MemoriesDelivered(self.thread.open_turn().id, self.as_of, afresh=True, off=off)
        return [*self._set_block(MemoryIndex(), []), done]

    def _set_block(self, index: MemoryIndex, items: Sequence[MemoryRecord]) -> list[Event]:
        text, sources = _render(prompts.BLOCK, index, items, ()) if items else ("", ())
        events: list[Event] = [ev.EntriesRemoved(MEMORY, tuple(self.notes))] if self.notes else []
        is_new = text != self.thread.view.sections.get(MEMORY, "") or self._placeholder_changed
        if is_new or (items and not self._cites(items)):
            events.append(ev.InstructionsSet(MEMORY, text, self._placeholder, sources=sources))
        return events

    def _cites(self, items: Sequence[MemoryRecord]) -> bool:
        """Return whether the view already cites these very memories as its sources.

        The same words from another memory need their own sources, so that erasure finds them.
        """
        return {ShownMemory(item.id, item.wording.seq) for item in items} <= set(self.shown)


async def block_for(
    logs: Logs,
    index: MemoryIndex,
    query: str,
    budget_tokens: int,
    meaning: Meaning,
    metadata: Mapping[str, Any],
) -> str:
    """Return a block for a prompt that no thread of ours keeps. What matches `query` goes first.

    It has only memories that pass the filter `metadata`.
    """
    now, relevant = now_ms(), []

    def wanted(item: MemoryRecord) -> bool:
        return item.holds(now) and has_metadata(item, metadata)

    if index.on and query and index.tokens > budget_tokens:
        query = clip(query, MAX_QUERY_CHARS)
        relevant = await index.matching(logs, query, MAX_RELEVANT, wanted, meaning)
    relevant = within_budget(relevant, budget_tokens // 2)
    left = budget_tokens - sum(item.tokens for item in relevant)
    items = relevant + index.newest(left, lambda item: wanted(item) and item not in relevant)
    return _render(prompts.BLOCK, index, items, ())[0] if index.on and items else ""


def _is_still_valid(index: MemoryIndex, shown: ShownMemory, now: int) -> bool:
    """Return whether a memory in view may stay there.

    A superseded one may, since a note or the user's own words say what replaced it.
    """
    item = index.items.get(shown.id)
    successor = item and item.wording.seq == shown.written and index.successor(item)
    return bool(item and successor and not (item.has_ended(now) or successor.has_ended(now)))


def _render(
    template: str, index: MemoryIndex, items: Sequence[MemoryRecord], shown_ids: Collection[str]
) -> tuple[str, tuple[Source, ...]]:
    """Return `template` filled with a line for each memory, and the sources of that text."""
    lines, cited = [], list(items)
    for item in items:
        lines.append(f"- {item.wording.kind}: {escaped_text(item)}")
        replaced = index.chain(item, lambda each: each.supersedes)
        if old := next((each for each in replaced if each.id in shown_ids), None):
            lines[-1] += f" (This replaces: {escaped_text(old)})"
            cited.append(old)
    return template.format("\n".join(lines)), tuple(map(index.source, cited))
