"""One request's way through retries and fallbacks. Side calls take the same way.

mark --> reply --------------------------------------------------> done
  |----> failure --> retry      after a logged due time, on the same model, which is told of any
  |                             fault of its own
  |              --> shrink     the anchor now says "too long", so the view is cut first
  |              --> fall back  to the next model, with fresh retries, for the whole epoch
  |              --> give up
  |   (before those two, try again without the part of the request that it may be about)
  |----> interruption --> again, uncounted
  '----> nothing (a crash) --> again on the same model, `max_crashes` times in a row at most
"""

import dataclasses
import json
import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from perdure.core import events as ev
from perdure.core import exact_json
from perdure.core.event import Event
from perdure.core.limits import Limits
from perdure.core.provider_tools import SEARCH_FEES
from perdure.core.refusals import corrected_traits, refused_tool
from perdure.core.request import Completion, Entry, Failure, ModelInfo, Remedy, ToolCall
from perdure.core.spending import SPENDING_LIMIT
from perdure.core.text import parse_json
from perdure.core.thread import NO_ANSWER, OUTAGES, Thread
from perdure.core.turn import Attempts
from perdure.core.usage import Prices, Usage
from perdure.core.view import SILENT_CUT

REJECTED = "request_rejected"
OVERFLOW = "context_overflow"
_ABOUT_TOOLS = re.compile(r"tool|function", re.I)
_ABOUT_SCHEMA = re.compile(
    r"schema|(response|output)[_ ]?(format|mime)|\.format|structured|grammar|json mode", re.I
)
_RUN = re.compile(r"(.)\1{3,}", re.S)  # padding or a ruled line may be a single token
# Any other cause may lie in what was sent: filters, firewalls and parsers each refuse in their way.
UNAVAILABLE = frozenset(
    {"missing_api_key", "model_not_found", "quota_exhausted", "rate_limited", "unreachable"}
    | {"tls_failed"}
)
# These are no fault of the agent or its input.
BLAMELESS = frozenset({*OUTAGES, *UNAVAILABLE, "auth_failed", SPENDING_LIMIT})
LEFT_OUT = "[Left out: a request that held this could not be sent."
UNREADABLE = "It could not be read. Reply again, in the form that was asked for."


class Attempt(Struct, frozen=True):
    """A request that is ready to be marked in the log and sent."""

    call: str
    model: ModelInfo
    tokens: int
    checked: bool = False  # its answer may be rejected, so users must not see it as it is written
    unsearched_tools: frozenset[str] = frozenset()
    held: bool = False  # interceptors must pass its reply
    hidden: bool = False  # as in `ModelReplied`
    previewed: bool = False  # as in `ModelCalled`


class Wait(Struct, frozen=True):
    """An order to plan again at `due_ms`."""

    due_ms: int


def why_stuck(attempts: Attempts, models: Sequence[ModelInfo], limits: Limits) -> tuple[str, str]:
    """Return the cause and the explanation if no attempt is left, or else two empty strings."""
    if attempts.unanswered >= limits.max_crashes:
        return "crash_loop", (
            f"The process died {attempts.unanswered} times in a row during one request to "
            f"{attempts.model}. Find out what kills it (too little memory, for example)."
        )
    if attempts.given_up or not models:
        others = [model for model in attempts.spent if model != attempts.model]
        tried = f" Tried before it: {', '.join(others)}." if others else ""
        return attempts.cause, attempts.detail + tried
    return "", ""


def stub_leftovers(thread: Thread, *, blamed: bool = False, outage: bool = False) -> list[Event]:
    """Replace what failed turns left in the view by stubs, in case it is what fails this turn too.

    `blamed` means that the provider found fault with the request. Then, if no leftovers remain, the
    other old entries that it never accepted are replaced. An `outage` ends by itself, so it casts
    no doubt on a pinned entry, or on one whose turn was only stopped.
    """
    view, turn = thread.view, thread.open_turn()
    suspects = [
        entry.id
        for entry in (_of_failed_turns(view.unproven()) if outage else view.unproven())
        if turn.is_past(entry.id) and entry.kind == "message" and not is_set_aside(entry)
        if not (outage and entry.stay == "pinned")
    ]
    left = [entry for entry in suspects if entry in view.leftovers]
    entries = tuple(left or (suspects if blamed else ()))
    stubs = tuple(f"{LEFT_OUT} It is in the log, with handle {entry}.]" for entry in entries)
    return [ev.EntriesReplaced("unsendable", entries, stubs, on_trial=True)] if entries else []


