"""The contract of the component that decides when a turn has its answer."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from perdure.core import events as ev
from perdure.core.component import Component, Moment, S
from perdure.core.event import Event
from perdure.core.turn import Turn


class ExpectedOutput(Struct, frozen=True):
    """What a turn's answer must be. `contract` and `origin` are stored with its message."""

    contract: ev.Contract | None = None
    origin: Literal["agent", "type", "schema"] = "agent"
    parser: Any = None
    """Whatever the strategy needs to give the answer back as the caller's type."""


class PartialAnswer(Struct, frozen=True):
    """An answer so far: as plain `data`, and as the `output` type if nothing is missing."""

    data: Any
    output: Any


class PartialAnswerReader(Protocol):
    """Reads one reply as it is written."""

    def add(self, text: str, *, is_last: bool = False) -> PartialAnswer | None:
        """Take the next piece, and return the answer so far if there is valid news."""


class OutputStrategy(Component[S]):
    """The one component that decides whether a reply is the answer, and then ends the turn."""

    role = "output"

    def expected_output(self, *output: Any) -> ExpectedOutput:
        """Return what the answer to a message must be.

        It is called with one argument, the message's own `output=`, or with none if the message
        has none, so that the agent's applies.
        """
        return ExpectedOutput()

    def checks_answer(self, turn: Turn) -> bool:
        """Return whether the turn's answer may be rejected, so that users must not see it yet."""
        return False

    def previews_answer(self, turn: Turn) -> bool:
        """Return whether users may see the valid part of an answer that is yet to be checked."""
        return False

    def partial_reader(
        self, contract: ev.Contract | None, expected: ExpectedOutput | None
    ) -> PartialAnswerReader | None:
        """Return a reader for one reply that is to meet `contract`, or None if it has no parts."""
        return None

    def can_answer_for(self, other: "OutputStrategy[Any]") -> bool:
        """Return whether each answer that it accepts suits `other`, which a handoff leads to."""
        return self.expected_output().contract == other.expected_output().contract

    def read_answer(
        self, value: str, contract: ev.Contract | None, expected: ExpectedOutput | None
    ) -> Any:
        """Turn the JSON of an accepted answer into what `Reply.output` gives."""
        return value


class TurnDriver(OutputStrategy[S]):
    """Decides all of a turn's work, in place of the loop of requests and tool calls.

    The rest of a turn's life stays the same: it is queued, parked, cancelled, failed and resumed as
    any other is. A workflow's run is such a turn.
    """

    def advance(self, state: S, moment: Moment) -> Sequence[Any]:
        """Return what the open turn owes now, as `machine.plan` does."""
        raise NotImplementedError

    def awaits(self, state: S, event: Event) -> bool:
        """Return whether a result that an earlier runner could not record is still wanted."""
        return False

    def close(self, state: S) -> None:
        """Free what `advance` has built up in `state`. A later `advance` builds it again."""
