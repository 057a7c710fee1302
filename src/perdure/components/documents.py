"""Files as text. One that cannot be read, or that would take too much, is refused with a cause."""

import csv
import io
import re
import threading
import zipfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import PurePosixPath
from typing import Any

import msgspec

from perdure.core.text import clean
from perdure.errors import InputError

MAX_UNPACKED_BYTES = 500 * 2**20
MAX_PAGES = 5000
MAX_CELLS = 20_000_000
CONVERTED = (".pdf", ".docx", ".xlsx", ".xlsm")

_OLE = b"\xd0\xcf\x11\xe0"  # an encrypted Office file, or one in the format before 2007
_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?r="([A-Z]{1,3})(\d{1,7})"[^>]*(?<!/)>')
_PDFIUM = threading.Lock()  # it is not safe in threads


def suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def to_text(name: str, data: bytes) -> str:
    """Blocks. Raises InputError."""
    kind = suffix(name)
    if kind not in CONVERTED:
        text = plain_text(name, data)
        return _spread_json(text) if kind == ".json" and "\n" not in text.strip() else text
    try:
        reader = _pdf if kind == ".pdf" else _docx if kind == ".docx" else _workbook
        return clean("\n".join(reader(name, data)))
    except InputError:
        raise
    except Exception as error:  # each library has its own kinds
        if "password" in str(error).lower():
            raise InputError(f"{name} is encrypted. Save a copy with no password.") from None
        raise InputError(f"{name} is damaged, or is no {kind} file. Save it again.") from None


def plain_text(name: str, data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.")
    return text


def check_archive(name: str, data: bytes) -> None:
    """Refuse an Office file that is encrypted, or that is far larger inside than outside."""
    if data.startswith(_OLE):
        raise InputError(f"{name} is encrypted, or in an old format. Save a plain, current copy.")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{name} unpacks to over {MAX_UNPACKED_BYTES >> 20} MB. Split it.")
        for member in archive.namelist():
            rows, column = 0, b""
            for cell in _CELL.finditer(archive.read(member)) if "worksheets/" in member else ():
                rows = max(rows, int(cell[2]))
                column = max(column, cell[1].rjust(3, b"@"))
            # A sheet is read as one block, however few of its cells are in use.
            if rows * sum((c - 64) * 26**i for i, c in enumerate(column[::-1])) > MAX_CELLS:
                raise InputError(
                    f"A sheet of {name} spans over {MAX_CELLS:,} cells. Delete stray cells far "
                    "from the data, or save it as CSV."
                )


def sheets(name: str, data: bytes) -> Iterator[tuple[str, list[list[Any]]]]:
    """Each sheet's name and its rows, from row 1 and column A."""
    check_archive(name, data)
    book = _library("python_calamine").CalamineWorkbook.from_filelike(io.BytesIO(data))
    for title in book.sheet_names:
        yield title, book.get_sheet_by_name(title).to_python(skip_empty_area=False)


def _library(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            "Reading documents needs an extra: pip install 'perdure[documents]'"
        ) from None


def _spread_json(text: str) -> str:
    """One long line cannot be read by ranges. Numbers keep their spelling."""
    try:
        return msgspec.json.format(text, indent=1)
    except (ValueError, RecursionError):
        return text


def _pdf(name: str, data: bytes) -> Iterator[str]:
    with _PDFIUM:
        document = _library("pypdfium2").PdfDocument(data)
        try:
            if len(document) > MAX_PAGES:
                raise InputError(f"{name} has over {MAX_PAGES:,} pages. Split it.")
            pages = [page.get_textpage().get_text_bounded().strip() for page in document]
        finally:
            document.close()
    if not any(pages):
        raise InputError(f"{name} holds no text, so it is probably a scan. Run OCR on it first.")
    for number, text in enumerate(pages, 1):
        yield f"[Page {number}]" if text else f"[Page {number} holds no text. It may be a scan.]"
        yield from text.splitlines()


def _docx(name: str, data: bytes) -> Iterator[str]:
    check_archive(name, data)
    yield from _blocks(_library("docx").Document(io.BytesIO(data)))


def _blocks(container: Any) -> Iterator[str]:
    for block in container.iter_inner_content():
        if not hasattr(block, "rows"):
            yield block.text
            continue
        for row in block.rows:
            yield " | ".join(" ".join(_blocks(cell)) for cell in row.cells)


def _workbook(name: str, data: bytes) -> Iterator[str]:
    for title, rows in sheets(name, data):
        lines = io.StringIO()
        csv.writer(lines, lineterminator="\n").writerows(map(_cell, row) for row in rows)
        yield f"[Sheet {title}]\n{lines.getvalue()}".removesuffix("\n")


def _cell(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
