"""How memories are put to the model."""

from collections.abc import Iterable, Sequence
from html import escape

from perdure.components.memory.book import Item
from perdure.core.text import estimate_tokens

BLOCK = (
    "What you remember about this user from earlier conversations, newest first. Their current "
    "words win over it.\n<memories>\n{}\n</memories>"
)
NOTE = "[Newly remembered about this user, from elsewhere]\n<memories>\n{}\n</memories>"


def choose(items: Sequence[Item], budget_tokens: int) -> list[Item]:
    """Rules before facts and the newest first, skipping what does not fit."""
    chosen = []
    for item in sorted(items, key=lambda i: (i.memory.kind != "rule", -i.source.first)):
        if (cost := estimate_tokens(_line(item)) + 1) <= budget_tokens:
            budget_tokens -= cost
            chosen.append(item)
    return chosen


def render(frame: str, items: Iterable[Item]) -> str:
    return frame.format("\n".join(map(_line, items)))


def _line(item: Item) -> str:
    # A memory is one line with no markup, so it cannot close its block or open another.
    return f"- {item.memory.kind}: {escape(item.memory.text, quote=False)}"
