"""Searches a user's memories by words, by a time that the query names, and by metadata."""

import json
from collections.abc import Mapping
from typing import Any

from perdure.components.contract import Logs
from perdure.components.contract.toolkit import (
    STORE_MEANING,
    Meaning,
    dates,
    local_day,
    now_ms,
    span_ms,
)
from perdure.components.memory.memory_index import IN_FORCE, MemoryIndex, MemoryRecord
from perdure.errors import InputError

MAX_QUERY_CHARS = 2000

# Other memory stores' filters have these. Taken as plain values, they would quietly match nothing.
_COMPARISONS = ("eq", "ne", "gt", "gte", "lt", "lte", "in", "nin", "contains", "icontains")
_CONNECTIVES = ("AND", "OR", "NOT")
_WILDCARD = "*"


def times_in(text: str, zone: str) -> range | None:
    """Return the past times that `text` names first, as "yesterday" does, or None."""
    now = now_ms()
    for found in dates.expressions(text[:MAX_QUERY_CHARS], local_day(now, zone), looking_back=True):
        if (times := span_ms(found.period.first, found.period.last, zone)).start <= now:
            return times
    return None


def require_no_operator(wanted: Mapping[str, Any]) -> None:
    """Raise InputError if a filter on metadata has an operator, since none is supported."""
    for name, value in wanted.items():
        if operator := _operator_in(name, value):
            raise InputError(
                f"A filter on metadata has no operators, so {operator[:40]!r} cannot be used. Give "
                'each key a value or a list of values, as in {"app": "shop", "tags": ["a", "b"]}, '
                "and test anything else on the results' metadata."
            )


def _operator_in(name: str, value: object) -> str | None:
    has_objects = any(isinstance(each, dict) for each in _with_items(value))
    if has_objects and name.removeprefix("$").upper() in _CONNECTIVES:
        return name
    if isinstance(value, dict):
        return next((key for key in value if key in _COMPARISONS or key.startswith("$")), None)
    return _WILDCARD if value == _WILDCARD else None


def has_metadata(item: MemoryRecord, wanted: Mapping[str, Any]) -> bool:
    """Return whether a memory has each of these values.

    A list stands for any of its items, both in the filter and in the memory.
    """
    own = json.loads(item.wording.metadata or "{}") if wanted else {}
    return all(
        name in own and any(each in _with_items(value) for each in _with_items(own[name]))
        for name, value in wanted.items()
    )


def _with_items(value: object) -> list[object]:
    return [value, *value] if isinstance(value, list) else [value]


async def search_memories(
    logs: Logs,
    index: MemoryIndex,
    query: str,
    limit: int,
    *,
    zone: str = "",
    as_of: range | None = None,
    with_past: bool = False,
    kind: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    meaning: Meaning = STORE_MEANING,
) -> list[MemoryRecord]:
    """Return the memories that best match `query`.

    If it names a time, the matches that were said or true then come first, and what else was said
    then follows them.

    Args:
        zone: The time zone in which that time is meant.
        as_of: Only those that were true at one of these times. By default, those that hold now.
        with_past: Also those that were replaced or have ended.
    """
    now, named = now_ms(), None if as_of else times_in(query, zone)

    def wanted(item: MemoryRecord) -> bool:
        if as_of:
            fits = item.held_during(as_of)
        elif with_past:
            fits = item.status in (*IN_FORCE, "superseded")
        else:
            fits = item.holds(now) or bool(named and item.held_during(named))
        return fits and kind in (None, item.wording.kind) and has_metadata(item, metadata or {})

    found = await index.matching(logs, query, 4 * limit if named else limit, wanted, meaning)
    if named is None:
        return found
    said_then = [i for i in reversed(index.items.values()) if i.since_ms in named and wanted(i)]
    true_then = [item for item in found if item.held_during(named)]
    true_then.sort(key=lambda item: item.since_ms not in named)
    return [*dict.fromkeys([*true_then, *said_then, *found])][:limit]
