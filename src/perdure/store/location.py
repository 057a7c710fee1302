"""From what a user calls a store to an open one."""

import asyncio
import os
from pathlib import Path

from perdure.errors import ConfigError
from perdure.store.contract import Store

DEFAULT_PATH = ".perdure/perdure.db"

Location = str | os.PathLike[str] | None


def locate(location: Location) -> Path:
    """The store's file, fixed now so that a later change of folder does not move it."""
    named = os.environ.get("PERDURE_STORE") or DEFAULT_PATH if location is None else location
    if not isinstance(named, str | os.PathLike):
        raise ConfigError(f"A store is a path or an open store, not {type(named).__name__}.")
    text = os.fspath(named)
    if "://" in text or text in ("", ":memory:") or "\x00" in text:
        shown = f"{text.partition('://')[0]}://..." if "://" in text else text  # hide a password
        raise ConfigError(
            f"{shown!r} cannot be a store. Give the path of a SQLite file, such as {DEFAULT_PATH}."
        )
    if text.endswith(("/", os.sep)):
        raise ConfigError(f"{text!r} is a folder. Name a file in it, such as {text}perdure.db.")
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111  (Path's raises for ~nobody)


async def open_store(path: Path, *, create: bool = True) -> Store:
    from perdure.store.sqlite.store import SqliteStore

    loop = asyncio.get_running_loop()
    opening = loop.run_in_executor(None, lambda: SqliteStore(path, create=create))
    try:
        return await asyncio.shield(opening)
    except asyncio.CancelledError:
        await (await opening).close()
        raise
