"""The valid part of a typed answer, for a client that is not shown the answer's live text."""

from perdure.core import events as ev
from perdure.core.log import LogInfo
from perdure.core.output import PartialAnswer, PartialAnswerReader
from perdure.runtime.engine import Engine
from perdure.runtime.subscription import LiveText
from perdure.visibility.viewer import Viewer


class AnswerPreview:
    """Turns the live text of one thread into partial answers, for one client."""

    def __init__(self, engine: Engine, log: LogInfo) -> None:
        self._engine, self._log = engine, log
        self._reader: PartialAnswerReader | None = None

    async def add(self, viewer: Viewer, pieces: list[LiveText]) -> PartialAnswer | None:
        """Take new pieces of the reply that `viewer` has reached, and return any news to show."""
        pieces = [piece for piece in pieces if piece.channel == "text"]
        if not (pieces and viewer.previewed_turn):
            return None
        if pieces[0].offset == 0:  # another attempt has begun
            self._reader = await self._new_reader(viewer.previewed_turn)
        return self._reader.add("".join(piece.text for piece in pieces)) if self._reader else None

    async def _new_reader(self, turn: int) -> PartialAnswerReader | None:
        (record,) = await self._engine.store.read(self._log.id, turn - 1, limit=1)
        contract = record.event.output if isinstance(record.event, ev.MessageReceived) else None
        return self._engine.spec.mount.output.partial_reader(contract, None)
