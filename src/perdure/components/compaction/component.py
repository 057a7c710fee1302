"""When to clip and when to cut.

Every pass makes the request smaller or records that it could not, so the passes end: in a request
that fits, or in the core's one error that names what is too large.
"""

from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from perdure.components.compaction.boundary import Span, choose_span
from perdure.components.compaction.summary import LABEL, SUMMARY_PROMPT, NoSummary, summarise
from perdure.core import events as ev
from perdure.core.attempts import UNAVAILABLE
from perdure.core.component import Component, Effect, Moment, Runtime, Work
from perdure.core.event import Event, Record, Source, stored
from perdure.core.machine import fail
from perdure.core.request import Entry, ModelInfo
from perdure.core.text import clip, estimate_tokens
from perdure.core.thread import Thread, Turn
from perdure.errors import ConfigError
from perdure.models.model import Models, as_models

NO_SUMMARY = (
    "[Earlier messages were left out here to fit the context window, and no summary of them could "
    "be written.]"
)
MIN_SPAN_SHARE = 0.1  # of the window; a smaller span is not worth a summary while the request fits
MIN_CLIP_CHARS = 200
MIN_SUMMARY_TOKENS = 1024


@stored("SummaryRefused", ignorable=True)
class SummaryRefused(Event, frozen=True):
    """No summary came of this try, and the previous checkpoint stands."""

    cause: str


class _State(Struct):
    tries: int = 0  # at a summary, ever: it makes each one's key new
    refused_at_tokens: int = 0  # the view's size at the last refusal since the last cut
    cut_after: int = -1  # the view's `accepted` at the last cut


