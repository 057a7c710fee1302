"""Checks the memories that a model proposes, and admits those that the user's words support."""

import re
import secrets
from collections.abc import Sequence
from typing import Literal, cast

from msgspec import Struct
from msgspec.structs import replace

from perdure.components.contract import Event, LogInfo, Runtime, Source
from perdure.components.contract.toolkit import (
    HIDDEN,
    dates,
    holds_secret,
    local_day,
    significant_terms,
    span_ms,
)
from perdure.components.memory.events import (
    Action,
    MemoryChanged,
    MemoryKind,
    MemoryWritten,
    ProposalsJudged,
    ReplacementExplained,
)
from perdure.components.memory.memory_index import (
    IN_FORCE,
    MemoryIndex,
    MemoryRecord,
    duplicate_key,
    normalise,
    open_memories,
)
from perdure.components.memory.redaction import hide_repeats

MAX_MEMORY_CHARS = 1000
MAX_METADATA_CHARS = 10_000  # of JSON
MAX_REASON_CHARS = 300
MAX_TOPICS_CHARS = 200
MIN_QUOTE_BYTES = 3

_LATIN = r"[0-9A-Za-z\u00c0-\u024f]"  # other scripts may put no space before or after a word
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


class MessageText(Struct, frozen=True):
    """The text of a message, or of one part of a long message."""

    seq: int
    message_id: str
    at_ms: int
    text: str
    role: Literal["user", "assistant"] = "user"
    timezone: str = ""


class MemoryProposal(Struct, frozen=True):
    """A change that a model proposes.

    `id` names the memory to replace or withdraw. With no `kind`, a replacement has that memory's.
    `seq` is the position of the quoted message, or 0 if it may be any.
    """

    quote: str
    action: Literal["add", "replace", "withdraw"] = "add"
    id: str = ""
    kind: MemoryKind | None = None
    text: str = ""
    reason: str = ""
    topics: str = ""
    seq: int = 0


class Evidence(Struct, frozen=True):
    """What the model had read when it made its proposals.

    Args:
        messages: What the user typed. Each quote must come from one of these.
        reply_seq: The position of the model's reply that holds the proposals.
        replies: The assistant's earlier replies.
        memories: The memories that the model was shown.
        untrusted: Whether it also read tool results or files. If so, any word that is not the
            user's is suspect.
        secrets: The secrets that were found in the conversation.
        metadata: The JSON that each new memory gets. With none, a replacement keeps the old one's.
        thread: The thread that has the messages, if not the one that has the reply.
    """

    messages: Sequence[MessageText]
    reply_seq: int
    replies: str = ""
    memories: str = ""
    untrusted: bool = False
    secrets: Sequence[str] = ()
    metadata: str = ""
    thread: LogInfo | None = None


class _ProposalRefused(Exception):
    """Raised when a proposal is refused. Its argument is the cause that is recorded."""


async def submit(
    runtime: Runtime,
    batch: str,
    proposals: Sequence[MemoryProposal | None],
    evidence: Evidence,
    *,
    review: bool,
) -> ProposalsJudged:
    """Judge proposals and make their changes in one append, once for each `batch`."""
    thread, logs = evidence.thread or runtime.log, runtime.logs
    index = await open_memories(logs, thread.owner, thread.id)
    reply = Source(evidence.reply_seq, evidence.reply_seq, runtime.log.id)

    def decide(index: MemoryIndex) -> list[Event]:
        judge = Judge(index, thread, evidence, review)
        verdicts = tuple(map(judge.verdict, proposals))
        return [*judge.events, ProposalsJudged(batch, reply, verdicts, tuple(judge.repeats))]

    await index.change(logs, decide, batch)
    record = await logs.find(index.log, batch)
    return cast(ProposalsJudged, record and record.event)


def new_id(index: MemoryIndex) -> str:
    """Return a random id that none of the user's memories has."""
    while True:
        id = f"m{secrets.token_hex(4)}"
        if id not in index.items:
            return id


