"""Rebuilding past requests from a log alone, with none of the agent's code."""

from typing import Literal

from perdure.core import events as ev
from perdure.core.event import Record
from perdure.core.thread import Thread
from perdure.models.codec import Encoder

Verdict = Literal["same", "erased", "codec changed", "different"]


class Replay:
    """Folds a thread's records. After a mark, `encoder` holds that request."""

    def __init__(self) -> None:
        self.thread = Thread()
        self.encoder = self._main = Encoder()

    def apply(self, record: Record) -> Verdict | None:
        """For a mark, how the rebuilt request compares with the recorded hash."""
        verdict = self._rebuild(record.event) if type(record.event) is ev.ModelCalled else None
        self.thread.apply(record)
        return verdict

    def _rebuild(self, mark: ev.ModelCalled) -> Verdict:
        self.encoder = Encoder() if mark.call else self._main
        body_hash = self.encoder.advance(self.thread.request(mark.call, mark.model))
        if body_hash == mark.body_hash:
            return "same"
        if not mark.body_hash:
            return "erased"
        return "different" if mark.codec == self.encoder.codec_version else "codec changed"