class Compaction(Component[_State]):
    """Keeps requests inside the window, by clipping long results and summarising old history.

    It starts when a request and the room for its reply pass `threshold` of the window, and keeps
    about the newest `keep` of the history. `model` writes the summaries, by default the agent's.
    """

    name = "compaction"
    role = "cuts"
    State = _State

    def __init__(
        self,
        *,
        enabled: bool = True,
        model: Models | None = None,
        threshold: float = 0.8,
        keep: float = 0.5,
        max_result_chars: int = 6000,
        max_summary_tokens: int = 16000,
        prompt: str = SUMMARY_PROMPT,
    ) -> None:
        if not (0 < threshold <= 1 and 0 <= keep < 1):
            raise ConfigError("Compaction needs 0 < threshold <= 1 and 0 <= keep < 1.")
        if max_result_chars < MIN_CLIP_CHARS or max_summary_tokens < 1:
            raise ConfigError(
                f"Compaction needs max_result_chars >= {MIN_CLIP_CHARS}, max_summary_tokens >= 1."
            )
        self.models = as_models(model) if model and enabled else ()
        self._enabled = enabled
        self._threshold = threshold
        self._keep = keep
        self._max_result_chars = max_result_chars
        self._max_summary_tokens = max_summary_tokens
        self._prompt = prompt

    def check(self, models: Sequence[ModelInfo], own: Sequence[ModelInfo]) -> None:
        for model in (*models, *own) if self._enabled else ():
            if model.window is None:
                raise ConfigError(
                    f"The context window of {model.id} is not known. Check the model's name and "
                    "that its key is set, or pass Model(..., context_window=...) (--context-window "
                    "on the command line), or mount Compaction(enabled=False)."
                )
            if model in models and model.reserve >= self._threshold * model.window:
                raise ConfigError(
                    f"max_output of {model.id} ({model.reserve:,}) alone passes the compaction "
                    f"threshold of its window ({model.window:,}). Lower it, or raise the threshold."
                )

    def fold(self, state: _State, record: Record, thread: Thread) -> None:
        kind = type(record.event)
        if kind is ev.PrefixCut:
            state.tries += 1
            state.refused_at_tokens, state.cut_after = 0, thread.view.accepted
        elif kind is SummaryRefused:
            state.tries += 1
            state.refused_at_tokens = thread.view.tokens

    def prepare(self, state: _State, moment: Moment) -> Work:
        if not self._enabled:
            return ()
        view, model = moment.thread.view, moment.usable_models()[0]
        results = [entry for entry in view.unproven() if entry.role == "tool"]
        if clipped := _clipped(results, self._max_result_chars, "long result"):
            return clipped
        size, window = view.size(model.id), model.window or 0
        if size + model.reserve <= self._threshold * window:
            return ()
        return self._shrink(state, moment, model, size / max(1, view.tokens))

    def _shrink(self, state: _State, moment: Moment, model: ModelInfo, density: float) -> Work:
        view, window = moment.thread.view, model.window or 0
        # From here on, sizes are in the view's own estimate.
        limit = int((window - model.reserve) / density) - 1 - view.fixed_tokens
        target = int((self._threshold * window - model.reserve) / density) - view.fixed_tokens
        fits = view.entry_tokens <= limit
        summary_room = int(self._summary_tokens(model) / density)
        keep = min(int(self._keep * view.entry_tokens), int(self._keep * target))
        span = choose_span(view.entries, moment.turn.id, keep, limit - summary_room)
        new = sum(entry.tokens() for entry in span.dropped if entry.kind != "summary")
        least = MIN_SPAN_SHARE * window / density
        if fits:
            just_tried = state.cut_after == view.accepted or (
                state.refused_at_tokens and view.tokens < state.refused_at_tokens + least
            )
            if just_tried or new < least:
                return ()
        elif limit <= 0:
            return ()  # no history is small enough; the core names what is too large
        elif not new:  # only the turn's message and a summary are left
            return _clip_to_fit(view.entries, limit)
        elif not span.keep_from and view.entries[-1].role == "tool":
            # The newest results alone are too much. Clips of them are more use than a summary.
            start = max(i for i, entry in enumerate(view.entries) if entry.calls)
            needed = [e for e in view.entries if e.id == moment.turn.id] + [view.entries[start]]
            room = limit - summary_room - sum(entry.tokens() for entry in needed)
            if clipped := _clip_to_fit(view.entries[start + 1 :], room):
                return clipped
        run = partial(self._cut, moment.turn, span, state.tries, density, fits)
        return [Effect(self.name, run)]

    def _summary_tokens(self, model: ModelInfo) -> int:
        """The room for a reply, which in a small window would be too little for a summary."""
        least = min((model.window or 0) // 4, MIN_SUMMARY_TOKENS)
        return min(max(model.reserve, least), self._max_summary_tokens)

    async def _cut(
        self, turn: Turn, span: Span, tries: int, density: float, fits: bool, runtime: Runtime
    ) -> Sequence[Event]:
        models = runtime.models(self.name)
        writer, ids = models[0], [entry.id for entry in span.entries]
        sources = (Source(min(ids), max(ids)),)
        try:
            text = LABEL + await summarise(
                runtime,
                span.entries,
                models,
                key=f"summary:{tries}",
                instructions=self._prompt,
                max_output=self._summary_tokens(writer),
                window=writer.window or 0,
                density=density,
                sources=sources,
            )
            if Entry(0, "user", text).tokens() >= span.freed_tokens:
                raise NoSummary("summary_too_long")
        except NoSummary as refusal:
            refused = SummaryRefused(refusal.cause)
            if fits:
                return [refused]
            # History is not given up over a fault that will pass, or that a person can put right.
            if refusal.cause in UNAVAILABLE or refusal.cause == "auth_failed":
                detail = f"The conversation needs a summary to go on, and {refusal.detail}"
                return [refused, fail(turn, refusal.cause, detail)]
            earlier = [e.text.removesuffix(NO_SUMMARY) for e in span.entries if e.kind == "summary"]
            text = "\n".join([*filter(None, map(str.strip, earlier)), NO_SUMMARY])
            cut = ev.PrefixCut("no summary", span.keep_from, span.pinned, text, sources=sources)
            return [refused, cut]
        return [ev.PrefixCut("summary", span.keep_from, span.pinned, text, sources=sources)]


def _clipped(entries: Sequence[Entry], limit: int, reason: str) -> list[Event]:
    long = [entry for entry in entries if len(entry.text) > limit]
    if not long:
        return []
    stubs = tuple(clip(entry.text, limit, length=entry.length) for entry in long)
    sources = tuple(Source(entry.id, entry.id) for entry in long)
    return [
        ev.EntriesReplaced(
            reason, tuple(e.id for e in long), stubs, keep_files=True, sources=sources
        )
    ]


def _clip_to_fit(entries: Sequence[Entry], tokens: int) -> list[Event]:
    """Clip the longest of `entries` to one length, the greatest at which all of them fit."""
    if sum(entry.tokens() for entry in entries) <= tokens:
        return []
    texts = [(len(entry.text), estimate_tokens(entry.text)) for entry in entries]
    room = tokens - sum(entry.tokens() for entry in entries) + sum(size for _, size in texts)
    low, high = MIN_CLIP_CHARS, max(length for length, _ in texts) - 1
    while low < high:
        middle = (low + high + 1) // 2
        needed = sum(1 + size * min(1, middle / max(1, length)) for length, size in texts)
        low, high = (middle, high) if needed <= room else (low, middle - 1)
    return _clipped(entries, low, "does not fit")
