"""One request's way through retries and fallbacks. Side calls take the same way.

mark --> reply --------------------------------------------------> done
  |----> failure --> retry      after a logged due time, on the same model
  |              --> shrink     the anchor now says "too long", so the view is cut first
  |              --> fall back  to the next model, with fresh retries, for the whole epoch
  |              --> give up
  |----> interruption --> again, uncounted
  '----> nothing (a crash) --> again on the same model, `max_crashes` times in a row at most
"""

import json
from collections.abc import Sequence
from typing import NoReturn

from msgspec import Struct
from msgspec.structs import replace

from perdure.core import events as ev
from perdure.core.event import Event
from perdure.core.limits import Limits
from perdure.core.request import Completion, Failure, ModelInfo, Remedy, ToolCall
from perdure.core.text import clean_json
from perdure.core.thread import Attempts, Thread
from perdure.core.usage import Prices, Usage

REJECTED = "request_rejected"
OVERFLOW = "context_overflow"
# Any other cause may lie in what was sent: filters, firewalls and parsers each refuse in their way.
UNAVAILABLE = frozenset(
    {"missing_api_key", "model_not_found", "quota_exhausted", "rate_limited", "unreachable"}
)
LEFT_OUT = "[Left out: a request that held this could not be sent. It is still in the log.]"


class Attempt(Struct, frozen=True):
    """A request to mark and send now."""

    call: str
    model: ModelInfo
    tokens: int


class Wait(Struct, frozen=True):
    due_ms: int


def why_stuck(attempts: Attempts, models: Sequence[ModelInfo], limits: Limits) -> tuple[str, str]:
    """The cause and the explanation if no attempt is left, and otherwise two empty strings."""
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


def stub_leftovers(thread: Thread) -> list[Event]:
    """Put aside what failed turns left in the view, since it may be what fails this one too."""
    turn = thread.open_turn()
    entries = tuple(
        entry.id
        for entry in thread.view.unproven()
        if entry.id < turn.id and entry.kind == "message" and entry.text != LEFT_OUT
    )
    stubs = (LEFT_OUT,) * len(entries)
    return [ev.EntriesReplaced("unsendable", entries, stubs, on_trial=True)] if entries else []


def restore_leftovers(thread: Thread) -> list[Event]:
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
) -> list[Event]:
    """The events that record an attempt's outcome. `draw` is uniform in [0, 1)."""
    if isinstance(outcome, Completion):
        checked = _check_reply(thread, mark, outcome, limits)
        if not isinstance(checked, Failure):
            return [checked]
        outcome = checked
    attempts = thread.attempts(mark.call)
    then, wait_s, detail = _decide(attempts, outcome, bool(mark.call), limits, draw)
    if then == "shrink" and model.window is None:
        then = "fall_back"
    edits: list[Event] = []
    if then in ("fall_back", "give_up") and not mark.call:
        edits = restore_leftovers(thread)
        if not edits and outcome.cause not in UNAVAILABLE and (edits := stub_leftovers(thread)):
            then = "retry"
    failed = ev.ModelFailed(
        mark.ordinal,
        outcome.cause,
        then,
        mark.call,
        due_ms=now_ms + round(wait_s * 1000) if wait_s else 0,
        # Whatever the provider counted, the request must now measure as more than the window.
        input_tokens=max(outcome.input_tokens, (model.window or 0) + 1) if then == "shrink" else 0,
        usage=_priced(outcome.usage, mark.prices) if outcome.usage else Usage(requests=1),
        detail=detail,
        partial=partial,
    )
    return [failed, *edits]


def _decide(
    attempts: Attempts, failure: Failure, side_call: bool, limits: Limits, draw: float
) -> tuple[Remedy, float, str]:
    remedy, detail = failure.remedy, failure.detail
    if remedy == "shrink" and (side_call or attempts.overflows >= limits.max_overflows):
        return "fall_back", 0, detail
    if remedy != "retry":
        return remedy, 0, detail
    if failure.wait_s > limits.max_retry_after_s:
        wait = _duration(failure.wait_s)
        return "fall_back", 0, f"{detail} It asks for a wait of {wait}: try again after that."
    if attempts.retry >= limits.max_retries:
        return "fall_back", 0, f"{detail} ({attempts.retry + 1} attempts)"
    backoff_s = min(limits.backoff_s * 2 ** min(attempts.retry, 32), limits.max_backoff_s)
    return "retry", max(failure.wait_s, backoff_s * (1 - draw / 2)), detail


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def _priced(usage: Usage | None, prices: Prices | None) -> Usage:
    if usage is None or prices is None:
        return replace(usage or Usage(), requests=1, cost=None)
    return replace(usage, requests=1, cost=prices.cost(usage))


def _check_reply(
    thread: Thread, mark: ev.ModelCalled, reply: Completion, limits: Limits
) -> ev.ModelReplied | Failure:
    def failed(cause: str, problem: str) -> Failure:
        return Failure(cause, f"{mark.model} {problem}", "retry", usage=reply.usage)

    calls = [_read_arguments(call) for call in reply.calls]
    if reply.truncated and (
        calls[-1].unreadable or not reply.calls[-1].arguments.strip()
        if calls
        else not reply.text.strip()
    ):
        return failed("reply_truncated", "ran out of room for its reply. Raise max_output.")
    if not calls and not reply.text.strip():
        return failed("empty_reply", "replied with neither text nor a tool call.")
    ids = [call.id for call in calls if call.id]
    if len(set(ids)) < len(ids):
        return failed("duplicate_call_id", "used one id for two tool calls in a reply.")
    taken = thread.view.call_ids
    if limits.strict_call_ids and not taken.isdisjoint(ids):
        return failed("duplicate_call_id", "reused a tool call's id, and strict_call_ids is on.")
    for index, call in enumerate(calls):
        if not call.id or call.id in taken:
            minted = f"call_{mark.ordinal}_{index}"
            while minted in taken or minted in ids:
                minted += "x"
            calls[index] = replace(call, id=minted)
    return ev.ModelReplied(
        mark.ordinal,
        _priced(reply.usage, mark.prices),
        mark.call,
        len(calls),
        reply.truncated,
        reply.text,
        reply.reasoning,
        tuple(calls),
    )


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_parse = json.JSONDecoder(parse_constant=_refuse_constant).decode


def _read_arguments(call: ToolCall) -> ToolCall:
    """Servers parse the arguments of past calls, so only a clean JSON object may be replayed."""
    text = call.arguments.strip()
    if text in ("", "null"):
        return ToolCall(call.id, call.name)
    try:
        parsed = _parse(text)
        cleaned = clean_json(parsed)
    except (ValueError, RecursionError):
        parsed = cleaned = None
    if not isinstance(parsed, dict):
        return ToolCall(call.id, call.name, unreadable=text)
    if cleaned != parsed:
        text = json.dumps(cleaned, ensure_ascii=False)
    return ToolCall(call.id, call.name, text)
