"""The approvals and questions that a parked turn is waiting on."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from perdure.core import events as ev
from perdure.core import exact_json
from perdure.core.log import LogInfo
from perdure.system.clock import as_datetime


@dataclass(frozen=True, slots=True)
class Pending:
    """One thing that a parked turn needs from a person.

    A turn is parked when it can do nothing more until a person responds. One tool call that waits
    is "held", and the turn parks once its other calls have finished.

    Attributes:
        id: The id to approve, answer or deny.
        tool: The name of the tool that was called. For a question that is the tool which asks,
            such as "ask_user". For a review it is "output".
        arguments: The call's arguments. For a review, the rejected `text` and its `errors`.
        kind: What the person is asked for. An "approval" asks whether a call may run, and a
            "rerun" whether to repeat a call that may have taken effect. Approve or deny these.
            A "question" asks for information, and a "review" asks what should change in an answer
            that failed its checks. Answer or deny these. A "result" waits for `complete`, a
            "signal" for `signal` with the name in `tool`, and a "sleep" for the time in `expires`.
        thread: The id of the thread, or of the workflow's run, in which it is decided.
        user: The user who owns that thread.
        operator: Whether only an operator may decide, and not the thread's own user.
        expires: When the request expires if nobody has responded, or None if it never does.
        child: The name of the child agent that asks, or None if the thread's own agent does.
    """

    id: str
    tool: str
    arguments: dict[str, Any]
    kind: ev.AskKind
    thread: str
    user: str
    operator: bool
    expires: datetime | None
    child: str | None

    @property
    def needs_person(self) -> bool:
        """Whether a person decides it. A result, a signal and a sleep are nobody's to decide."""
        return self.kind in ev.DECIDED_KINDS

    def describe(self) -> str:
        """Return a sentence that says what is being waited for."""
        who = "an operator" if self.operator else "a person"
        return {
            "approval": f"This waits for {who} to approve a call of {self.tool}.",
            "rerun": f"This waits for {who} to say whether {self.tool} may run again.",
            "question": f"This waits for an answer: {self.arguments.get('question', '')}",
            "review": f"This waits for {who} to review the answer.",
            "result": f"This waits for the result of {self.tool}.",
            "signal": f"This waits for the signal {self.tool}.",
            "sleep": "This waits for a set time.",
        }[self.kind]


def pending_items(asks: list[ev.Asked], log: LogInfo) -> tuple[Pending, ...]:
    """Return a `Pending` for each `Asked` event. `log` is the log of the thread that waits."""
    return tuple(
        Pending(
            id=event.origin.ask if event.origin else event.ask,
            tool=event.subject,
            arguments=exact_json.loads(event.arguments),
            kind=event.kind,
            thread=event.origin.name if event.origin else log.name,
            user=log.owner,
            operator=event.operator,
            expires=as_datetime(event.expires_ms) if event.expires_ms else None,
            child=event.child or None,
        )
        for event in asks
    )
