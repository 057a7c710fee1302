"""Turns text into the terms by which it is indexed and searched.

Any change to what a text yields, here or in `batches`, must raise `_VERSION`.
"""

import re
import threading
import unicodedata
import zlib
from datetime import timedelta
from functools import lru_cache
from typing import NamedTuple

from perdure.system.clock import DAY_MS, FIRST_DAY
from perdure.system.dates import MONTHS

_VERSION = 5
MAX_TERM_CHARS = 80
_KEPT_CHARS = 15  # of a longer term, before its checksum
MAX_QUERY_CHARS = 100_000
SPEAKER, DATE = "@", "#"  # prefixes of label terms, with which no word can start

# Thai, Lao, Tibetan, Myanmar, Khmer, kana, Han, and Hangul, whose words carry their particles.
_UNSPACED = (
    "\u0e01-\u0e4e\u0e81-\u0ece\u0f40-\u0fbc\u1000-\u103f\u1780-\u17d3\u3005-\u3007\u3041-\u30fa"
    "\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7a3\uf900-\ufaff\U00020000-\U000323af"
)
_INDIC = "\u0900-\u0963\u0970-\u0dff"  # their vowel signs are not \w
_WORD = rf"(?:[^\W_{_UNSPACED}]+|[{_INDIC}]+)++"
_TOKEN = (  # compiled on first use, since that takes several milliseconds
    rf"({_WORD})((?:[-_./\\:@+]{{1,3}}{_WORD})*+)"
    rf"|([{_UNSPACED}]+|[\u2600-\u27bf\U0001f300-\U0001faff])"
)
_ASCII_TOKEN = r"([a-z0-9]++)((?:[-_./\\:@+]{1,3}[a-z0-9]++)*+)()"  # the same, several times faster
# A compound comes apart in steps, so that a file's name counts inside a path, and an id inside it.
_JOINTS = tuple(re.compile(joint) for joint in (r"[/\\:@+]+", r"\.+", r"[-_]+"))
# Accents, Hebrew and Arabic points, and characters that do not show.
_IGNORED = re.compile(
    "[\xad\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u0640\u064b-\u065f\u200c-\u200f\u2060\ufe0f]"
)
_CODE_POINT = re.compile(r"\\u([0-9a-fA-F]{4})")
_AFTER_ESCAPE = re.compile(r"\\[nrt]([^\s\\\"]+)")
_PLAIN = str.maketrans("\u0131\u0142\xf8\u0111\u2010", "ilod-")  # these have no decomposition

_STOP = """a about after all also am an and any are as at be been before being both but by can could
d did do does doing for from had has have having he her hers him his how i if in into is it its just
ll m me might my of on or our re s she should so some such t than that the their them then there
these they this those to us ve was we were what when where which while who whom whose why will with
would you your"""
_STOP_WORDS = frozenset(_STOP.split())
# "What did I buy?" is answered by "I bought", which no stemmer sees. Ambiguous forms are left out.
_IRREGULAR = """become/became begin/began/begun break/broke/broken bring/brought build/built
buy/bought catch/caught child/children choose/chose/chosen come/came draw/drew/drawn
drink/drank/drunk drive/drove/driven eat/ate/eaten fall/fell/fallen feed/fed feel/felt fight/fought
find/found fly/flew/flown foot/feet forget/forgot/forgotten freeze/froze/frozen get/got/gotten
give/gave/given go/goes/went/gone grow/grew/grown hear/heard hide/hid/hidden hold/held keep/kept
know/knew/known lead/led lend/lent lose/lost make/made man/men mean/meant meet/met pay/paid
ride/rode/ridden run/ran say/said see/saw/seen seek/sought sell/sold send/sent show/shown
sing/sang/sung sleep/slept speak/spoke/spoken spend/spent stand/stood steal/stole/stolen swim/swam
take/took/taken teach/taught tell/told think/thought throw/threw/thrown tooth/teeth
understand/understood wake/woke/woken wear/wore/worn win/won woman/women write/wrote/written"""
_BASE = {form: forms.split("/")[0] for forms in _IRREGULAR.split() for form in forms.split("/")}

_per_thread = threading.local()  # a stemmer must not be shared between threads


class Query(NamedTuple):
    """A parsed search query. `words` counts the words that it was made from."""

    terms: list[str]
    identifiers: dict[str, list[str]]  # each identifier, with the terms of its parts
    words: int


