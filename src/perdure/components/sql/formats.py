"""From a data file to a relation. Delimited text and sheets take the same way, as rows of text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

from msgspec.structs import replace

from perdure.components import documents
from perdure.components.sql import duck, layout
from perdure.components.sql.columns import Typing
from perdure.components.sql.duck import Database, literal, quoted
from perdure.components.sql.job import Job
from perdure.components.sql.loaded import File, Loaded
from perdure.errors import InputError, PerdureError

WORKBOOKS = (".xlsx", ".xlsm")
JSON = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".parquet", *JSON, *WORKBOOKS)
MAX_LINE_BYTES = 2_000_000
MAX_COLUMNS = 2000
DIRECT_BYTES = 4 * 2**20  # above this, DuckDB is left to read a tidy file by itself
BATCH_ROWS = 10_000


def sheet_names(file: File) -> list[str]:
    """Those that hold anything, or the one that the settings name."""
    names = [title for title, rows in _sheets(file) if any(c != "" for row in rows for c in row)]
    if not names:
        raise InputError(f"{file.label} is empty. Save it again, with a header and rows.")
    wanted = [name for name in names if (file.how.sheet or name).lower() == name.lower()]
    if not wanted:
        raise InputError(
            f"{file.label} has no sheet {file.how.sheet!r}. "
            f"Set sheet to one of: {', '.join(names)}."
        )
    return wanted


def load(job: Job, db: Database, file: File, part: str) -> Loaded:
    kind = PurePosixPath(file.label).suffix.lower()
    if kind == ".parquet":
        relation = f"read_parquet({db.file(file.content)}, hive_partitioning = false)"
        db.columns(relation)  # so that a damaged one is found now
        return Loaded(relation)
    if kind in WORKBOOKS:
        rows = next(rows for title, rows in _sheets(file) if title == part)
        return _from_rows(job, db, file, ([*map(_cell_text, r)] for r in rows), standard=False)
    try:
        return _json(db, file) if kind in JSON else _delimited(job, db, file)
    except UnicodeError:
        fix = file.setting('encoding = "cp1252", "utf-16" or whichever it is')
        raise InputError(
            f"{file.label} is not {file.how.encoding} text. Save it as UTF-8, or {fix}."
        ) from None


def _text(file: File) -> IO[str]:
    data = file.content.open("rb") if isinstance(file.content, Path) else io.BytesIO(file.content)
    return io.TextIOWrapper(data, "utf-8-sig" if _is_utf8(file) else file.how.encoding, newline="")


def _is_utf8(file: File) -> bool:
    return file.how.encoding.lower().replace("-", "") == "utf8"


def _is_large(file: File) -> bool:
    return isinstance(file.content, Path) and file.content.stat().st_size > DIRECT_BYTES


def _json(db: Database, file: File) -> Loaded:
    content = file.content
    if not (_is_large(file) and _is_utf8(file)):
        with _text(file) as text:
            if not (content := text.read().encode()).strip():
                raise InputError(f"{file.label} is empty. Save it again.")
    # DuckDB would guess at other spellings of a date.
    dates = "dateformat = '%Y-%m-%d', timestampformat = '%Y-%m-%dT%H:%M:%S'"
    relation = (
        f"read_json({db.file(content)}, sample_size = -1, hive_partitioning = false, {dates})"
    )
    relation, columns = (table := db.table(f"FROM {relation}")), db.columns(table)
    if mixed := [f"{quoted(n)} ->> '$' AS {quoted(n)}" for n, kind in columns if kind == "JSON"]:
        relation = f"(SELECT * REPLACE ({', '.join(mixed)}) FROM {relation})"
    names = [name for name, kind in columns if kind in ("VARCHAR", "JSON")]
    return Typing(db, file, relation, names, standard=True).result()


def _delimited(job: Job, db: Database, file: File) -> Loaded:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    with _text(file) as text:
        head = list(islice(text, 200))
        if head and head[0].count("\0") > len(head[0]) / 4:
            raise UnicodeError
        delimiter = file.how.delimiter
        if declared := head and re.fullmatch(r'(?i)"?sep=(.)"?\W*', head[0]):
            delimiter, head[0] = delimiter or declared[1], "\n"
        rows = csv.reader(chain(head, text), skipinitialspace=True, strict=True)
        try:
            delimiter = delimiter or layout.delimiter_of(head)
            if _is_large(file) and (direct := _direct(db, file, head, delimiter)):
                return direct
            rows = csv.reader(
                chain(head, text), delimiter=delimiter, skipinitialspace=True, strict=True
            )
            return _from_rows(job, db, file, rows, standard=delimiter == ",")
        except csv.Error as error:
            raise InputError(
                f"{file.label} cannot be read at line {rows.line_num}: {error}. Check the quotes "
                f"there and above, or {file.setting('delimiter')}."
            ) from None


def _direct(db: Database, file: File, head: list[str], delimiter: str) -> Loaded | None:
    """Several times faster. None unless the file is a header and then nothing but whole rows."""
    found = layout.Layout(file, csv.reader(head, delimiter=delimiter))
    if (
        found.start != 1
        or file.how.footer_rows
        or not _is_utf8(file)
        or f'{delimiter} "' in "".join(head)
    ):
        return None
    with Path(str(file.content)).open("rb") as data:
        data.seek(-min(DIRECT_BYTES, 2**16), io.SEEK_END)
        lines = data.read().decode(errors="replace").splitlines()
    last = [row for row in csv.reader(lines[-50:], delimiter=delimiter) if "".join(row).strip()]
    if not last or layout.is_footer(last[-1], len(found.names), True):
        return None
    try:
        return _typed(db, file, found, db.file(file.content), delimiter, delimiter == ",")
    except duck.library("duckdb").InvalidInputException:
        return None


def _from_rows(
    job: Job, db: Database, file: File, rows: Iterable[layout.Row], *, standard: bool
) -> Loaded:
    found = layout.Layout(file, rows)
    path = db.spill / f"{db.new_name()}.csv" if db.spill else None
    with path.open("w+b") if path else io.BytesIO() as data:
        body = chain([found.names], found.body())
        while batch := list(islice(body, BATCH_ROWS)):
            job.check()
            csv.writer(text := io.StringIO()).writerows(batch)
            data.write(text.getvalue().encode())
        data.seek(0)
        tidy = db.file(path or data.read())
    return _typed(db, file, found, tidy, ",", standard)


def _typed(
    db: Database, file: File, found: layout.Layout, source: str, delimiter: str, standard: bool
) -> Loaded:
    if len(found.names) > MAX_COLUMNS:
        raise InputError(f"{file.label} has over {MAX_COLUMNS:,} columns. Split it.")
    columns = ", ".join(f"{literal(name)}: 'VARCHAR'" for name in found.names)
    filled = " OR ".join(f"trim({quoted(name)}) != ''" for name in found.names)
    relation = (
        f"(FROM read_csv({source}, auto_detect = false, header = true, columns = {{{columns}}}, "
        f"""delim = {literal(delimiter)}, quote = '"', escape = '"', hive_partitioning = false, """
        f"max_line_size = {MAX_LINE_BYTES}, buffer_size = {4 * MAX_LINE_BYTES}) WHERE {filled})"
    )
    typing = Typing(db, file, relation, found.names, standard=standard)
    loaded = typing.result([found.names[index] for index in found.unnamed])
    return replace(loaded, notes=(*found.notes, *loaded.notes))


def _sheets(file: File) -> Iterator[tuple[str, list[list[Any]]]]:
    duck.library("python_calamine")
    data = file.content.read_bytes() if isinstance(file.content, Path) else file.content
    try:
        yield from documents.sheets(file.label, data)
    except PerdureError:
        raise
    except Exception:  # each library has its own kinds
        raise InputError(f"{file.label} is damaged, or is no workbook. Save it again.") from None


def _cell_text(value: Any) -> str:
    if isinstance(value, float):
        text = str(int(value)) if value.is_integer() and abs(value) < 1e18 else repr(value)
        # A cell that holds the number 1.234 leaves no doubt, and nor must its text.
        return f"{text}0" if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text
    return value.isoformat(" ") if isinstance(value, datetime) else str(value)
