"""Prints commands' output, so that untrusted text never reaches a terminal as control codes."""

import re
import shlex
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, TextIO

import click
import msgspec

from perdure.core import exact_json
from perdure.core import text as texts
from perdure.errors import PerdureError

_CLEAR_LINE = "\x1b[K"  # erases a status line; Click drops it if there is no terminal
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Return `text` with its control characters replaced."""
    return _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 100) -> str:
    return printable(texts.one_line(text, width))


def given_option(name: str) -> str | None:
    """Return the value that the running command was given for an option."""
    context = click.get_current_context(silent=True)
    return context.params.get(name) if context else None


def command_line(command: str, thread: str, user: str | None, *more: str) -> str:
    """Return a `perdure` command for a thread in this store, quoted for pasting into a shell."""
    words = ["perdure", *command.split(), thread, *more, *(["--user", user] if user else [])]
    if store := given_option("store"):
        words += ["--store", "URL" if "://" in store else store]  # a URL may hold a password
    return shlex.join(words)


def note(text: str) -> None:
    """Say something on standard error, which is never part of a command's data."""
    click.secho(f"{_CLEAR_LINE}{printable(text)}", err=True, dim=True)


def report(error: PerdureError) -> None:
    """Print an error and its notes on standard error."""
    lines = [f"Error: {error}", *getattr(error, "__notes__", ())]
    click.secho(printable("\n".join(lines)), err=True, fg="red")


def print_json(row: Any, file: TextIO | None = None) -> None:
    plain = msgspec.to_builtins(row, builtin_types=(exact_json.LongNumber,))
    print(exact_json.dumps(plain, ensure_ascii=False), file=file, flush=True)


def print_result(row: Any, text: str, as_json: bool, file: TextIO | None = None) -> None:
    """Print `row` as JSON, or else `text`."""
    if as_json:
        print_json(row, file)
    else:
        print(printable(text), file=file)


def local_time(at: datetime) -> str:
    return at.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def print_list(
    items: Iterable[Any],
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    as_json: bool,
    if_empty: str,
) -> None:
    """Print the items as JSON lines, or else their rows as a table."""
    if as_json:
        for item in items:
            print_json(item)
    elif rows:
        print_table(header, rows)
    else:
        note(if_empty)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], file: TextIO | None = None
) -> None:
    """Print rows in columns, aligned by their width on screen."""
    from wcwidth import width

    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (c + " " * (w - width(c)) for c, w in zip(line, widths, strict=True))
        print("  ".join(padded).rstrip(), file=file)
