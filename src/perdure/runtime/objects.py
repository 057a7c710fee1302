"""Reading the objects that a request needs."""

import asyncio
from collections.abc import Iterable

from perdure.core.log import Logs
from perdure.errors import StoreError

AT_ONCE = 4


async def load(logs: Logs, digests: Iterable[str]) -> tuple[dict[str, bytes], dict[str, str]]:
    """The objects that could be read, and what is wrong with each of the others."""
    found: dict[str, bytes] = {}
    faults: dict[str, str] = {}
    left = iter(digests)

    async def read() -> None:
        for digest in left:
            try:
                found[digest] = await logs.get_object(digest)
            except StoreError as error:
                faults[digest] = str(error)

    await asyncio.gather(*(read() for _ in range(AT_ONCE)))
    return found, faults
