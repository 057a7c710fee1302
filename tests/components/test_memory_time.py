"""A memory knows when it was said and when it ends, in its user's time zone."""

from datetime import UTC, date, datetime

import pytest
from kit.memories import texts

from perdure import InputError, TurnContext
from perdure.components import Memory
from perdure.system import dates
from perdure.system.clock import now_ms
from perdure.testing import Call, Remember, ScriptedModel, skip_time

THURSDAY = date(2026, 12, 31)


def at(text):
    """Set Perdure's clock to a time in UTC."""
    return skip_time(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() - now_ms() / 1000)


@pytest.mark.parametrize(
    ("said", "dated", "last"),
    [
        ("In Rome until Friday.", "In Rome until 2027-01-01.", "2027-01-01"),
        ("Away for the next two weeks.", "Away until 2027-01-14.", "2027-01-14"),
        ("Off until 5 January", "Off until 2027-01-05", "2027-01-05"),
        ("Away until next week", "Away until the week of 2027-01-04", "2027-01-10"),
        ("Tomorrow I emigrate.", "On 2027-01-01 I emigrate.", None),
        ("Quit three years ago.", "Quit in 2023.", None),
        ("Retires two years from today.", "Retires in 2028.", None),
        ("Runs three times a week from now on.", "Runs three times a week from now on.", None),
        ("Retires a year from now.", "Retires in 2027.", None),
        ("Takes one pill a day from now.", "Takes one pill a day from now.", None),
        ("Works 4 days from now on.", "Works 4 days from now on.", None),
        ("Retires twenty-two years from now.", "Retires twenty-two years from now.", None),
        ("Quit 1.5 years ago.", "Quit 1.5 years ago.", None),
        ("Quit half a year ago.", "Quit half a year ago.", None),
        ("Starts next month.", "Starts in January 2027.", None),
        ("Moved last March.", "Moved in March 2026.", None),
        ("Ill since Tuesday.", "Ill since 2026-12-29.", None),
        ("En Roma hasta el 2027-01-05.", None, "2027-01-05"),
        ("Lived there until March 2019.", None, None),
        ("It is her last year at school.", None, None),
        ("Plays on Friday.", None, None),
        ("User is moving in two weeks.", "User is moving on 2027-01-14.", None),
        ("User has an exam in 3 days.", "User has an exam on 2027-01-03.", None),
        ("User has not smoked in 3 years.", None, None),
        ("User can read a book in a day.", None, None),
        ("User lived in Rome until March.", None, None),
        ("User is booked until March.", "User is booked until March 2027.", "2027-03-31"),
        ("User writes for USA Today.", None, None),
        ("Out ton\u0131ght.", None, None),
        ("Works Monday through Friday.", None, None),
        ("May was born on 3 May.", None, None),
        ("Away until 31 February.", None, None),
    ],
)
def test_code_works_out_a_date_and_leaves_what_is_ambiguous(said, dated, last):
    assert (text := dates.with_dates(said, THURSDAY)) == (dated or said)
    assert dates.last_day(text, THURSDAY) == (last and date.fromisoformat(last))


def test_a_memory_is_dated_in_its_users_zone_and_stops_being_delivered_at_its_end(make, db):
    def zone(turn: TurnContext) -> str:
        return turn.timezone

    side = [Remember("Is in Rome until tomorrow."), *[[]] * 3]
    model = ScriptedModel([Call("zone"), *["ok"] * 4], side=side)
    agent = make(model, tools=[zone], components=[Memory()])

    def told(thread):
        agent.run_sync("Where am I?", thread=thread)
        return "Is in Rome" in next(r for r in reversed(model.requests) if not r.purpose).text

    with at("2041-03-01T20:00"):  # which is 2 March in Auckland
        agent.run_sync("I am in Rome until tomorrow.", timezone="pacific/auckland")
        assert model.requests[1].messages[-1]["content"] == "Pacific/Auckland"
        (memory,) = db.memories()
        assert memory.text == "Is in Rome until 2041-03-03."
        assert memory.until == datetime(2041, 3, 3, 11, tzinfo=UTC)
    with at("2041-03-03T10:50"):
        assert told("t")
    with at("2041-03-03T11:10"):
        assert not told("t") and not told("new")
        assert db.memories() == db.search_memories("Rome") == [] and db.memory_prompt() == ""
        assert [m.status for m in db.memories(which="all")] == ["ended"]
        assert [m.id for m in db.search_memories("Rome", as_of="2041-03-02")] == [memory.id]
    with pytest.raises(InputError, match="Europe/Oslo"):
        agent.run_sync("Hi", timezone="Oslo")


def test_a_search_understands_yesterday_and_what_was_true_then(make, db):
    def said(text, when, change):
        message = {"role": "user", "content": text, "at": when}
        db.remember([message], model=ScriptedModel([], side=[change]))

    said("I live in Oslo.", "2040-01-10T09:00:00Z", Remember("Lives in Oslo."))
    moved = Remember("Lives in Bergen.", replaces="Lives in Oslo.")
    said("I live in Bergen now.", "2040-06-01T09:00:00Z", moved)
    said("I got a kayak.", "2040-08-31T23:30:00Z", Remember("Has a kayak."))

    def found(query, **options):
        return [memory.text for memory in db.search_memories(query, **options)]

    with at("2040-09-02T12:00"):
        assert found("where do I live") == ["Lives in Bergen."]
        assert found("where did I live last March")[0] == "Lives in Oslo."
        assert found("live", as_of="last March") == ["Lives in Oslo."]
        assert [m.text for m in db.memories(as_of=date(2040, 7, 1))] == ["Lives in Bergen."]
        assert found("what did I say yesterday", timezone="Europe/Oslo") == ["Has a kayak."]
        assert found("what did I say yesterday", timezone="UTC") == []
        assert db.search("yesterday", timezone="Europe/Oslo")[0].text == "I got a kayak."
        assert db.search("live last January")[0].text == "I live in Oslo."
        call = Call("memory_search", {"query": "lives", "as_of": "March 2040"})
        make(model := ScriptedModel([call, "ok"]), components=[Memory()]).run_sync("Where?")
        result = model.requests[1].messages[-1]["content"]
        assert "since replaced): Lives in Oslo." in result and "Lives in Bergen" not in result
        with pytest.raises(InputError, match="last March"):
            found("live", as_of="whenever")


def test_a_rule_keeps_its_today(make, store):
    rule = Remember("Start with what is due today.", kind="rule")
    make(ScriptedModel(["ok"], side=[rule]), components=[Memory()]).run_sync(rule.text)
    assert texts(store) == [rule.text]
