"""Asks a model which memories a user's new messages add, replace or withdraw."""

import asyncio
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import cast

from msgspec.structs import replace

from perdure.components.contract import (
    THREAD,
    LogInfo,
    ModelInfo,
    Prompt,
    Record,
    Runtime,
    Source,
    Usage,
)
from perdure.components.contract import events as ev
from perdure.components.contract.toolkit import (
    ERASED,
    clean,
    clip,
    estimate_generously,
    local_day,
    significant_terms,
    start_of,
)
from perdure.components.memory import examples, prompts, verdicts
from perdure.components.memory.admission import Evidence, MessageText, submit
from perdure.components.memory.edits import apply_edits
from perdure.components.memory.events import MEMORY, ExtractionFinished, ProposalsJudged
from perdure.components.memory.memory_index import (
    MemoryIndex,
    MemoryRecord,
    read_memories,
    within_budget,
)
from perdure.components.memory.redaction import hide_secrets
from perdure.components.memory.settings import MemorySettings

MIN_TOKENS_FOR_EXAMPLES, MIN_TOKENS_FOR_ALL_EXAMPLES = 4000, 6000
MAX_MATCHES = 40  # how many known memories are searched for when not all fit
OVERLAP_CHARS = 100  # parts of a long message overlap, so that each sentence is whole in one
LOOK_BACK_EVENTS = 8  # events read for each message of context


class _ExtractionFailed(Exception):
    """Raised when a pass fails. Its argument is the cause that is recorded."""


