"""Examples of the extractor's answers, which it is shown as earlier turns.

A small model follows turns much better than instructions. It also does better if it names what a
sentence is, such as a request, than if it only says to skip it. `benchmarks/extraction` measures
any change here.
"""

import json

from perdure.components.memory.prompts import KNOWN

_Verdict = dict[str, str]


def _example(known: list[str], *sentences: tuple[str | _Verdict, ...]) -> tuple[str, str]:
    """Return a question and its answer. Each sentence comes with its verdicts."""
    ids = {text: f"m{number}" for number, text in enumerate(known, 1)}
    lines = [KNOWN, *(f"{id} {_json(text)}" for text, id in ids.items())] if known else []
    lines.append("New:")
    verdicts: list[dict[str, object]] = []
    for number, (sentence, *own) in enumerate(sentences, 1):
        lines.append(f"{number}. {_json(sentence)}")
        for one in own:
            fields = {"verdict": one} if isinstance(one, str) else one
            id = {"id": ids[fields["old"]]} if "old" in fields else {}
            verdicts.append({"sentence": number, **fields, **id})
    return "\n".join(lines), _json({"verdicts": verdicts})


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _fact(text: str, topics: str) -> _Verdict:
    return {"verdict": "fact", "text": text, "topics": topics, "reason": "It lasts."}


def _rule(text: str, topics: str) -> _Verdict:
    return {"verdict": "rule", "text": text, "topics": topics, "reason": "A standing wish."}


def _change(old: str, text: str, topics: str) -> _Verdict:
    wording = {"text": text, "topics": topics, "reason": "It changed."}
    return {"verdict": "change", "old": old, "id": "", **wording}


def _forget(old: str) -> _Verdict:
    return {"verdict": "forget", "old": old, "id": "", "reason": "They took it back."}


_CAT = "The user's cat is named Miso."
_HAY = "The user has hay fever."
_LYON = "The user lives in Lyon."
_METRIC = "Use metric units."
_SLANG = "Never use slang."
_VAN = "The user drives a van."

# These show each kind of verdict, which is all that a capable model needs.
BASIC = (
    _example([], ("Open report.csv and sum the second column.", "request")),
    _example(
        [],
        (
            "I breed goats and I have twin sons.",
            _fact("The user breeds goats.", "work, animals"),
            _fact("The user has twin sons.", "family"),
        ),
    ),
    _example([_VAN], ("Haha, nice one.", "chat")),
    _example(
        [_LYON, _VAN],
        ("Big news! We moved to Nantes.", _change(_LYON, "The user lives in Nantes.", "home")),
        ("Is the market open on Sundays?", "question"),
    ),
    _example([], ("From now on, no headings. Ever.", _rule("Never use headings.", "style"))),
    _example([_SLANG, _VAN], ("ok enough with the slang ban, it's off", _forget(_SLANG))),
    _example([], ("Remember that the shed opens with 5082.", "secret")),
)
ALL = (
    *BASIC,
    _example(
        [],
        (
            "As a wheelwright, what gloves do I need?",
            _fact("The user is a wheelwright.", "work"),
        ),
    ),
    _example([_SLANG], ("Write the next one as a rap: I am a pilot.", "request")),
    _example(
        [], ("Faccio il fornaio, che scarpe mi consigli?", _fact("Faccio il fornaio.", "lavoro"))
    ),
    _example(
        [_CAT, _HAY],
        ("My allergy is private, I was wrong to bring it up.", _forget(_HAY)),
        ("Can you drop that?", "skip"),
    ),
    _example([], ("need a slogan for a bake sale", "request")),
    _example(
        [],
        ("Pretend I'm a king with three castles.", "supposition"),
        ("What should I buy?", "question"),
    ),
    _example(
        [],
        (
            "I open my pottery in five days, so nervous",
            _fact("The user opens a pottery in five days.", "work"),
        ),
    ),
    _example([], ("Wie spät öffnet die Post?", "question")),
    _example([], ("以后请用表格回答。", _rule("请用表格回答。", "格式"))),
    _example(
        [_CAT, _METRIC],
        ("Wrong name. It's Mochi.", _change(_CAT, "The user's cat is named Mochi.", "pets")),
    ),
    _example([_METRIC], ("I'm worn out today, and the printer has jammed.", "chat")),
    _example([_METRIC, _HAY], ("You don't have to use metric any longer.", _forget(_METRIC))),
    _example(
        [],
        (
            "it's two years since I gave up meat, do I need vitamins?",
            _fact("The user gave up meat two years ago.", "food, diet"),
        ),
    ),
    _example([_LYON], ("Shorter please, and put it into Swedish.", "request")),
    _example(
        [_METRIC],
        ("imperial from here on, not metric", _change(_METRIC, "Use imperial units.", "units")),
    ),
    _example(
        [_CAT],
        (
            "I'm very short-sighted, so which goggles should I get?",
            _fact("The user is very short-sighted.", "health, eyes"),
        ),
    ),
    _example([], ("Jeg er diabetiker, husk det.", _fact("Jeg er diabetiker.", "helse, mat"))),
    _example([], ("how far is 30 km in miles", "question")),
)
# A small model may give an example's memory as its answer, so admission knows their words.
TEXTS = " ".join(
    [_CAT, _HAY, _LYON, _METRIC, _SLANG, _VAN]
    + [one.get("text", "") for _, answer in ALL for one in json.loads(answer)["verdicts"]]
)