def _of_failed_turns(entries: Sequence[Entry]) -> list[Entry]:
    """Return those of `entries` whose turn failed, going by the note that ends each turn."""
    failed: list[Entry] = []
    turn: list[Entry] = []
    for entry in entries:
        if entry.kind == "note" and entry.text in NO_ANSWER.values():
            failed += turn if entry.text == NO_ANSWER["closed"] else ()
            turn = []
        else:
            turn.append(entry)
    return failed


def is_set_aside(entry: Entry) -> bool:
    """Return whether `stub_leftovers` has replaced this entry."""
    return entry.text.startswith(LEFT_OUT)


def end_trial(thread: Thread) -> list[Event]:
    """Return the event that undoes the edits on trial, if there are any."""
    return [ev.EntriesRestored()] if thread.view.on_trial else []


def conclude(
    thread: Thread,
    mark: ev.ModelCalled,
    model: ModelInfo,
    outcome: Completion | Failure,
    *,
    partial: str,
    limits: Limits,
    now_ms: int,
    draw: float,
    unsearched_tools: frozenset[str] = frozenset(),
) -> list[Event]:
    """Return the events that record an attempt's outcome. `draw` is uniform in [0, 1)."""
    if isinstance(outcome, Completion):
        cut = model.cuts_silently and _silent_cut(thread, mark, outcome)
        checked = cut or _check_reply(thread, mark, outcome, limits)
        if not isinstance(checked, Failure):
            calls = enumerate(checked.calls) if unsearched_tools else ()
            unsearched = tuple(index for index, call in calls if call.name in unsearched_tools)
            return [replace(checked, unsearched=unsearched) if unsearched else checked]
        outcome = checked
    attempts = thread.attempts(mark.call)
    if mark.turn and thread.delay() and outcome.cause in OUTAGES:
        limits = dataclasses.replace(limits, max_retries=0)  # the turn's next round is the retry
    then, wait_s, detail = _decide(attempts, outcome, bool(mark.call), limits, now_ms, draw)
    if then == "shrink" and model.window is None:
        then = "fall_back"
    edits: list[Event] = []
    if then in ("fall_back", "give_up"):
        if edits := _repairs(thread, mark, outcome):
            then = "retry"
        elif not mark.call:
            edits = end_trial(thread)
    feedback = outcome.feedback if then == "retry" and not edits else ""
    if feedback and mark.call and outcome.cause == "malformed_reply":
        feedback = UNREADABLE  # a side call has no tools, and an error may quote a private prompt
    failed = ev.ModelFailed(
        mark.ordinal,
        outcome.cause,
        then,
        mark.call,
        due_ms=now_ms + round(wait_s * 1000) if wait_s else 0,
        # Whatever the provider counted, the request must now measure as more than the window.
        input_tokens=max(outcome.input_tokens, (model.window or 0) + 1) if then == "shrink" else 0,
        usage=_total_usage(outcome, thread, mark),
        request_id=outcome.request_id,
        feedback=feedback and f"[Your last reply was discarded. {feedback}]",
        detail=f"{detail} (Request {outcome.request_id})" if outcome.request_id else detail,
        partial=partial,
        retry_after_ms=now_ms + round(outcome.wait_s * 1000) if outcome.wait_s > wait_s else 0,
        sources=thread.sources(mark.call),
    )
    return [failed, *edits]


def as_recorded(event: Event, attempt: Attempt, *, private: bool) -> Event:
    """Return an attempt's outcome without the text that no user, or no disk, may have yet."""
    if isinstance(event, ev.ModelFailed | ev.ModelInterrupted):
        event = replace(event, partial="")
        # A provider's error may quote the request.
        return (
            replace(event, detail=event.cause)
            if private and type(event) is ev.ModelFailed
            else event
        )
    if type(event) is not ev.ModelReplied:
        return event
    if private:
        return ev.ModelReplied(
            event.ordinal, event.usage, event.call, text="", request_id=event.request_id
        )
    event = replace(event, hidden=attempt.hidden)
    return ev.ReplyHeld(event.ordinal, event.usage, event) if attempt.held else event


