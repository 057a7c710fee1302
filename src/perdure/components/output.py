"""The output strategy: deciding that a reply is the turn's answer."""

from perdure.core import events as ev
from perdure.core.component import Component, Moment, Work


class Output(Component[None]):
    """Takes the first reply that calls no tool as the answer."""

    name = "output"
    role = "output"

    def respond(self, state: None, moment: Moment) -> Work:
        turn = moment.turn
        return (
            [ev.TurnEnded(turn.id, "completed", turn.usage, turn.answer.id)] if turn.answer else ()
        )