class Judge:
    """Judges one batch of proposals, and collects the events for those that it admits."""

    def __init__(
        self, index: MemoryIndex, thread: LogInfo, evidence: Evidence, review: bool
    ) -> None:
        self.events: list[Event] = []
        self.repeats: list[str] = []
        self._index = index
        self._thread = thread
        self._evidence = evidence
        self._review = review
        self._added: set[str] = set()  # the duplicate keys of what this batch has added
        self._retired: set[str] = set()

    def verdict(self, proposal: MemoryProposal | None) -> tuple[str, str]:
        """Return (the changed memory's id, "") if admitted, or else ("", the cause)."""
        try:
            if proposal is None:
                raise _ProposalRefused("unreadable")
            if duplicate := self._index.by_duplicate_key.get(duplicate_key(proposal.text)):
                self.repeats.append(duplicate.id)
            return self._admit(proposal), ""
        except _ProposalRefused as refusal:
            return "", refusal.args[0]

    def _admit(self, proposal: MemoryProposal) -> str:
        if self._gives_away_secret(proposal):
            raise _ProposalRefused("secret")
        message, quote = self._quoted(proposal.quote, proposal.seq)
        if not (self._index.on and self._index.was_on(message.at_ms)):
            raise _ProposalRefused("memory_is_off")
        if self._index.is_superseded(self._thread.id, message.seq):
            raise _ProposalRefused("outdated")
        old = None if proposal.action == "add" else self._target(proposal.id, message)
        receipt = MemoryChanged(
            old.id if old else "",
            "questioned" if self._review else "withdrawn",
            said_ms=message.at_ms,
            quote=quote,
            reason=normalise(proposal.reason)[:MAX_REASON_CHARS],
            thread=self._thread.name,
            message_id=message.message_id,
            sources=(Source(message.seq, message.seq, self._thread.id),),
        )
        if old and proposal.action == "withdraw":
            if old.status == "questioned" and self._review:
                raise _ProposalRefused("duplicate")
            terms, evidence = own_terms(old.wording.text), self._evidence
            prompted = evidence.untrusted or terms & own_terms(evidence.replies)
            if prompted and not terms & own_terms(message.text):  # the user may not have asked
                raise _ProposalRefused("not_the_users_words")
            self._retire(old, receipt)
            return old.id
        kind = proposal.kind or (old.wording.kind if old else "fact")
        today = local_day(message.at_ms, message.timezone)
        # A rule such as "tell me what is due today" means a new day each time.
        text = dates.with_dates(normalise(proposal.text), today, only_ends=kind == "rule")
        last = dates.last_day(text, today)
        written = MemoryWritten(
            new_id(self._index),
            kind,
            self._checked(text, message, old),
            normalise(proposal.topics)[:MAX_TOPICS_CHARS],
            span_ms(last, last, message.timezone).stop if last else 0,
            self._evidence.metadata,
            sources=receipt.sources,
        )
        return self._add(written, receipt, old)

    def _gives_away_secret(self, proposal: MemoryProposal) -> bool:
        """Return whether a proposal holds a secret, even without the words that marked it as one.

        "Likes tulip7" looks harmless, unless the user has just said "my password is tulip7".
        """
        parts = [
            normalise(part)[: 2 * MAX_MEMORY_CHARS]  # longer text is never stored
            for part in (proposal.quote, proposal.text, proposal.reason, proposal.topics)
        ]
        return HIDDEN in proposal.text or any(
            holds_secret(part) or hide_repeats(part, self._evidence.secrets) != part
            for part in parts
        )

    def _add(self, written: MemoryWritten, receipt: MemoryChanged, old: MemoryRecord | None) -> str:
        id = written.id
        action: Action = "proposed" if self._review else "added"
        self._added.add(duplicate_key(written.text))
        self.events.append(written)
        added = replace(receipt, id=id, action=action, other=old.id if old else "")
        self.events.append(replace(added, reason="") if old else added)
        if old:
            sources = (*receipt.sources, self._index.source(old))
            self.events.append(ReplacementExplained(id, receipt.reason, sources=sources))
            if not self._review:
                self._retire(old, replace(receipt, action="superseded", other=id))
        return id

    def _retire(self, old: MemoryRecord, receipt: MemoryChanged) -> None:
        self._retired.add(old.id)
        self.events.append(replace(receipt, sources=(*receipt.sources, self._index.source(old))))

    def _quoted(self, quote: str, seq: int) -> tuple[MessageText, str]:
        """Return the newest message that has `quote` as whole words, and its spelling of them."""
        wanted = (
            normalise(quote).translate(_STRAIGHT_QUOTES).strip("\"'.!?\u3002 ")[:MAX_MEMORY_CHARS]
        )
        pattern = _whole_words(wanted)
        for message in reversed(self._evidence.messages):
            text = normalise(message.text)
            match = pattern.search(text.translate(_STRAIGHT_QUOTES))
            if seq not in (0, message.seq):
                continue
            if match and len(wanted.encode()) >= MIN_QUOTE_BYTES and own_terms(wanted):
                return message, text[match.start() : match.end()]
        raise _ProposalRefused("not_the_users_words")

    def _target(self, id: str, message: MessageText) -> MemoryRecord:
        """Return the memory to replace or withdraw, if `message` is allowed to change it."""
        old = self._index.items.get(id.strip())
        if old is None:
            raise _ProposalRefused("unknown_id")
        if old.status not in IN_FORCE or old.id in self._retired:
            raise _ProposalRefused("not_active")
        if old.said_ms > message.at_ms:
            raise _ProposalRefused("outdated")  # extraction ran late, and the user has spoken since
        return old

    def _checked(self, proposed: str, message: MessageText, old: MemoryRecord | None) -> str:
        """Return the normalised text of a new memory, or refuse it."""
        text, index = normalise(proposed), self._index
        if not 0 < len(text) <= MAX_MEMORY_CHARS:
            raise _ProposalRefused("too_long" if text else "empty")
        if duplicate_key(text) in index.by_duplicate_key or duplicate_key(text) in self._added:
            raise _ProposalRefused("duplicate")
        erased = Source(message.seq, message.seq, self._thread.id) in index.erased_origins
        if erased or index.retired_ms.get(duplicate_key(text), 0) > message.at_ms:
            raise _ProposalRefused("outdated")
        if self._is_hearsay(own_terms(text) - own_terms(old.wording.text if old else ""), message):
            raise _ProposalRefused("not_the_users_words")
        return text

    def _is_hearsay(self, terms: set[str], message: MessageText) -> bool:
        """Return whether most of `terms` come from somewhere other than the user's message.

        Otherwise a true quote, such as "thanks", could carry in what somebody else said.
        """
        evidence, own = self._evidence, terms & own_terms(message.text)
        foreign = terms - own if evidence.untrusted else (terms - own) & own_terms(evidence.replies)
        echoed = set() if own else terms & own_terms(evidence.memories)
        return 2 * max(len(foreign), len(echoed)) > len(terms)


def _whole_words(quote: str) -> re.Pattern[str]:
    """Return a pattern that matches `quote` in any letter case, but not inside a longer word."""
    pattern, first, last = re.escape(quote), quote[:1], quote[-1:]
    if first.isascii() and first.isalnum():
        pattern = rf"(?<!{_LATIN}){pattern}"
    may_be_cut = len(quote) >= MAX_MEMORY_CHARS
    if last.isascii() and last.isalnum() and not may_be_cut:
        pattern = rf"{pattern}(?!{_LATIN})"
    return re.compile(pattern, re.IGNORECASE)


def own_terms(text: str) -> set[str]:
    """Return the terms of `text`, except for "user", which nearly every memory has."""
    return significant_terms(text) - {"user"}