def _repairs(thread: Thread, mark: ev.ModelCalled, failure: Failure) -> list[Event]:
    """Return edits that might let a refused request succeed.

    Each one takes something out of the request, so only a few can ever be tried.
    """
    request, rejected = thread.request(mark.call, mark.model), failure.cause == REJECTED
    if rejected and (name := refused_tool(request, failure.detail)):
        return [ev.ToolsRefused(mark.model, name)]
    if rejected and (correction := _correction(thread, mark, failure.detail)):
        return [correction]
    if rejected and request.schema and _ABOUT_SCHEMA.search(failure.detail):
        return [ev.SchemaRefused(mark.model, mark.call)]
    # A firewall answers 403 for what a request holds. Any other such failure is about the key.
    is_bad_key = failure.cause == "auth_failed" and failure.status != 403
    if mark.call or is_bad_key or failure.cause in UNAVAILABLE:
        return []
    replayed = tuple(entry.id for entry in request.entries if entry.replays(request.settings))
    if rejected and replayed:
        return [ev.NativeDropped("rejected", replayed, on_trial=True)]
    optional = request.tools and all(tool.optional for tool in request.tools)
    if optional and _ABOUT_TOOLS.search(failure.detail):
        return [ev.ToolsRefused(mark.model)]
    blamed = failure.cause not in BLAMELESS
    return stub_leftovers(thread, blamed=blamed, outage=not blamed)


def _correction(thread: Thread, mark: ev.ModelCalled, detail: str) -> ev.ParameterRefused | None:
    earlier = thread.corrections.get(mark.model)
    if earlier and earlier.seq > thread.attempts(mark.call).mark:
        return earlier.event  # another request met a refusal while this one was under way
    wanted = thread.wanted_request(mark.call, mark.model)
    found = corrected_traits(wanted, detail.removeprefix(mark.model))
    return ev.ParameterRefused(mark.model, *found) if found else None


def demand_for_call(thread: Thread, model: str) -> str:
    """Return the words that ask for the call which `tool_choice` demands, or an empty string.

    They are needed only for a model that cannot be forced to make a call.
    """
    wanted = thread.wanted_request(ev.MAIN_CALL, model)
    if not wanted.forces_call or wanted.fitted().forces_call:
        return ""
    what = f"the tool {wanted.forced_tool}" if wanted.forced_tool else "one of the tools"
    return f"You must call {what} in your next reply."


def _silent_cut(thread: Thread, mark: ev.ModelCalled, reply: Completion) -> Failure | None:
    """Return a failure if the server counted so few tokens that it must have cut the prompt."""
    request = thread.request(mark.call, mark.model)
    texts = (request.instructions, *(entry.text for entry in request.entries))
    least = sum(len(_RUN.sub(" ", text)) for text in texts) // 4
    if not (reply.usage and 0 < reply.usage.input_tokens < SILENT_CUT * least and least > 500):
        return None
    detail = (
        f"{mark.model} read {reply.usage.input_tokens:,} tokens of about {least:,}, so the server "
        "cut the prompt. Load the model with a larger window, or lower context_window."
    )
    return Failure(OVERFLOW, detail, "shrink", usage=reply.usage)


def _decide(
    attempts: Attempts, failure: Failure, side_call: bool, limits: Limits, now_ms: int, draw: float
) -> tuple[Remedy, float, str]:
    """Return what to do about a failure, how many seconds to wait first, and the detail to log."""
    remedy, detail = failure.remedy, failure.detail
    if remedy == "shrink" and (side_call or attempts.overflows >= limits.max_overflows):
        return "fall_back", 0, detail
    if remedy != "retry":
        return remedy, 0, detail
    backoff_s = min(limits.backoff_s * 2 ** min(attempts.retry, 32), limits.max_backoff_s)
    backoff_s *= 1 - draw / 2
    longest_s, exhausted = limits.max_retry_after_s, attempts.retry >= limits.max_retries
    if limits.retry_for_s is not None and failure.cause in OUTAGES:
        longest_s = limits.retry_for_s - (now_ms - (attempts.failing_since_ms or now_ms)) / 1000
        backoff_s, exhausted = min(backoff_s, longest_s), longest_s <= 0
    if failure.wait_s > max(longest_s, 0):
        wait = _duration(failure.wait_s)
        return "fall_back", 0, f"{detail} It asks for a wait of {wait}: try again after that."
    if exhausted:
        count = f" ({attempts.retry + 1} attempts)" if attempts.retry else ""
        return "fall_back", 0, detail + count
    return "retry", max(failure.wait_s, 0 if failure.feedback else backoff_s), detail


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def _total_usage(outcome: Completion | Failure, thread: Thread, mark: ev.ModelCalled) -> Usage:
    """Return an attempt's usage and cost. Each request that it took is priced by itself."""
    prices, traits = mark.prices, thread.settings[mark.model].traits
    if prices and prices.search is None:
        prices = replace(prices, search=SEARCH_FEES.get(thread.settings[mark.model].protocol))
    if traits and traits.reports_cost and outcome.usage and outcome.usage.cost:
        return replace(outcome.usage, requests=1)
    is_free = outcome.usage is None and isinstance(outcome, Failure)
    last = Usage(requests=1) if is_free else _priced(outcome.usage, prices)
    return sum((_priced(usage, prices) for usage in outcome.paused), last)


