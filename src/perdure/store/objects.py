"""Bytes in a folder, by SHA-256. An object is whole and on the disk before `put` returns."""

import hashlib
import os
import tempfile
from pathlib import Path

from perdure.errors import StoreError


class ObjectFolder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        path = self._root / digest
        if not self._root.is_dir():
            self._root.mkdir(exist_ok=True)
            _sync_folder(self._root.parent)
        # A damaged copy is written over, so that storing the bytes again restores the object.
        if not path.is_file() or path.read_bytes() != data:
            handle, partial = tempfile.mkstemp(dir=self._root, suffix=".partial")
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(handle)
                Path(partial).replace(path)
            finally:
                Path(partial).unlink(missing_ok=True)
        _sync_folder(self._root)
        return digest

    def get(self, digest: str) -> bytes:
        path = self._root / digest
        if not digest.isalnum() or not path.is_file():
            raise StoreError(f"The object {path} is missing. Restore it from a backup.")
        data = path.read_bytes()
        if hashlib.sha256(data).hexdigest() != digest:
            raise StoreError(f"The object {path} is damaged. Restore it from a backup.")
        return data


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder, and journals renames itself
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
