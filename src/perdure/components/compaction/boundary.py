"""Where to cut. A reply and its tool results always stay or go together."""

from collections.abc import Sequence
from typing import NamedTuple

from perdure.core.request import Entry


class Span(NamedTuple):
    """A planned cut."""

    entries: Sequence[Entry]  # all that comes before the cut
    pinned: tuple[int, ...]  # those of them that stay word for word
    keep_from: int

    @property
    def dropped(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.id not in self.pinned]

    @property
    def freed_tokens(self) -> int:
        return sum(entry.tokens() for entry in self.dropped)


def choose_span(entries: Sequence[Entry], turn: int, keep_tokens: int, most_tokens: int) -> Span:
    """Keep the newest entries up to `keep_tokens`, or the newest exchange up to `most_tokens`."""
    pinned_tokens = sum(entry.tokens() for entry in entries if entry.id == turn)
    start, kept = len(entries), pinned_tokens
    for index in range(len(entries) - 1, -1, -1):
        entry = entries[index]
        kept += 0 if entry.id == turn else entry.tokens()
        if entry.role == "tool":
            continue
        newest = start == len(entries)
        if entry.kind == "summary":
            break
        # The open turn's message costs the same on either side of the cut.
        if entry.id != turn and kept > (most_tokens if newest else min(keep_tokens, most_tokens)):
            break
        start = index
    before = entries[:start]
    pinned = tuple(entry.id for entry in before if entry.id == turn)
    return Span(before, pinned, entries[start].id if start < len(entries) else 0)
