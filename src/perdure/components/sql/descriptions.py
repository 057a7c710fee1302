"""Describes results and tables as text for a model, short enough never to be clipped."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from perdure.components.contract.toolkit import clean, counted
from perdure.components.sql.catalogue import TableRef
from perdure.components.sql.export import as_text
from perdure.components.sql.job import QueryJob, read_errors
from perdure.components.sql.servers.server import Server
from perdure.documents.duckdb_database import Database, quoted
from perdure.documents.paths import PAGE_CHARS
from perdure.documents.results import ResultRecord

PREVIEW_ROWS = 50
CELL_CHARS = 200
HEAD_CHARS = 1500  # for the columns' names, and as much again for notes
SAMPLES = 3
SAMPLE_CHARS = 60
SAMPLED_ROWS = 1000


def preview(result: ResultRecord, rows: Sequence[tuple[Any, ...]]) -> str:
    """Return a result's id, notes, columns and first rows, and say what was left out."""
    names = [
        f"{_cell(name, SAMPLE_CHARS)} ({kind[:SAMPLE_CHARS]})" for name, kind in result.columns
    ]
    names = fitting(names, HEAD_CHARS, gap=3)
    width = len(names)
    cell_chars = max(10, min(CELL_CHARS, HEAD_CHARS // width))
    lines = [f"Result {result.id}: {counted(result.row_count, 'row')}. Cite it as [{result.id}]."]
    if result.cut:
        lines.append(
            f"[CUT: the query has more rows. Only its first {result.row_count:,} are kept.]"
        )
    lines += [*_notes(result.notes), " | ".join(names)]
    body = [" | ".join(_cell(value, cell_chars) for value in row[:width]) for row in rows]
    body = fitting(body, PAGE_CHARS - len("\n".join(lines)) - 250)
    cuts = []
    if len(body) < result.row_count:
        cuts.append(f"the first {len(body)} of {result.row_count:,} rows")
    if width < len(result.columns):
        cuts.append(f"the first {width} of {len(result.columns)} columns")
    if any(
        len(_cell(v, 2 * cell_chars)) > cell_chars for r in rows[: len(body)] for v in r[:width]
    ):
        cuts.append(f"the first {cell_chars} characters of long values")
    lines += body
    if cuts:
        shown = " and ".join(cuts)
        lines.append(f"[This shows only {shown}. Query the table {result.id} for the rest.]")
    return "\n".join(lines)


def describe(job: QueryJob, table: TableRef) -> str:
    """Return Markdown that describes a table, the same for the same data. This blocks."""
    if isinstance(table.source, Server):
        return _describe_on_server(job, table, table.source)
    with job.database() as db:
        loaded = table.source.load(job, db, table.part)
        name = _sql_name(table.name, _keywords(db))
        db.seal()
        with read_errors(table.label), job.timed():
            ((rows,),) = db.execute(f"SELECT count(*) FROM {loaded.relation}")
            columns = db.columns(loaded.relation)
            first = db.execute(f"FROM {loaded.relation} LIMIT {SAMPLED_ROWS}")
    notes = [*(doubt.message for doubt in loaded.doubts), *loaded.notes, *loaded.hints]
    lines = [f"# {name}", "", f"{counted(rows, 'row')}, from {table.label}.", ""]
    lines += [line for note in notes for line in (f"Note: {note}", "")]
    lines += ["| Column | Type | Samples |", "|---|---|---|"]
    for index, (column, kind) in enumerate(columns):
        lines.append(f"| {_cell(column, CELL_CHARS)} | {kind} | {_samples(first, index)} |")
    return "\n".join(lines)


def _describe_on_server(job: QueryJob, table: TableRef, server: Server) -> str:
    facts = server.facts(job, table.part, SAMPLED_ROWS)
    lines = [f"# {table.name}", "", f"It is {table.label}. Query it in that dialect.", ""]
    lines += [_cell(facts.about, HEAD_CHARS), ""] if facts.about else []
    lines += ["| Column | Type | Samples | About |", "|---|---|---|---|"]
    for index, (name, kind, about) in enumerate(facts.columns):
        cells = (_cell(name, CELL_CHARS), _cell(kind, CELL_CHARS), _samples(facts.rows, index))
        lines.append(f"| {' | '.join(cells)} | {_cell(about, 2 * CELL_CHARS)} |")
    return "\n".join(lines)


def _samples(rows: Sequence[Sequence[Any]], index: int) -> str:
    values = (_cell(row[index], SAMPLE_CHARS) for row in rows if row[index] is not None)
    return "; ".join(list(dict.fromkeys(values))[:SAMPLES])


def listing(job: QueryJob, tables: Sequence[TableRef]) -> list[tuple[str, str]]:
    """Return each table's name as a query must write it, and its label. This blocks."""
    with job.database() as db:
        reserved = _keywords(db)
    return [(_sql_name(table.name, reserved), table.label) for table in tables]


def _keywords(db: Database) -> set[str]:
    words = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category != 'unreserved'"
    return {word for (word,) in db.execute(words)}


def _sql_name(name: str, reserved: set[str]) -> str:
    parts = name.split(".")
    return ".".join(quoted(p) if p in reserved or re.match(r"\d", p) else p for p in parts)


def paged(text: str, more: str) -> str:
    """Return the lines of `text` that fit on a page. If some do not, say so and add `more`."""
    whole = text.split("\n")
    lines = fitting(whole, PAGE_CHARS - 200)
    if len(lines) < len(whole):
        lines.append(f"[{len(whole) - len(lines):,} more lines are left out. {more}]")
    return "\n".join(lines)


def fitting(items: Sequence[str], max_chars: int, gap: int = 1) -> list[str]:
    """Return the leading items that fit in `max_chars`, with `gap` characters after each."""
    ends = accumulate(len(item) + gap for item in items)
    return [item for item, end in zip(items, ends, strict=True) if end <= max_chars]


def _notes(notes: Sequence[str]) -> list[str]:
    shown = fitting([f"[Note: {note}]" for note in notes], HEAD_CHARS)
    if len(shown) < len(notes):
        shown.append("[describe_table has more notes.]")
    return shown


def _cell(value: Any, max_chars: int) -> str:
    text = "NULL" if value is None else as_text(value)
    shown = clean(text[:max_chars]).replace("\r", "\\r").replace("\n", "\\n").replace("|", "\\|")
    return shown if max(len(text), len(shown)) <= max_chars else f"{shown[:max_chars]}…"
