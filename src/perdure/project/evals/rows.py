"""Compares the rows of a result with those of a reference query.

Columns are matched by their values, so their names and order are free, and the result may have
more of them. Rows are a multiset, unless they are to be ordered.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from perdure.components.sql.export import as_text
from perdure.core.text import counted, one_line

DIGITS = 10  # sums of floats differ in their last digits with the order of adding
MAX_TRIES = 10_000  # pairings of columns

Rows = Sequence[Sequence[Any]]
_Column = tuple[Hashable, ...]

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,37})(\.[0-9]{1,38})?")  # 007 is a code
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


def difference(wanted: Rows, got: Rows, *, ordered: bool, decimals: int | None) -> str:
    """Return how the rows `got` differ from those `wanted`, or "" if they match.

    Args:
        ordered: Whether the order of rows matters.
        decimals: The number of decimal places to which numbers are rounded first, if any.
    """
    if len(wanted) != len(got):
        problem = f"has {counted(len(got), 'row')}, and the reference has {len(wanted):,}"
    elif not wanted:
        return ""
    elif len(got[0]) < len(wanted[0]):
        problem = f"has {counted(len(got[0]), 'column')}, and the reference has {len(wanted[0])}"
    else:
        columns = [
            [
                tuple(_plain(value, decimals) for value in column)
                for column in zip(*rows, strict=True)
            ]
            for rows in (wanted, got)
        ]
        if not Counter(columns[0]) - Counter(columns[1]):
            return ""
        if not _pairs_up(*columns):
            problem = "has other values"
        elif ordered:
            problem = "has the same rows in another order"
        else:
            return ""
    return f"{problem}. Expected {_sample(wanted)}. Got {_sample(got)}."


def _pairs_up(wanted: list[_Column], got: list[_Column]) -> bool:
    """Return whether some choice of `got`'s columns gives the wanted rows, by backtracking."""
    alike = defaultdict(list)
    for index, column in enumerate(got):
        alike[_values(column)].append(index)
    stack: list[tuple[int, ...]] = [()]
    tries = 0
    while stack and tries < MAX_TRIES:
        if len(chosen := stack.pop()) == len(wanted):
            return True
        target = Counter(zip(*wanted[: len(chosen) + 1], strict=True))
        free = {got[i]: i for i in alike[_values(wanted[len(chosen)])] if i not in chosen}
        tries += len(free)
        stack += [
            (*chosen, index)
            for index in free.values()
            if Counter(zip(*(got[i] for i in (*chosen, index)), strict=True)) == target
        ]
    return False


def _values(column: _Column) -> Hashable:
    return frozenset(Counter(column).items())


def _plain(value: Any, decimals: int | None) -> Hashable:
    if value is None:
        return None
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    text = as_text(value)
    numeric = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    if not (numeric or _NUMBER.fullmatch(text)) or not (number := Decimal(text)).is_finite():
        return text
    for places in (min(max(DIGITS - 1 - number.adjusted(), 2), 12), decimals):
        if places is not None:
            number = number.quantize(Decimal(1).scaleb(-places), context=_EXACT)
    return number


def _sample(rows: Rows) -> str:
    shown = [", ".join("NULL" if v is None else as_text(v) for v in row) for row in rows[:3]]
    text = " ".join(f"({one_line(row)})" for row in shown) or "none"
    return f"{text} ..." if len(rows) > 3 else text
