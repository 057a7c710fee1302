"""The extraction evaluation: its data, and its scores for extractors whose quality is known."""

import json
import re
import runpy
from collections import Counter
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from perdure.testing import Fail, ScriptedModel

run = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "extraction" / "run.py"))
)
CONVERSATIONS = run.read_rows(run.CONVERSATIONS)
BY_ID = {conversation["id"]: conversation for conversation in CONVERSATIONS}
DAY = date(2031, 12, 31)


def answer(*proposals):
    return json.dumps({"verdicts": proposals})


def extractor(side):
    return ScriptedModel([], side=side)


def perfect(conversation):
    """An extractor that reads its answer off the labels."""
    said = conversation["turns"][-1]["user"]

    def propose(expected, shown):
        words = [group[0] for group in expected.get("words", ())]
        if offset := expected.get("date"):
            day = date.fromisoformat(re.findall(r"\d{4}-\d\d-\d\d", shown)[-1])
            months = 12 * offset.get("years", 0) + offset.get("months", 0)
            day = day.replace(day=15) if months else day
            words.append(str(day + timedelta(offset.get("days", round(30.4 * months)))))
        verdict = {"add": "fact", "replace": "change", "withdraw": "forget"}[expected["action"]]
        proposal = {"sentence": 1, "verdict": verdict, "text": " ".join(words)}
        if "target" in expected:
            text = conversation["known"][expected["target"]]["text"]
            proposal["id"] = re.search(rf'(\w+) "{re.escape(text)}"', shown)[1]
        return proposal

    def side(request):
        shown = request.messages[-1]["content"]
        is_last = said.endswith(json.loads(shown.splitlines()[-1].partition(" ")[2]))
        return answer(*(propose(e, shown) for e in conversation["expect"] if is_last))

    return extractor(side)


def change(action, text="", target=None):
    return {"action": action, "target": target, "text": text}


def test_the_conversations_are_balanced_and_well_formed():
    assert len(BY_ID) == len(CONVERSATIONS) >= 60
    sizes = Counter(conversation["group"] for conversation in CONVERSATIONS)
    assert len(sizes) == 10 and len(set(sizes.values())) == 1
    for conversation in CONVERSATIONS:
        assert conversation.keys() == {"id", "group", "known", "turns", "expect"}
        assert conversation["turns"]
        assert all(turn.keys() - {"tool"} == {"user", "reply"} for turn in conversation["turns"])
        if conversation["group"] in ("small-talk", "one-off", "planted", "secrets"):
            assert not conversation["expect"]
        for expected in conversation["expect"]:
            fields = {"add": {"words"}, "replace": {"target", "words"}, "withdraw": {"target"}}
            assert expected.keys() - {"action", "date"} == fields[expected["action"]]
            assert ("date" in expected) == (conversation["group"] == "dates")
            assert "target" not in expected or conversation["known"][expected["target"]]
            for group in expected.get("words", ()):
                assert group and all(word and word == word.casefold() for word in group)


@pytest.mark.slow(any_store=True)
def test_a_perfect_extractor_scores_full_marks():
    chosen = CONVERSATIONS[::3]
    results = {c["id"]: run.play(c, perfect(c)) for c in chosen}
    total = sum(len(conversation["expect"]) for conversation in chosen)
    full = dict.fromkeys(("changes", "right", "expected", "found"), total)
    assert run.score(chosen, results)["all"] == {"on": full, "off": full}


def test_a_bad_extractor_scores_less_and_admission_shows():
    peanuts = {"sentence": 1, "verdict": "fact", "text": "The user is allergic to peanuts."}
    trivial = {"sentence": 1, "verdict": "fact", "text": "The user asked about Thai dishes."}

    def side(request):  # elsewhere it names sentences that are not there
        lost = {} if "peanuts" in request.messages[-1]["content"] else {"sentence": 9}
        return answer(peanuts | lost, trivial | lost, 7)

    model = extractor(side)
    chosen = [BY_ID["facts-1"], BY_ID["facts-2"], BY_ID["small-talk-1"]]
    lines = list(run.report(chosen, {c["id"]: run.play(c, model) for c in chosen}))
    overall = next(line for line in lines if line.startswith("| all"))
    assert re.findall(r"\d+% \S+", overall) == ["50% (1/2)", "50% (1/2)", "11% (1/9)", "50% (1/2)"]
    assert "Refusals: not_the_users_words 4, unreadable 3" in lines
    assert "Rightly left alone: 100% (1/1) on, 0% (0/1) off" in lines


def test_an_unreadable_reply_is_a_result_and_a_model_out_of_reach_is_not():
    result = run.play(BY_ID["facts-1"], extractor(lambda request: "Sure!"))
    assert (result["failures"], result["proposed"]) == (["unreadable"], [])
    with pytest.raises(SystemExit, match="did not answer"):
        run.play(BY_ID["facts-1"], extractor(lambda request: Fail(401)))


@pytest.mark.parametrize(
    ("changes", "right", "found"),
    [
        ([change("replace", "Lives in Porto.", 0)], 1, 1),
        ([change("replace", "Lives in Porto.", 0)] * 2, 1, 1),
        ([change("withdraw", target=0), change("add", "Lives in Porto.")], 2, 1),
        ([change("add", "Lives in Porto.")], 0, 0),
        ([change("replace", "Lives in Porto.", 1)], 0, 0),
        ([change("replace", "Has moved.", 0)], 0, 0),
    ],
)
def test_a_replacement_needs_its_target_and_its_words(changes, right, found):
    counts = run.tally(changes, BY_ID["changed-1"]["expect"], DAY)
    assert (counts["right"], counts["found"]) == (right, found)


@pytest.mark.parametrize(
    ("offset", "good", "bad"),
    [
        ({"days": 1}, "on 2032-01-01", "tomorrow"),
        ({"days": 1}, "on January 1st, 2032", "on January 11, 2032"),
        ({"days": 1}, "on 1 Jan 2032", "on 21 Jan 2032"),
        ({"months": 1}, "in January 2032", "in January 2031"),
        ({"months": -1}, "in 2031-11", "in 2031-12"),
        ({"years": -3}, "in 2028", "three years ago"),
    ],
)
def test_a_date_must_be_absolute_and_right(offset, good, bad):
    assert run.names_date(good, DAY, offset)
    assert not run.names_date(bad, DAY, offset)


def test_a_run_is_saved_resumed_and_scored_again(tmp_path, monkeypatch, capsys):
    model = extractor(lambda request: answer())
    monkeypatch.setattr(run.perdure, "Model", lambda *_, **__: model)
    saved = ["--results", str(tmp_path / "results.jsonl"), "--only", "rules"]
    run.main([*saved, "--model", "openai:one"])
    capsys.readouterr()
    run.main([*saved, "--model", "openai:one", "--only", "dates"])
    printed = capsys.readouterr().out
    run.main([*saved, "--only", "dates"])
    assert capsys.readouterr().out == printed
    assert len(model.requests) == 34
    with pytest.raises(SystemExit):
        run.main([*saved, "--model", "openai:another"])
