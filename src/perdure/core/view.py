"""What the model sees, and how large it is.

Past instructions and tools, the view changes only by appending and by the three prompt
operations. None of these can part a call from its result, so every view is a valid request.
"""

from msgspec import Struct, field
from msgspec.structs import replace

from perdure.core import events as ev
from perdure.core.event import ERASED
from perdure.core.request import Entry, Request, Settings, ToolCall, ToolSpec
from perdure.core.text import estimate_tokens

# Below this, a count says more about the provider's framing than about its tokenizer.
_SAMPLE_TOKENS = 200
_MAX_GROWTH = 4.0


class Anchor(Struct, frozen=True):
    """A provider's count of a request, beside our estimate of the same request."""

    model: str
    estimated: int
    reported: int


class View(Struct):
    sections: dict[str, str] = field(default_factory=dict)
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    entries: list[Entry] = field(default_factory=list)
    call_ids: set[str] = field(default_factory=set)
    on_trial: dict[int, Entry] = field(default_factory=dict)  # the originals of such stubs
    fixed_tokens: int = 0  # instructions and tools
    entry_tokens: int = 0
    anchor: Anchor | None = None
    accepted: int = 0  # the position of the last request that was answered

    @property
    def tokens(self) -> int:
        return self.fixed_tokens + self.entry_tokens

    def size(self, model: str, tokens: int | None = None) -> int:
        """The request's size as `model` would count it, now or if the estimate were `tokens`.

        A report can only raise the estimate: a server that cuts prompts reports too little.
        """
        tokens = self.tokens if tokens is None else tokens
        anchor = self.anchor
        if anchor is None or anchor.model != model or anchor.reported <= anchor.estimated:
            return tokens
        scale = anchor.reported / max(1, anchor.estimated)
        if tokens <= anchor.estimated:
            return round(tokens * scale)
        growth = min(scale, _MAX_GROWTH) if anchor.estimated >= _SAMPLE_TOKENS else 1.0
        return anchor.reported + round((tokens - anchor.estimated) * growth)

    def request(self, settings: Settings) -> Request:
        return Request(settings, self.instructions, self.tools, self.entries, settings.max_output)

    def unproven(self) -> list[Entry]:
        """The newest entries, which no provider has accepted yet."""
        start = len(self.entries)
        while start and self.entries[start - 1].id > self.accepted:
            start -= 1
        return self.entries[start:]

    def index(self, entry_id: int) -> int | None:
        for index in range(len(self.entries) - 1, -1, -1):
            if self.entries[index].id == entry_id:
                return index
        return None

    def set_section(self, section: str, text: str) -> None:
        self.sections[section] = text
        self.instructions = "\n\n".join(filter(None, self.sections.values()))
        self._measure_fixed()

    def set_tools(self, tools: tuple[ToolSpec, ...]) -> None:
        self.tools = tools
        self._measure_fixed()

    def add(self, entry: Entry, before: int = 0) -> None:
        index = self.index(before) if before else None
        if index is None:
            self.entries.append(entry)
        else:
            self.entries.insert(self._exchange_start(index), entry)
        self.entry_tokens += entry.tokens()
        for call in entry.calls:
            self.call_ids.add(call.id)

    def replace(self, event: ev.EntriesReplaced) -> None:
        stubs = dict(zip(event.entries, event.stubs or [ERASED] * len(event.entries), strict=True))
        for index in range(len(self.entries) - 1, -1, -1):
            if not stubs:
                break
            old = self.entries[index]
            if old.id in stubs:
                if event.on_trial:
                    self.on_trial[old.id] = old
                self.entries[index] = new = replace(
                    old,
                    text=stubs.pop(old.id),
                    calls=tuple(ToolCall(call.id, call.name) for call in old.calls),
                    length=old.length or len(old.text),
                )
                self.entry_tokens += new.tokens() - old.tokens()

    def restore(self) -> None:
        self.entries = [self.on_trial.get(entry.id, entry) for entry in self.entries]
        self.entry_tokens = sum(entry.tokens() for entry in self.entries)
        self.on_trial = {}

    def cut(self, seq: int, event: ev.PrefixCut) -> None:
        index = self.index(event.keep_from)
        start = len(self.entries) if index is None else self._exchange_start(index)
        pinned = [
            entry
            for entry in self.entries[:start]
            if entry.id in event.pinned and entry.role != "tool" and not entry.calls
        ]
        summary = Entry(seq, "user", event.summary, "summary")
        self.entries = [*pinned, summary, *self.entries[start:]]
        self.entry_tokens = sum(entry.tokens() for entry in self.entries)
        self.call_ids = {call.id for entry in self.entries for call in entry.calls}

    def _exchange_start(self, index: int) -> int:
        while self.entries[index].role == "tool":
            index -= 1
        return index

    def _measure_fixed(self) -> None:
        self.fixed_tokens = estimate_tokens(self.instructions) + sum(t.tokens() for t in self.tools)
