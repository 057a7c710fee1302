"""A folder on the disk as one turn sees it: read whole, so that an edit waits for the next."""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from perdure.components.paths import checked_path
from perdure.errors import ConfigError, InputError

MAX_FILES = 5000
MAX_BYTES = 200 * 2**20

_Stamp = tuple[int, int, int, int]


class Snapshot(NamedTuple):
    files: Mapping[str, bytes]  # by relative path
    version: str


class Tree:
    """Hidden files are left out, and so is a link that leads to one, or out of the folder."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._known: dict[str, tuple[_Stamp, bytes, bytes]] = {}

    def read(self) -> Snapshot:
        """Blocks. Only files that have changed are read again."""
        root, found, size = self.folder.resolve(), {}, 0
        try:
            for name, path in sorted(self._walk(root).items()):
                stat = path.stat()
                if (size := size + stat.st_size) > MAX_BYTES:
                    raise self._too_large()
                stamp = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                if (known := self._known.get(name)) is None or known[0] != stamp:
                    known = (stamp, data := path.read_bytes(), hashlib.sha256(data).digest())
                found[name] = known
        except OSError as error:
            raise ConfigError(
                f"Cannot read {error.filename} ({error.strerror}). Check it."
            ) from None
        self._known = found
        whole = b"".join(name.encode() + b"\0" + digest for name, (_, _, digest) in found.items())
        files = {name: data for name, (_, data, _) in found.items()}
        return Snapshot(files, hashlib.sha256(whole).hexdigest()[:12])

    def _walk(self, root: Path) -> dict[str, Path]:
        paths: dict[str, Path] = {}
        for folder, folders, names in os.walk(root):
            folders[:] = [name for name in folders if _visible(name)]
            for path in (Path(folder, name) for name in names if _visible(name)):
                target = Path(os.path.realpath(path))
                inside = target.is_relative_to(root) and all(
                    map(_visible, target.relative_to(root).parts)
                )
                with contextlib.suppress(InputError):  # a name that no path could spell
                    if inside and target.is_file():
                        paths[checked_path(path.relative_to(root).as_posix())] = target
                if len(paths) > MAX_FILES:
                    raise self._too_large()
        return paths

    def _too_large(self) -> ConfigError:
        return ConfigError(
            f"{self.folder} holds over {MAX_FILES:,} files or {MAX_BYTES >> 20} MB. Move data and "
            "whatever else the model need not read out of it."
        )


def _visible(name: str) -> bool:
    return not name.startswith((".", "__pycache__", "~$"))
