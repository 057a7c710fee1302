"""The methods of an open store that read and write a user's files."""

import os
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from perdure.client.scope import UserScope
from perdure.components.files import upload_name
from perdure.core.event import Source
from perdure.core.text import clean
from perdure.documents import parsers
from perdure.documents.user_files import FileIndex, FileVersion, own_path, read_files, write
from perdure.errors import Conflict, InputError
from perdure.models.attachments import Attachment
from perdure.system.clock import as_datetime
from perdure.system.concurrency import in_thread


@dataclass(frozen=True, slots=True)
class FileInfo:
    """One version of a user's file. `size` is in bytes, and `at` is when it was written."""

    path: str
    version: int
    size: int
    at: datetime


class UserFiles(UserScope):
    """The methods of an open store that deal with files. A path may leave out `files/`."""

    async def files(self, *, user: str | None = None) -> list[FileInfo]:
        """Return the latest version of each file, sorted by path.

        Args:
            user: The user whose data this is. The default is the local user.
        """
        return sorted(
            map(_info, (await self._file_index(user)).latest()), key=lambda info: info.path
        )

    async def file_versions(self, path: str, *, user: str | None = None) -> list[FileInfo]:
        """Return every version of a file, oldest first.

        Args:
            path: The file's path, with or without `files/`.
            user: The user whose data this is. The default is the local user.
        """
        index = await self._file_index(user)
        return list(map(_info, index.versions[index.find(own_path(path)).path]))

    async def read_bytes(
        self, path: str, *, version: int | None = None, user: str | None = None
    ) -> bytes:
        """Return a file's bytes. Raises NotFound if there is no such file or version.

        Args:
            path: The file's path, with or without `files/`.
            version: The version to read. The default is the latest.
            user: The user whose data this is. The default is the local user.
        """
        found = (await self._file_index(user)).find(own_path(path), version)
        return await self._store.get_object(found.digest)

    async def read_file(
        self, path: str, *, version: int | None = None, user: str | None = None
    ) -> str:
        """Return a file as the model reads it. A document or a web page is turned into text.

        Args:
            path: The file's path, with or without `files/`.
            version: The version to read. The default is the latest.
            user: The user whose data this is. The default is the local user.
        """
        data = await self.read_bytes(path, version=version, user=user)
        return await in_thread(partial(parsers.to_text, path, data))

    async def upload(
        self,
        source: str | os.PathLike[str] | bytes,
        *,
        name: str | None = None,
        new_version: bool = False,
        user: str | None = None,
    ) -> FileInfo:
        """Add a new file. If its name is taken, a number is added to the name.

        Args:
            source: A path on the disk, or the file's bytes.
            name: The name to store it under. The default is the path's own name.
            new_version: If the name is taken, add a version of that file, which queries then read.
            user: The user whose data this is. The default is the local user.
        """
        attachment = Attachment(source, name=name)
        data = await in_thread(attachment._read)

        async def change(index: FileIndex) -> tuple[str, bytes, tuple[Source, ...]]:
            path = upload_name(attachment.name)
            return (new_version and index.named(path)) or index.unused(path), data, ()

        return _info(await write(self._store, self._owner(user), change))

    async def write_file(
        self,
        path: str,
        content: str | bytes,
        *,
        version: int | None = None,
        user: str | None = None,
    ) -> FileInfo:
        """Add a version of a file. Earlier versions are kept.

        Args:
            path: The file's path, with or without `files/`.
            content: The new text or bytes.
            version: The version that was edited. Raises Conflict if it is no longer the latest.
            user: The user whose data this is. The default is the local user.
        """
        if not isinstance(content, str | bytes):
            raise InputError(f"A file's content is text or bytes, not {type(content).__name__}.")
        relative, data = (
            own_path(path),
            clean(content).encode() if isinstance(content, str) else content,
        )

        async def change(index: FileIndex) -> tuple[str, bytes, tuple[Source, ...]]:
            if version is not None and (latest := index.find(relative).number) != version:
                raise Conflict(
                    f"files/{relative} is at version {latest}, so nothing was written. Read that "
                    "version, and make the change to it."
                )
            return relative, data, ()

        return _info(await write(self._store, self._owner(user), change))

    async def _file_index(self, user: str | None) -> FileIndex:
        return await read_files(self._store, self._owner(user))


def _info(version: FileVersion) -> FileInfo:
    return FileInfo(
        f"files/{version.path}", version.number, version.size, as_datetime(version.at_ms)
    )