def _priced(usage: Usage | None, prices: Prices | None) -> Usage:
    if usage is None or prices is None:
        return replace(usage or Usage(), requests=1, cost=None)
    return replace(usage, requests=1, cost=prices.cost(usage))


def _check_reply(
    thread: Thread, mark: ev.ModelCalled, reply: Completion, limits: Limits
) -> ev.ModelReplied | Failure:
    """Return the event for a reply, with a unique id for each call, or why it is unusable."""

    def failed(cause: str, problem: str, feedback: str, remedy: Remedy = "retry") -> Failure:
        detail = f"{mark.model} {problem}"
        return Failure(
            cause,
            detail,
            remedy,
            usage=reply.usage,
            paused=reply.paused,
            request_id=reply.request_id,
            feedback=feedback,
        )

    calls = [_read_arguments(call) for call in reply.calls]
    if reply.truncated and (
        calls[-1].unreadable or not reply.calls[-1].arguments.strip()
        if calls
        else not reply.text.strip()
    ):
        # Such a reply costs all the tokens that it was allowed, so it gets one more try only.
        before = thread.attempts(mark.call)
        again = before.retry and before.cause == "reply_truncated"
        problem = "ran out of room for its reply. Raise max_output."
        feedback = (
            "It reached the limit on its length inside a tool call. Do the work in smaller calls."
            if calls
            else "It reached the limit on its length before any answer. Think less, and answer."
        )
        return failed("reply_truncated", problem, feedback, "fall_back" if again else "retry")
    if not calls and not reply.text.strip():
        feedback = "It was empty. Go on with the task, or give your answer."
        return failed("empty_reply", "replied with neither text nor a tool call.", feedback)
    if not mark.call and (demand := demand_for_call(thread, mark.model)):
        name = thread.wanted_request(mark.call, mark.model).forced_tool
        if not any(name in (None, call.name) for call in calls):
            return failed(
                "malformed_reply", "did not make the call that tool_choice demands.", demand
            )
    ids = [call.id for call in calls if call.id]
    feedback = "None of its calls ran, since one repeated an id. Give each call a new id."
    if len(set(ids)) < len(ids):
        return failed("duplicate_call_id", "used one id for two tool calls in a reply.", feedback)
    taken = thread.view.call_ids
    if limits.strict_call_ids and not taken.isdisjoint(ids):
        problem = "reused a tool call's id, and strict_call_ids is on."
        return failed("duplicate_call_id", problem, feedback)
    for index, call in enumerate(calls):
        if not call.id or call.id in taken:
            minted = f"call_{mark.ordinal}_{index}"
            while minted in taken or minted in ids:
                minted += "x"
            calls[index] = replace(call, id=minted)
    return ev.ModelReplied(
        mark.ordinal,
        _total_usage(reply, thread, mark),
        mark.call,
        len(calls),
        reply.truncated,
        reply.text,
        reply.reasoning,
        tuple(calls),
        reply.native,
        reply.bound,
        request_id=reply.request_id,
        prompt_tokens=reply.paused[0].input_tokens if reply.paused else 0,
        provider_calls=reply.provider_calls,
        cited_pages=reply.cited_pages,
        sources=thread.sources(mark.call),
    )


def _read_arguments(call: ToolCall) -> ToolCall:
    """Return the call with clean JSON arguments, or marked unreadable.

    Servers parse the arguments of past calls, so nothing but a JSON object may be sent back.
    """
    text = call.arguments.strip()
    if text in ("", "null"):
        return ToolCall(call.id, call.name)
    try:
        parsed = parse_json(text)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        return ToolCall(call.id, call.name, unreadable=text)
    if "\\u" in text and parsed != json.loads(text):
        text = exact_json.dumps(parsed, ensure_ascii=False)
    return ToolCall(call.id, call.name, text)
