"""Works out the dates of English expressions of time, such as "yesterday" or "last March".

A model that is asked to do this gets the date wrong now and then, and a small one nearly always.
An expression that could mean two things, such as "on Friday", is left as it is.
"""

import calendar
import contextlib
import re
from collections.abc import Iterator
from datetime import date, timedelta
from typing import Literal, NamedTuple

MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve"),
)
_DAYS = {
    "the day before yesterday": -2,
    "the day after tomorrow": 2,
    "yesterday": -1,
    "last night": -1,
    "today": 0,
    "tonight": 0,
    "this morning": 0,
    "this afternoon": 0,
    "this evening": 0,
    "tomorrow": 1,
}
_STEPS = {"last": -1, "this": 0, "next": 1}

_MONTH, _WEEKDAY = "|".join(MONTHS), "|".join(_WEEKDAYS)
_COUNT, _UNIT = rf"\d{{1,3}}|an?|{'|'.join(_NUMBERS)}", "day|week|month|year"
_DAY_OF_MONTH = r"[0-3]?\d(?:st|nd|rd|th)?"
_UNTIL = "until|till|through|up to"
_EXPRESSION = re.compile(
    rf"""\b(?:(?P<lead>{_UNTIL}|since|from|by|before|after|on|in|for|of|the|an?|every|each|my|your
                |his|her|their|our|user's)\s)??
    (?P<words>
        (?P<day>{"|".join(_DAYS).replace(" ", "[ ]")})
      | (?P<ago>{_COUNT})\s(?P<ago_unit>{_UNIT})s?\sago
      | (?P<ahead>{_COUNT})\s(?P<ahead_unit>{_UNIT})s?\sfrom\s(?:now|today)(?!\son)
      | (?P<span>in|for\sthe\snext|for\sanother)\s(?P<count>{_COUNT})\s(?P<count_unit>{_UNIT})s?
        (?:'?\stime)?
      | (?P<step>last|this|next)\s(?P<named>weekend|week|month|year|{_MONTH}|{_WEEKDAY})
      | (?:the\s(?P<iso_unit>weekend|week)\sof\s)?(?P<iso>\d{{4}}-\d\d-\d\d)
      | (?:(?P<first>{_DAY_OF_MONTH})\s(?:of\s)?)?(?P<month>{_MONTH})
        (?:\s(?P<second>{_DAY_OF_MONTH})\b)?(?:,?\s(?P<year>\d{{4}}))?
      | (?P<weekday>{_WEEKDAY})
    )\b(?!['\u2019]s|\sof\b)""",
    re.IGNORECASE | re.VERBOSE,
)
# After these, "last year" is part of a noun, as in "her last year at school".
_DETERMINERS = (
    "the",
    "a",
    "an",
    "every",
    "each",
    "my",
    "your",
    "his",
    "her",
    "their",
    "our",
    "user's",
)
# In "Monday through Friday" or "until June every year", the day or month is no single one.
_HABIT = re.compile(
    rf"\b(?:every|each|usually|(?:{_MONTH}|{_WEEKDAY})\s(?:{_UNTIL}))\b", re.IGNORECASE
)
# "In two weeks" is a date only in what looks ahead, unlike in "has not smoked in two weeks".
_AHEAD = re.compile(
    r"\b(?:will|going to|due|(?:is|am|are) \w+ing|(?:plan|start|leave|move|expire|end|turn)s?)\b"
    r"|\bha(?:s|ve) an?\b|['\u2019]ll\b|\A\W*\Z",
    re.IGNORECASE,
)
# In "lived there until March", that month is not the next one. "Is booked until March" is no past.
_PAST = re.compile(
    r"\b(?:was|were|had|did|didn|used to|went|ran|taught|kept|held|slept|drove|ate|wore)\b"
    r"|(?:\A\W*|\b(?:user|i|he|she|we|they|and|who)\s)\w+[^\We]ed\b",
    re.IGNORECASE,
)
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
# After these, a count is only the end of a number, as in "twenty-two", "1.5" or "half a year".
_NUMBER_START = re.compile(rf"(?:\w[-.,/]|\b(?:half|{_TENS}|hundred(?: and)?)\s)\Z", re.IGNORECASE)
# After a quantity, "a week" is a rate, as in "twice a week" or "one pill a day".
_QUANTITY = re.compile(
    rf"(?:\d|\b(?:{'|'.join(_NUMBERS)}|{_TENS}|an?|once|twice|times))(?:\s\w+)?\s\Z", re.IGNORECASE
)
_CLAUSE_START = re.compile(r"[.!?;:\n]")
_LOOK_BACK = 200  # characters before an expression, in which its tense is looked for
# The words for "until" in the languages in which a model writes the date itself.
_ENDING = re.compile(
    r"\b(?:hasta|bis|jusqu|fino|at\u00e9|til|till|tot|do|\u0434\u043e)\b\D{0,8}(\d{4}-\d\d-\d\d)"
    r"|(?:\u76f4\u5230|\u5230)(\d{4}-\d\d-\d\d)|(\d{4}-\d\d-\d\d) ?(?:\u307e\u3067|\uae4c\uc9c0)",
    re.IGNORECASE,
)

