"""Cleaning, measuring and shortening text, so that every store and provider accepts it."""

import difflib
import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from perdure.core.exact_json import read_number

MAX_JSON_DEPTH = 100
_NOT_SIGNS = bytes(b for b in range(256) if b > 127 or chr(b).isalpha() or chr(b).isspace())


def clean(text: str) -> str:
    """Replace NUL and lone surrogates with U+FFFD. Two halves of an emoji are joined."""
    if not text.isascii():
        text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return text.replace("\x00", "\ufffd")


def clean_json(value: Any, on_bytes: Callable[[bytes], Any] = bytes, depth: int = 0) -> Any:
    """`clean` every string and key of a JSON-like value. Raises ValueError if it is too deep."""
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, bytes):
        return on_bytes(value)
    if not isinstance(value, dict | list | tuple):
        return value
    if depth >= MAX_JSON_DEPTH:
        raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")
    if isinstance(value, dict):
        return {
            clean(k) if isinstance(k, str) else k: clean_json(v, on_bytes, depth + 1)
            for k, v in value.items()
        }
    return [clean_json(item, on_bytes, depth + 1) for item in value]


def _finite(literal: str) -> float:
    if not math.isfinite(number := read_number(literal)):
        raise ValueError(f"{literal[:20]} is not a finite number")
    return number


_decode = json.JSONDecoder(parse_constant=_finite, parse_float=_finite).decode


def parse_json(text: str) -> Any:
    """Parse and clean JSON that a model wrote, rounding no number. Raises ValueError."""
    try:
        return clean_json(_decode(text))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def estimate_tokens(text: str) -> int:
    """Estimate a token for every four characters, and half a token for each further UTF-8 byte.

    That puts Chinese at 1.25 tokens a character and Russian at 0.75, above what providers count.
    """
    extra_bytes = 0 if text.isascii() else len(text.encode()) - len(text)
    return (len(text) + 2 * extra_bytes + 3) // 4


def estimate_generously(text: str) -> int:
    """Estimate tokens with half a token more for each digit or sign, since data is denser than
    prose.
    """
    return estimate_tokens(text) + len(text.encode().translate(None, _NOT_SIGNS)) // 2


def start_of(text: str, tokens: int) -> str:
    """Return as much of the start of `text` as is sure to fit in `tokens`."""
    text = text[: 4 * tokens]
    while (size := estimate_generously(text)) > tokens:
        text = text[: len(text) * tokens // size]
    return text


def clip(text: str, limit: int, *, length: int = 0, hint: str = "") -> str:
    """Keep the start and the end within `limit` characters, around a notice of what is missing.

    `length` is that of the whole value, when `text` is itself a clip. The notice is always kept,
    and ends with `hint`, in which {offset} stands for where the gap starts.
    """
    if len(text) <= limit:
        return text
    length = max(length, len(text))
    notice = "\n[... {:,} of {:,} characters left out.{} ...]\n"
    room = max(0, limit - len(notice.format(length, length, hint)) - 1)
    tail = room // 4
    gap = notice.format(length - room, length, hint.replace("{offset}", str(room - tail)))
    return text[: room - tail] + gap + text[len(text) - tail :] if room else gap.strip()


def one_line(text: str, width: int = 100) -> str:
    """Return the start of `text` on one line of at most `width` characters."""
    line = " ".join(text[: 20 * width].split())
    return line if len(line) <= width else f"{line[: width - 3]}..."


def needs_extra(what: str, extra: str) -> str:
    """Return a message that `what` needs an extra, with the command that installs it."""
    return f'{what} needs an extra. Run `pip install ".[{extra}]"` in your clone of Perdure.'


def diff(old: str, new: str, *names: int | str) -> str:
    """Return a unified diff. `names` labels the two sides, each with a text or a version number."""
    before, after = (name if isinstance(name, str) else f"version {name}" for name in names)
    return "\n".join(
        difflib.unified_diff(old.splitlines(), new.splitlines(), before, after, lineterm="")
    )


def excerpt(text: str, query: str, limit: int) -> tuple[int, str]:
    """Return up to `limit` characters around the query's most specific word, and their offset."""
    words = sorted(re.findall(r"\w+", query)[:50], key=lambda word: (word.isalpha(), -len(word)))
    for wanted in (query.strip()[:200], *words) if len(text) > limit else ():
        if found := re.search(re.escape(wanted), text, re.IGNORECASE):
            start = max(0, min(found.start() - limit // 3, len(text) - limit))
            return start, text[start : start + limit]
    return 0, text[:limit]


def counted(number: int, noun: str) -> str:
    """Return `number` with `noun`, as in "1 row" or "1,200 rows"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def fair_share(sizes: Sequence[int], total: int) -> int:
    """Return the largest cap on each size that makes them all fit in `total`."""
    for index, size in enumerate(sorted(sizes)):
        if size > (share := total // (len(sizes) - index)):
            return share
        total -= size
    return total + max(sizes, default=0)


def did_you_mean(word: str, known: Collection[str]) -> str:
    """Return a sentence that suggests the known name nearest to `word`, or else lists them all."""
    near = difflib.get_close_matches(word, known, 1, 0.5)
    return f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(known)}."


def describe(error: BaseException) -> str:
    """Return an exception's type and message, with nothing hidden."""
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be printed)"
    return clean(f"{type(error).__name__}: {message}" if message else type(error).__name__)