def version() -> str:
    """Return the tokeniser's version. An index is usable only under the version that built it."""
    import Stemmer

    return f"{_VERSION:04} {Stemmer.version()} {unicodedata.unidata_version}"


def text_terms(text: str) -> list[str]:
    """Return the terms of `text`: stemmed words, whole identifiers, and pairs of characters."""
    words: list[str] = []
    verbatim: list[str] = []
    for word, rest, run in _tokens(_unescaped(text)):
        if rest:
            _take_apart(word + rest, words, verbatim)
        elif word:
            words.append(word)
        else:
            verbatim += _grams(run)
    return _finish(words, verbatim)


def significant_terms(text: str) -> set[str]:
    """Return the terms of `text` that are not stop words."""
    return set(significant_terms_in_order(text))


def significant_terms_in_order(text: str) -> list[str]:
    """Return the same terms as a list, which starts with the words in the order of `text`."""
    return [term for term in text_terms(text) if term not in _STOP_WORDS]


def label_terms(speaker: str, at_ms: int) -> list[str]:
    """Return the terms for a `speaker`, and for the UTC day of `at_ms` in words and as ISO 8601."""
    return _labels(speaker, at_ms // DAY_MS)


@lru_cache(maxsize=64)
def _labels(speaker: str, days: int) -> list[str]:
    day = FIRST_DAY + timedelta(days)
    month = MONTHS[day.month - 1]
    dated = [*text_terms(f"{day.day} {month} {day.year}"), day.isoformat()]
    return [SPEAKER + term for term in text_terms(speaker)] + [DATE + term for term in dated]


def parse_query(text: str) -> Query:
    """Turn a query's `text` into terms. Stop words are dropped unless it has nothing else."""
    tokens = dict.fromkeys(_tokens(text[:MAX_QUERY_CHARS]))
    significant = [token for token in tokens if token[1] or token[0] not in _STOP_WORDS] or [
        *tokens
    ]
    terms: list[str] = []
    identifiers: dict[str, list[str]] = {}
    for word, rest, run in significant:
        own = text_terms(word + rest + run)
        terms += own
        wholes = [word + rest] if rest else own
        terms += [label + term for label in (SPEAKER, DATE) for term in wholes]
        if rest and not (word + rest).replace("-", "").isalpha():  # "well-known" is only words
            identifiers[_bounded(word + rest)] = [*dict.fromkeys(own)]
    return Query([*dict.fromkeys(terms)], identifiers, len(significant))


def _unescaped(text: str) -> str:
    """Undo JSON escapes. A word after a backslash is kept both ways, since it may be in a path."""
    if "\\" not in text:
        return text
    text = _CODE_POINT.sub(lambda found: chr(int(found[1], 16)), text)
    return " ".join([text, *_AFTER_ESCAPE.findall(text)])


def _tokens(text: str) -> list[tuple[str, str, str]]:
    folded = _fold(text)
    return re.findall(_ASCII_TOKEN if folded.isascii() else _TOKEN, folded)


def _fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return unicodedata.normalize("NFC", _IGNORED.sub("", decomposed).translate(_PLAIN))


def _take_apart(compound: str, words: list[str], wholes: list[str]) -> None:
    for joint in _JOINTS:
        if len(parts := joint.split(compound)) > 1:
            wholes.append(compound)
            for part in filter(None, (part.strip("-_.") for part in parts)):
                _take_apart(part, words, wholes)
            return
    words.append(compound)


def _grams(run: str) -> list[str]:
    return [*run, *(run[at : at + 2] for at in range(len(run) - 1))]


def _finish(words: list[str], verbatim: list[str]) -> list[str]:
    if not hasattr(_per_thread, "stem"):
        import Stemmer

        _per_thread.stem = Stemmer.Stemmer("english", 0).stemWord
    stem = _per_thread.stem
    terms = [stem(_BASE.get(word, word)) if word.isalpha() else word for word in words] + verbatim
    return [term if len(term) <= MAX_TERM_CHARS else _bounded(term) for term in terms]


def _bounded(term: str) -> str:
    if len(term) <= MAX_TERM_CHARS:
        return term
    return f"{term[:_KEPT_CHARS]}#{zlib.crc32(term.encode()):08x}"