@dataclass(slots=True)
class Extraction:
    """One extraction pass over a thread's new messages.

    Args:
        messages: The positions of the new messages.
        since: Only messages after this position are given as context.
        number: The number of the pass, which names its model calls.
        edits: The thread's edits, by position. The messages that they superseded are not read.
        history: The thread whose imported messages are read, if not the runtime's own messages.
        timezone: The time zone of those messages.
        metadata: The JSON that each new memory gets.
    """

    settings: MemorySettings
    messages: tuple[int, ...]
    since: int
    number: int
    edits: Mapping[int, ev.Rewound]
    history: LogInfo | None = None
    timezone: str = ""
    metadata: str = ""
    usage: Usage = Usage()  # noqa: RUF009  (it is frozen)
    secrets: Sequence[str] = ()  # found in the messages so far

    async def run(self, runtime: Runtime) -> list[ExtractionFinished]:
        index, cause = await apply_edits(runtime.logs, runtime.log, self.edits), ""
        judged: list[tuple[str, str]] = []
        new = [
            message
            for seq in self.messages
            for message in await self._read(runtime, index, seq, seq)
        ]
        new = [message for message in new if len(message.text.strip()) >= self.settings.min_chars]
        new = new if index.on and self.settings.enabled else []
        # Secrets are hidden first, since a split could part one from the words that mark it.
        new = await self._redacted(
            [
                replace(message, text=clip(message.text, self.settings.max_read_chars))
                for message in new
            ]
        )
        budget = self._budget(runtime)
        try:
            for part_number, part in enumerate(self._parts(new, budget)):
                judged += await self._extract(runtime, part, part_number, budget)
        except _ExtractionFailed as failure:
            cause = failure.args[0]
        if new and self.settings.meaning.embedder:
            await self._make_vectors(runtime)
        changed = tuple(id for id, _ in judged if id)
        refused = tuple(why for _, why in judged if why)
        return [ExtractionFinished(self.messages, cause, changed, refused, self.usage)]

    async def _make_vectors(self, runtime: Runtime) -> None:
        """Embed the user's new memories and messages now, so that no later turn has to."""
        search = partial(runtime.logs.search, meaning=self.settings.meaning)
        await asyncio.gather(*(search(kind, runtime.log.owner, "") for kind in (MEMORY, THREAD)))

    async def _extract(
        self, runtime: Runtime, part: Sequence[MessageText], part_number: int, budget: int
    ) -> Sequence[tuple[str, str]]:
        """Ask the model about one part, submit its proposals, and return the verdicts."""
        logs, thread = runtime.logs, self.history or runtime.log
        batch = f"{thread.id}:{part[0].seq}:{part[-1].seq}:{part_number}"
        index = await read_memories(logs, runtime.log.owner)
        if judged := index.log and await logs.find(index.log, batch):
            return cast(ProposalsJudged, judged.event).verdicts
        if all(index.is_superseded(thread.id, message.seq) for message in part):
            return ()
        known = await self._known_memories(
            runtime, index, part, min(self.settings.budget_tokens, budget // 2)
        )
        context = await self._context(runtime, index, part, budget // 2)
        if context:  # it may mark as a secret what the new messages repeat
            redacted = await self._redacted([*context, *part])
            context, part = redacted[: len(context)], redacted[len(context) :]
        log = self.history.id if self.history else ""
        read = (Source(message.seq, message.seq, log) for message in (*context, *part))
        sentences = verdicts.sentences_of(part)
        opened = ev.SideCallOpened(
            f"extraction:{self.number}.{part_number}",
            "extraction",
            follow_up=not self.history,
            prompt=self._prompt(runtime, known, context, sentences),
            sources=(*read, *map(index.source, known)),
        )
        reply = await runtime.call_model(opened, runtime.models(MEMORY))
        if isinstance(reply, ev.SideCallAbandoned):
            raise _ExtractionFailed(reply.cause)
        self.usage += reply.usage
        ids = {item.wording.text: item.id for item in known}
        try:
            if not (proposals := verdicts.read_proposals(reply.text, sentences, ids)):
                return ()
        except verdicts.UnreadableAnswer:
            raise _ExtractionFailed("unreadable") from None
        reply_seq = cast(Record, await logs.find(runtime.log.id, reply.key())).seq
        replies = "\n".join(message.text for message in context if message.role != "user")
        memories = "\n".join([examples.TEXTS, *(item.wording.text for item in known)])
        evidence = Evidence(
            part,
            reply_seq,
            replies,
            memories,
            secrets=self.secrets,
            metadata=self.metadata,
            thread=thread,
        )
        return (
            await submit(runtime, batch, proposals, evidence, review=self.settings.review)
        ).verdicts

    async def _redacted(self, messages: Sequence[MessageText]) -> list[MessageText]:
        texts, self.secrets = await hide_secrets(
            [message.text for message in messages], self.secrets
        )
        return [replace(message, text=text) for message, text in zip(messages, texts, strict=True)]

    def _budget(self, runtime: Runtime) -> int:
        """Return the tokens allowed for new messages. Context and memories share as many again."""
        model = runtime.models(MEMORY)[0]
        free = (model.window or 2**20) - model.reserve - self._prompt(runtime, (), (), ()).tokens()
        return max(100, int(free * 0.4))

    def _parts(self, new: Sequence[MessageText], budget: int) -> Iterator[list[MessageText]]:
        """Group the new messages into requests, splitting those that are too long for one."""
        settings, part, left = self.settings, list[MessageText](), budget
        for message in new:
            for text in _split(message.text, settings.latest_chars, budget):
                size = estimate_generously(text)
                follows = part and len(part[-1].text) <= settings.message_chars
                if part and not (follows and size <= left and len(part) < settings.max_messages):
                    yield part
                    part, left = [], budget
                part.append(replace(message, text=text))
                left -= size
        if part:
            yield part

    async def _read(
        self, runtime: Runtime, index: MemoryIndex, first: int, last: int
    ) -> list[MessageText]:
        log = (self.history or runtime.log).id
        records = await runtime.logs.read(log, first - 1, limit=max(0, last - first + 1))
        read = partial(imported_text, timezone=self.timezone) if self.history else message_text
        return [
            message
            for record in records
            if index.was_on(record.at_ms) and (message := read(record))
            if not index.is_superseded(log, record.seq)
        ]

    async def _context(
        self, runtime: Runtime, index: MemoryIndex, part: Sequence[MessageText], budget: int
    ) -> list[MessageText]:
        """Return the messages before `part` that fit in `budget` tokens, oldest first."""
        count, end = self.settings.max_messages - len(part), part[-1].seq
        start = max(self.since + 1, end - LOOK_BACK_EVENTS * self.settings.max_messages)
        recent = await self._read(runtime, index, start, end - 1) if count else []
        context: list[MessageText] = []
        for message in reversed([m for m in recent if m.seq not in {new.seq for new in part}]):
            text = clip(message.text, self.settings.message_chars)
            budget -= estimate_generously(text) + 4
            if len(context) == count or budget < 0:
                break
            context.append(replace(message, text=text))
        return context[::-1]

    async def _known_memories(
        self, runtime: Runtime, index: MemoryIndex, part: Sequence[MessageText], budget: int
    ) -> list[MemoryRecord]:
        """Return the memories to show the extractor. If not all fit, matching ones go first."""
        budget = budget // 2  # the rest is left for their ids, which the schema repeats
        said_ms = part[0].at_ms
        known = index.newest(budget, lambda item: item.holds(said_ms))
        if index.tokens <= budget:
            return known
        query = " ".join(message.text for message in part)
        relevant = await index.matching(
            runtime.logs,
            query,
            MAX_MATCHES,
            lambda item: item.holds(said_ms),
            self.settings.meaning,
        )
        return within_budget(dict.fromkeys(chain(relevant, known)), budget)

    def _prompt(
        self,
        runtime: Runtime,
        known: Sequence[MemoryRecord],
        context: Sequence[MessageText],
        sentences: Sequence[verdicts.Sentence],
    ) -> Prompt:
        def quoted(text: str) -> str:
            return json.dumps(text, ensure_ascii=False)

        lines = []
        if known:
            lines.append(prompts.KNOWN)
            # A small model tends to pick the first, so those that the user speaks of come first.
            said = significant_terms(" ".join(sentence.text for sentence in sentences))
            ordered = sorted(known, key=lambda one: -len(said & one.terms))
            lines += [f"{item.id} {quoted(item.wording.text)}" for item in ordered]
        if context:
            lines.append(prompts.EARLIER)
            lines += [f"{message.role}: {quoted(message.text)}" for message in context]
        previous_heading = None
        for number, (message, sentence) in enumerate(sentences, 1):
            heading = prompts.NEW.format(local_day(message.at_ms, message.timezone))
            if heading != previous_heading:
                lines.append(heading)
                previous_heading = heading
            lines.append(f"{number}. {quoted(sentence)}")
        model, settings = runtime.models(MEMORY)[0], self.settings
        language = prompts.LANGUAGE.format(settings.language or prompts.OWN_LANGUAGE)
        return Prompt(
            clean(f"{settings.prompt}\n\n{prompts.FORMAT}\n\n{language}"),
            "\n".join(lines),
            model.reserve,
            verdicts.schema([item.id for item in known]),
            examples=self._examples(model),
        )

    def _examples(self, model: ModelInfo) -> tuple[tuple[str, str], ...]:
        """Return the examples. They show what the default prompt keeps, and crowd a tiny window.

        A model with no price is likely a small one that runs nearby, so it gets all of them.
        """
        room = (model.window or 2**20) - model.reserve
        if self.settings.prompt != prompts.EXTRACTION_PROMPT or room < MIN_TOKENS_FOR_EXAMPLES:
            return ()
        is_free = not (model.prices and model.prices.input)
        return examples.ALL if is_free and room >= MIN_TOKENS_FOR_ALL_EXAMPLES else examples.BASIC


def message_text(record: Record) -> MessageText | None:
    """Return what a person typed or the assistant said, or None for any other record."""
    event = record.event
    if isinstance(event, ev.MessageReceived) and event.from_person:
        return MessageText(record.seq, event.id, record.at_ms, event.text, timezone=event.timezone)
    if isinstance(event, ev.ModelReplied) and event.call == ev.MAIN_CALL and event.text.strip():
        return MessageText(record.seq, "", record.at_ms, event.text, "assistant")
    return None


def imported_text(record: Record, timezone: str) -> MessageText | None:
    """Return what the user or the assistant said in imported history, or None for anything else."""
    event = record.event
    if isinstance(event, ev.MessageImported) and event.text.strip() not in ("", ERASED):
        said_ms = record.at_ms if event.said_ms is None else event.said_ms
        if event.role == "user" or event.role == "assistant":
            return MessageText(record.seq, event.id, said_ms, event.text, event.role, timezone)
    return None


def _split(text: str, chars: int, tokens: int) -> Iterator[str]:
    """Yield overlapping pieces of `text`, each within both `chars` and `tokens`."""
    start = 0
    while True:
        piece = start_of(text[start : start + chars], tokens)
        yield piece
        if start + len(piece) >= len(text):
            return
        start += len(piece) - min(OVERLAP_CHARS, len(piece) // 4)
