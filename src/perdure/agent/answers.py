"""A person's response to a parked turn, checked and recorded."""

from typing import Any, Literal

from perdure.agent import inputs
from perdure.agent.history import find_thread
from perdure.core import events as ev
from perdure.runtime import answers
from perdure.store.contract import Store


async def respond(
    store: Store,
    user: str,
    thread: str,
    ask: str | None,
    verdict: Literal["answer", "deny"],
    text: str,
    decision: Any,
) -> None:
    said = "" if verdict == "deny" and text == "" else inputs.checked_text(text)
    recorded = inputs.checked_json(decision, "decision")
    named = None if ask is None else inputs.checked_id(ask, "The id")
    log = await find_thread(store, user, thread)
    await answers.answer(store, log, named, lambda key: ev.Answered(key, verdict, said, recorded))
