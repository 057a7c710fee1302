"""The extractor's format: code numbers the user's sentences, and the model gives each a verdict.

The model never copies the user's words, which small models get wrong. Code takes the quote from
the sentence that a verdict names.
"""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from perdure.components.contract.toolkit import clean_json, significant_terms
from perdure.components.memory.admission import MemoryProposal, MessageText, own_terms
from perdure.components.memory.events import MemoryKind

MAX_VERDICTS = 500  # more than fit in a reply, so that only a runaway one is cut
RUN_CHARS = 120  # short sentences share a number until they are this long together

_ABBREVIATIONS = ("[A-Z]", "Dr", "Mr", "Mrs", "Ms", "Prof", "St", r"e\.g", r"i\.e", "vs")
_NO_ABBREVIATION = "".join(rf"(?<!\b{short}\.)" for short in _ABBREVIATIONS)
_SENTENCE_END = re.compile(
    rf"(?<=[.!?\u0964\u061f]){_NO_ABBREVIATION}\s+|(?<=[\u3002\uff01\uff1f])|\n+"
)
_QUESTION_MARKS = ("?", "\uff1f", "\u061f")
_CLAUSE_END = re.compile(r"[,;.!?]\s+(?:(?:and|but)\s)?|\s(?:and|but)\s|[\u3001\u3002\uff0c\n]")
_TEXT: dict[str, Any] = {"type": "string"}
_ACTIONS: dict[str, Literal["replace", "withdraw"]] = {"change": "replace", "forget": "withdraw"}
_NOT_KEPT = ["request", "question", "chat", "supposition", "skip", "secret"]
_KINDS: dict[str, MemoryKind] = {"fact": "fact", "rule": "rule"}


class Sentence(NamedTuple):
    message: MessageText
    text: str


class UnreadableAnswer(Exception):
    """The model's answer holds no list of verdicts."""


class _Verdict(Struct):
    sentence: int
    verdict: str
    old: str = ""
    id: str = ""
    text: str = ""
    topics: str | list[str] = ""
    reason: str = ""
    quote: str = ""  # only a scripted extractor gives it, to choose among sentences


def sentences_of(messages: Sequence[MessageText]) -> list[Sentence]:
    """Split messages into the sentences to number.

    Short sentences share a number, since a small model that is asked about "Remove it." alone
    picks any memory. A question after a statement starts a new number, since the model would
    otherwise call the whole a question.
    """
    found = []
    for message in messages:
        run = ""
        for sentence in _split(message.text):
            if run.strip() and (len(run) >= RUN_CHARS or (_asks(sentence) and not _asks(run))):
                found.append(Sentence(message, run.strip()))
                run = ""
            run += sentence
        if run.strip():
            found.append(Sentence(message, run.strip()))
    return found


def _split(text: str) -> list[str]:
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    return [text[start:end] for start, end in pairwise((0, *ends, len(text)))]


def _asks(text: str) -> bool:
    return text.rstrip().endswith(_QUESTION_MARKS)


def schema(known_ids: Sequence[str]) -> str:
    """Return the answer's JSON Schema. Only the memories that the model is shown can be changed."""

    def form(verdicts: list[str], **fields: dict[str, Any]) -> dict[str, Any]:
        return _object(sentence={"type": "integer"}, verdict=_TEXT | {"enum": verdicts}, **fields)

    wording, id = {"text": _TEXT, "topics": _TEXT, "reason": _TEXT}, _TEXT | {"enum": [*known_ids]}
    forms = [form(_NOT_KEPT), form(["fact", "rule"], **wording)]
    if known_ids:
        forms.append(form(["change"], old=_TEXT, id=id, **wording))
        forms.append(form(["forget"], old=_TEXT, id=id, reason=_TEXT))
    return json.dumps(_object(verdicts={"type": "array", "items": {"anyOf": forms}}))


def _object(**fields: dict[str, Any]) -> dict[str, Any]:
    closed = {"required": [*fields], "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


def read_proposals(
    answer: str, sentences: Sequence[Sentence], known: Mapping[str, str]
) -> list[MemoryProposal | None]:
    """Return the changes that a model's answer proposes, with None for each that is malformed.

    `known` has the id of each memory that it was shown, by its text.
    """
    try:
        # Servers that ignore the schema may put a code fence or a remark around the JSON.
        parsed, _ = json.JSONDecoder().raw_decode(answer, answer.index("{"))
        items = list(clean_json(parsed)["verdicts"])[:MAX_VERDICTS]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UnreadableAnswer from None
    proposals: list[MemoryProposal | None] = []
    for item in items:
        try:
            given = {name: value for name, value in dict(item).items() if value is not None}
            verdict = msgspec.convert(given, _Verdict, strict=False)
        except (ValueError, TypeError):
            proposals.append(None)
            continue
        verdict.id = _target(verdict, known)
        if verdict.verdict in _KINDS or verdict.verdict in _ACTIONS:
            proposals.append(_proposal(verdict, sentences))
        elif verdict.verdict not in _NOT_KEPT:
            proposals.append(None)
    return proposals


def _target(verdict: _Verdict, known: Mapping[str, str]) -> str:
    """Return the id of the memory that a verdict means, or "" if its text and its id disagree.

    A small model picks the right text more often than the right id, so an exact text decides.
    """
    if verdict.old in known:
        return known[verdict.old]
    named = own_terms(verdict.old) - own_terms(verdict.id)
    for text, id in known.items():
        if id == verdict.id and named and not named & own_terms(text):
            return ""
    return verdict.id


def _proposal(verdict: _Verdict, sentences: Sequence[Sentence]) -> MemoryProposal:
    is_there = 0 < verdict.sentence <= len(sentences)
    message, sentence = sentences[verdict.sentence - 1] if is_there else (None, "")
    return MemoryProposal(
        quote=_supporting_words(_best_sentence(sentence, verdict), verdict.text),
        action=_ACTIONS.get(verdict.verdict, "add"),
        id=verdict.id,
        kind=_KINDS.get(verdict.verdict),
        text=verdict.text,
        reason=verdict.reason,
        topics=verdict.topics if isinstance(verdict.topics, str) else ", ".join(verdict.topics),
        seq=message.seq if message else 0,
    )


def _best_sentence(run: str, verdict: _Verdict) -> str:
    """Return the one sentence of a numbered `run` that the verdict rests on.

    If its words do not tell, that is the first with no digit, since a number may be a secret.
    """
    hints = [own_terms(hint) for hint in (verdict.quote, verdict.text, verdict.old)]

    def fit(sentence: str) -> tuple[int, ...]:
        terms, has_digit = own_terms(sentence), any(map(str.isdigit, sentence))
        return *(len(terms & hint) for hint in hints), bool(terms), not has_digit

    return max(_split(run), key=fit).strip()


def _supporting_words(sentence: str, text: str) -> str:
    """Return the clauses of `sentence` that `text` draws on, or all of it if none stands out.

    The rest stays out of the receipt, since it may be about something else, or hold a secret.
    """
    gaps = [*_CLAUSE_END.finditer(sentence)]
    starts, stops = [0, *(gap.end() for gap in gaps)], [*(gap.start() for gap in gaps), None]
    clauses = [significant_terms(sentence[a:b]) for a, b in zip(starts, stops, strict=True)]
    missing, used = own_terms(text), []
    while shared := max((missing & clause for clause in clauses), key=len):
        used.append(next(at for at, clause in enumerate(clauses) if shared <= clause))
        missing -= shared
    return sentence[starts[min(used)] : stops[max(used)]] if used else sentence
