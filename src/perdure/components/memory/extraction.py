"""Asking a model what to remember, and admitting only what the user's own words support."""

import json
import re
from collections.abc import Container, Sequence
from datetime import UTC, datetime

import msgspec
from msgspec import Struct

from perdure.components.memory.book import (
    MAX_MEMORY_CHARS,
    MemoryAdded,
    MemoryKind,
    gist,
    new_id,
    normalise,
)
from perdure.core.event import Source
from perdure.core.request import Prompt
from perdure.core.text import clean_json

EXTRACTION_PROMPT = """\
You keep an assistant's long-term memory of one user. From the user's new messages, pick out what \
will still matter in other conversations: a "fact" about the user, or a "rule" that the user gives \
for how to behave from now on. Questions, small talk and one-off requests are not memories, and \
most messages hold none. Do not repeat what is known, and never keep a secret such as a password. \
For each memory, copy the user's exact words as "quote", and write one short sentence in the \
user's language as "text", with dates made absolute. Answer in JSON. Examples:

"Open report.csv and sum the second column."
{"memories": []}

"I teach chemistry. What is a mole?"
{"memories": [{"quote": "I teach chemistry", "kind": "fact", "text": \
"The user teaches chemistry."}]}

"Where did I park?"
{"memories": []}

"Thanks! Always use metric units."
{"memories": [{"quote": "Always use metric units", "kind": "rule", "text": "Use metric units."}]}"""

MIN_MESSAGE_CHARS = 3
MAX_PROPOSALS = 20

_SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {
            "memories": {
                "type": "array",
                "items": {
                    "type": "object",
                    "properties": {
                        "quote": {"type": "string"},
                        "kind": {"type": "string", "enum": ["fact", "rule"]},
                        "text": {"type": "string"},
                    },
                    "required": ["quote", "kind", "text"],
                    "additionalProperties": False,
                },
            }
        },
        "required": ["memories"],
        "additionalProperties": False,
    }
)
_SECRET = re.compile(
    r"\b(sk-[\w-]{16,}|gh[pousr]_\w{20,}|AKIA[0-9A-Z]{16}|xox[abp]-[\w-]{10,}|AIza[\w-]{30,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY"
    r"|\b(?i:password|passphrase|api[ _-]?key|access token|pin)\s*(is\b|=|:)"
)


class Said(Struct, frozen=True):
    """A message that the user typed, or a part of a long one."""

    seq: int
    message_id: str
    at_ms: int
    text: str


class Proposal(Struct, frozen=True):
    quote: str
    kind: MemoryKind
    text: str


def build_prompt(
    instructions: str, known: Sequence[str], said: Sequence[Said], max_output: int
) -> Prompt:
    day = datetime.fromtimestamp(said[-1].at_ms / 1000, UTC).date() if said else ""
    parts = [f"Known already: {json.dumps(list(known), ensure_ascii=False)}"] if known else []
    parts.append(f"The user's new messages, of {day}:")
    parts += [json.dumps(message.text, ensure_ascii=False) for message in said]
    return Prompt(instructions, "\n".join(parts), max_output, _SCHEMA)


def read_proposals(answer: str) -> list[Proposal | None]:
    """The proposals in a model's answer, with None for whatever cannot be read as one."""
    try:
        # Servers that ignore the schema may put a code fence or a remark around the JSON.
        parsed, _ = json.JSONDecoder().raw_decode(answer, answer.index("{"))
        items = list(clean_json(parsed)["memories"])[:MAX_PROPOSALS]
    except (ValueError, LookupError, TypeError, RecursionError):
        return [None]
    proposals: list[Proposal | None] = []
    for item in items:
        try:
            proposals.append(msgspec.convert(item, Proposal))
        except msgspec.ValidationError:
            proposals.append(None)
    return proposals


def admit(
    proposals: Sequence[Proposal | None],
    said: Sequence[Said],
    known: Container[str],
    *,
    log: str,
    thread: str,
) -> tuple[list[MemoryAdded], list[str]]:
    """The memories to add, and the cause of each refusal."""
    added: dict[str, MemoryAdded] = {}
    refused: list[str] = []
    for proposal in proposals:
        if proposal is None:
            refused.append("unreadable")
            continue
        text, quote = normalise(proposal.text), gist(proposal.quote)
        source = next((m for m in said if quote in normalise(m.text).casefold()), None)
        if source is None or len(quote) < MIN_MESSAGE_CHARS:
            refused.append("not_the_users_words")
        elif not 0 < len(text) <= MAX_MEMORY_CHARS:
            refused.append("too_long" if text else "empty")
        elif _SECRET.search(text) or _SECRET.search(proposal.quote):
            refused.append("secret")
        elif gist(text) in known or gist(text) in added:
            refused.append("duplicate")
        else:
            added[gist(text)] = MemoryAdded(
                new_id(),
                proposal.kind,
                text,
                normalise(proposal.quote),
                thread,
                source.message_id,
                sources=(Source(source.seq, source.seq, log),),
            )
    return list(added.values()), refused
