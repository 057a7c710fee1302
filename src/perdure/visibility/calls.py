"""What became of a tool call, for the screens that show one."""

from typing import Any

from perdure.core import events as ev
from perdure.core import exact_json
from perdure.core.tool import CallRef

LABELS = {
    "denied": "denied",
    "expired": "expired",
    "unknown": "outcome unknown",
    "not_run": "not run",
}

# Version 0.1.0 recorded no outcome, and began these results with fixed words.
_OLD_TEXTS: dict[str, ev.Outcome] = {
    "Error: A person denied this call": "denied",
    "Error: Nobody approved this call in time": "expired",
    "Error: The process stopped while this call was running": "unknown",
    "Error: The process died during this call": "unknown",
    "The turn ended before this call returned": "unknown",
    "The turn ended while this call waited for a person": "not_run",
}


def outcome_of(result: ev.ToolReturned) -> ev.Outcome:
    """Return why a call has no result of its own, or "" if its tool returned or failed."""
    if result.outcome or not result.error:
        return result.outcome
    return next((own for text, own in _OLD_TEXTS.items() if result.text.startswith(text)), "")


def asked_call(ask: str) -> tuple[int, int] | None:
    """Return the reply's position and the index of the thread's own call that an ask is about."""
    call = CallRef.from_ask(ask)
    return (call.reply, call.index) if call else None


def edited_arguments(decision: ev.Answered) -> dict[str, Any] | None:
    """Return the arguments that a person approved in place of the call's own, if they did."""
    edited = decision.verdict == "approve" and decision.arguments
    return exact_json.loads(decision.arguments) if edited else None
