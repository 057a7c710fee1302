"""The HTTP connection pool, which is shared on one event loop, and reading a bounded response."""

import asyncio
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession


class Pool:
    """One event loop's aiohttp session. Each call of `join` needs a later call of `leave`."""

    _by_loop: ClassVar[dict[asyncio.AbstractEventLoop, "Pool"]] = {}

    def __init__(self) -> None:
        self._users = 0
        self._session: ClientSession | None = None

    @classmethod
    def join(cls) -> "Pool":
        pool = cls._by_loop.setdefault(asyncio.get_running_loop(), cls())
        pool._users += 1
        return pool

    async def leave(self) -> None:
        self._users -= 1
        if not self._users:
            del self._by_loop[asyncio.get_running_loop()]
            if self._session is not None:
                await self._session.close()

    @property
    def session(self) -> "ClientSession":
        if self._session is None:
            import aiohttp

            # By default aiohttp would queue the 101st concurrent thread, and share cookies.
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar()
            )
        return self._session


async def read_bounded(response: "ClientResponse", max_bytes: int) -> bytes:
    """Return a response's body, or stop at the first chunk that takes it past `max_bytes`."""
    data = bytearray()
    while len(data) <= max_bytes and (chunk := await response.content.readany()):
        data += chunk
    return bytes(data)
