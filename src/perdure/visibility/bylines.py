"""Telling a model who said something that it reads back from the store, and when."""

from datetime import date

from perdure.core import events as ev
from perdure.core.event import Record, Words
from perdure.system.clock import as_datetime

_SPEAKERS = {ev.MessageReceived: "user", ev.ModelReplied: "assistant", ev.ToolReturned: "tool"}


def day(at_ms: int) -> date:
    return as_datetime(at_ms).date()


def byline(record: Record) -> str:
    event = record.event
    speaker = _SPEAKERS.get(type(event)) or getattr(event, "role", "summary")
    return f"{speaker}, {day((event.words() or Words('')).at_ms or record.at_ms)}"
