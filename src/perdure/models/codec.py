"""What a protocol's codec is, and the encoder that reuses its bytes from step to step.

A body is an opening, one piece per entry, and a closing. A piece depends only on its entry and the
one before it, so a request that adds entries extends the one before it byte for byte. Encoding is
pure: any past body can be rebuilt from the log. A change to the bytes raises the codec's version.
"""

import hashlib
import re
from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any, ClassVar

from msgspec.structs import replace

from perdure.core.request import Completion, Entry, Failure, Request, Settings
from perdure.models.draft import Draft

_MODULES = {"chat": "perdure.models.chat"}
_PLAIN_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_NOT_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


class Decoder(ABC):
    """Reads one reply. A malformed event may raise any ValueError, TypeError or LookupError."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.started = False  # the model has produced something
        self.done = False  # the stream has said that it is over
        self.error: Any = None  # an error that the stream reported

    @abstractmethod
    def feed(self, event: Any) -> None: ...

    @abstractmethod
    def finish(self) -> Completion | Failure | None:
        """The reply, or None if the stream ended before it did."""


class Codec(ABC):
    version: ClassVar[int]

    @abstractmethod
    def path(self, settings: Settings) -> str: ...

    @abstractmethod
    def credentials(self, api_key: str) -> dict[str, str]: ...

    @abstractmethod
    def opening(self, request: Request) -> bytes: ...

    @abstractmethod
    def piece(self, request: Request, entry: Entry, previous: Entry | None) -> bytes: ...

    @abstractmethod
    def closing(self, request: Request) -> bytes: ...

    @abstractmethod
    def decoder(self, draft: Draft) -> Decoder: ...


def codec_for(protocol: str) -> Codec:
    codec: Codec = import_module(_MODULES[protocol]).CODEC
    return codec


def wire_id(call_id: str) -> str:
    """A call's id in a form that every protocol allows."""
    if _PLAIN_ID.fullmatch(call_id):
        return call_id
    return "call_" + hashlib.sha256(call_id.encode()).hexdigest()[:24]


def wire_name(name: str) -> str:
    """A name that the model made up, in a form that every protocol allows."""
    return _NOT_IN_NAME.sub("_", name)[:64] or "unnamed"


class Encoder:
    """Encodes a thread's successive requests, and hashes them, at the cost of what is new."""

    def __init__(self) -> None:
        self._frame: Request | None = None  # the last request, less its entries
        self._entries: list[Entry] = []
        self._bytes = bytearray()
        self._hash = hashlib.sha256()
        self._closing = b""
        self.codec_version = 0
        self.extended = False  # whether the last request extended the one before it

    def advance(self, request: Request) -> str:
        """Bring the body up to `request`, and return its SHA-256."""
        frame, known = replace(request, entries=()), len(self._entries)
        # Unchanged entries are the same objects, so this comparison is one of addresses.
        self.extended = frame == self._frame and request.entries[:known] == self._entries
        if not self.extended:
            self._frame, known = None, 0
            self._codec = codec_for(request.settings.protocol)
            self.codec_version = self._codec.version
            self._entries, self._bytes, self._hash = [], bytearray(), hashlib.sha256()
            self._write(self._codec.opening(request))
            self._frame = frame
        for entry in request.entries[known:]:
            self._write(self._codec.piece(request, entry, self._entries[-1] if known else None))
            self._entries.append(entry)
            known += 1
        self._closing = self._codec.closing(request)
        whole = self._hash.copy()
        whole.update(self._closing)
        return whole.hexdigest()

    def body(self) -> bytes:
        return b"".join((self._bytes, self._closing))

    def _write(self, piece: bytes) -> None:
        self._bytes += piece
        self._hash.update(piece)
