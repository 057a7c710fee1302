"""From a data file to a relation."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

from msgspec import Struct

from perdure.components.sql.duck import Database
from perdure.components.sql.settings import Reading

WORKBOOKS = ()
SUFFIXES = (".csv", ".tsv", ".parquet", ".json", ".jsonl", ".ndjson", *WORKBOOKS)


class File(NamedTuple):
    label: str
    name: str  # of its table
    content: Path | bytes
    how: Reading


class Doubt(Struct, frozen=True):
    """A column that can be read in two ways. It is kept as text, and to use it is an error."""

    column: str
    type: str
    message: str


class Loaded(Struct, frozen=True):
    relation: str  # SQL to put after FROM
    notes: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] = ()


def sheet_names(file: File) -> list[str]:
    return []


def load(db: Database, file: File, part: str) -> Loaded:
    kind = PurePosixPath(file.label).suffix.lower()
    if kind == ".parquet":
        return Loaded(f"read_parquet({db.file(file.content)}, hive_partitioning = false)")
    reader = "read_json" if "json" in kind else "read_csv"
    return Loaded(f"{reader}({db.file(file.content)}, sample_size = -1)")