Unit = Literal["day", "weekend", "week", "month", "year"]


class Period(NamedTuple):
    """The days from `first` to `last`, which make one `unit`."""

    first: date
    last: date
    unit: Unit

    def __str__(self) -> str:
        if self.unit in ("week", "weekend"):
            return f"the {self.unit} of {self.first}"
        if self.unit == "month":
            return f"{MONTHS[self.first.month - 1].title()} {self.first.year}"
        return str(self.first.year if self.unit == "year" else self.first)


class Expression(NamedTuple):
    """The characters `start` to `stop` of a text name `period`.

    `lead` is the preposition before them, in lower case. `is_relative` says that they would mean
    another period on another day.
    """

    start: int
    stop: int
    period: Period
    lead: str
    is_relative: bool

    @property
    def is_end(self) -> bool:
        """Whether it says when something ends, as "until Friday" does."""
        return self.lead in _UNTIL.split("|") or self.lead == "for another"


def expressions(text: str, today: date, *, looking_back: bool = False) -> Iterator[Expression]:
    """Yield the expressions of time in `text`, as they were meant on the day `today`.

    With `looking_back`, as in a search, "on Friday" and "in March" mean the latest one.
    """
    is_habit = bool(_HABIT.search(text))
    for match in _EXPRESSION.finditer(text):
        lead, start = (match["lead"] or "").lower(), match.start("words")
        recent = text[max(0, start - _LOOK_BACK) : start]
        before = _CLAUSE_START.split(recent)[-1]
        if (match["ago"] or match["ahead"]) and _NUMBER_START.search(recent):
            continue
        if (match["ahead"] or "").lower() in ("a", "an") and _QUANTITY.search(recent):
            continue
        is_titled = (match["day"] or match["step"]) and match["words"].istitle()
        if is_titled and before.strip() and not (lead or looking_back):
            continue  # it is part of a name, as in "USA Today"
        if match["ahead"] and lead == "for":
            start, lead = match.start(), "for another"
        elif match["span"] and match["span"].lower() != "in":
            lead = "for another"
        elif match["span"] and not (match[0].lower().endswith("time") or _AHEAD.search(before)):
            continue
        direction = 0
        if lead == "since" or (looking_back and lead in ("on", "in", "from", "of")):
            direction = -1
        elif lead in _UNTIL.split("|") and not (is_habit or _PAST.search(before)):
            direction = 1
        if lead not in _DETERMINERS:
            with contextlib.suppress(ValueError, KeyError, OverflowError):  # there is no such date
                if period := _period(match, today, direction):
                    is_relative = not (match["iso"] or match["year"])
                    yield Expression(start, match.end("words"), period, lead, is_relative)


def with_dates(text: str, today: date, *, only_ends: bool = False) -> str:
    """Return `text` with each relative expression of time replaced by its date."""
    for found in reversed([*expressions(text, today)]):
        if not found.is_relative or (only_ends and not found.is_end):
            continue
        lead = "" if found.lead else "on " if found.period.unit in ("day", "weekend") else "in "
        lead = "until " if found.lead == "for another" else lead
        words = f"{lead}{found.period}"
        words = words[0].upper() + words[1:] if not found.start else words
        text = text[: found.start] + words + text[found.stop :]
    return text


def last_day(text: str, today: date) -> date | None:
    """Return the day up to which `text` says that it holds, unless that is past already."""
    ends = [found.period.last for found in expressions(text, today) if found.is_end]
    for match in _ENDING.finditer(text):
        with contextlib.suppress(ValueError):
            ends.append(date.fromisoformat(next(filter(None, match.groups()))))
    return max(ends) if ends and max(ends) >= today else None


def _period(match: re.Match[str], today: date, direction: int) -> Period | None:
    """Return the period that `match` names. `direction` says where a bare month or weekday lies."""
    part = {name: words.lower() for name, words in match.groupdict().items() if words}
    if "day" in part:
        return _shifted(today, "day", _DAYS[part["day"]])
    if "iso" in part:
        return _shifted(date.fromisoformat(part["iso"]), part.get("iso_unit", "day"), 0)
    if form := next((form for form in ("ago", "ahead", "count") if form in part), None):
        unit, count = part[f"{form}_unit"], _number(part[form]) * (-1 if form == "ago" else 1)
        return _shifted(today, "day", 7 * count) if unit == "week" else _shifted(today, unit, count)
    name = part.get("named") or part.get("month") or part["weekday"]
    step = _STEPS.get(part.get("step", ""))
    if step is not None and name not in (*MONTHS, *_WEEKDAYS):
        return _shifted(today, name, step)
    if name in _WEEKDAYS:
        ahead = (_WEEKDAYS.index(name) - today.weekday()) % 7
        if step is None and not direction:
            return None
        is_past = (direction if step is None else step) < 0
        return _shifted(today, "day", ahead - 7 if is_past else ahead or 7 * bool(step))
    month, day = MONTHS.index(name) + 1, part.get("first") or part.get("second")
    if "year" in part:
        year = int(part["year"])
    elif step is not None:
        is_this_year = step == 0 or (month - today.month) * step > 0
        year = today.year + (0 if is_this_year else step)
    elif direction:
        offset = month - today.month or (int(day.rstrip("stndrh")) - today.day if day else 0)
        year = today.year + (0 if offset * direction >= 0 else direction)
    else:
        return None
    if day:
        return _shifted(date(year, month, int(day.rstrip("stndrh"))), "day", 0)
    return _shifted(date(year, month, 1), "month", 0)


def _shifted(day: date, unit: str, count: int) -> Period:
    """Return the period of this `unit` that lies `count` such units from the one with `day`."""
    if unit == "day":
        return Period(day + timedelta(count), day + timedelta(count), "day")
    if unit == "year":
        return Period(date(day.year + count, 1, 1), date(day.year + count, 12, 31), "year")
    if unit == "month":
        year, month = divmod(12 * day.year + day.month - 1 + count, 12)
        days = calendar.monthrange(year, month + 1)[1]
        return Period(date(year, month + 1, 1), date(year, month + 1, days), "month")
    monday = day + timedelta(7 * count - day.weekday())
    if unit == "weekend":
        return Period(monday + timedelta(5), monday + timedelta(6), "weekend")
    return Period(monday, monday + timedelta(6), "week")


def _number(words: str) -> int:
    return int(words) if words.isdigit() else _NUMBERS.index(words) if words in _NUMBERS else 1
