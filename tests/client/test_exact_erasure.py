"""What a deletion or an erasure takes, and what it leaves."""

import asyncio

import pytest
from kit.memories import extractor, texts
from kit.stores import objects, traces

import perdure
from perdure import Attachment, Conflict, NotFound
from perdure.components import SQL, Files, Memory, Stories
from perdure.project.usage import report
from perdure.runtime import blocking
from perdure.testing import Call, ScriptedModel

CSV = b"region,total\nzqnorth,471109\n"
TABLE = '```table\n{"result": "r1"}\n```'
REPORT = f"# Sales\n\nThe zqnorth region sold 471109 [r1].\n\n{TABLE}\n\nStock is zqsteady [r2]."


@pytest.fixture
def say(make):
    """Send a message as ada, to which the model gives these replies."""

    def say(text, *replies, thread="t", **options):
        model = ScriptedModel([*replies] or ["ok"], side=extractor)
        agent = make(model, components=[Memory(), Files(), Stories(), SQL()])
        agent.run_sync(text, thread=thread, user="ada", **options)
        return agent, model

    return say


def kinds(receipt):
    return [
        (item.kind, item.name) for item in receipt.items if item.kind not in ("copies", "records")
    ]


def said(db, thread):
    return [message.text for message in db.history(thread, user="ada")]


def analyse(db, say):
    db.upload(CSV, name="sales.csv", user="ada")
    db.upload(b"n\n1\n", name="stock.csv", user="ada")
    queries = [Call("run_sql", {"sql": f"select * from {name}"}) for name in ("sales", "stock")]
    return say("report", *queries, Call("write_story", {"name": "sales", "text": REPORT}), "done")


def test_erasing_a_file_blanks_its_figures_and_keeps_the_story_the_edits_and_the_link(
    db, say, store
):
    analyse(db, say)
    edited = REPORT.replace("[r1].", "[r1], zqwow.") + "\n\nMy own zqnote."
    db.write_story("sales", edited, version=1, user="ada")
    db.publish_story("sales", user="ada")
    link = db.share_story("sales", user="ada").link
    receipt = db.forget(user="ada", path="sales.csv")
    assert kinds(receipt) == [
        ("file", "sales.csv"),
        ("story_passages", "sales"),
        ("result", "r1"),
        ("call", "t"),
    ]
    story = db.story("sales", published=True, user="ada")
    blanked = "# Sales\n\n[erased], zqwow [erased]\n\n[erased]"
    kept = f"{blanked}\n\nStock is zqsteady [r2].\n\nMy own zqnote."
    assert (story.text, story.link) == (kept, link)
    assert traces(store, "zqnorth", "471109") == [] and "zqnote" in db.story_html(
        "sales", user="ada"
    )
    assert db.write_story("sales", kept + " More.", version=2, user="ada").version == 3
    _, model = say("go on")
    assert "My own zqnote. More." in model.requests[0].text


def test_deleting_a_file_leaves_what_was_made_from_it(db, say, store):
    analyse(db, say)
    assert kinds(db.delete_file("sales.csv", user="ada")) == [("file", "sales.csv")]
    assert CSV not in objects(store).values() and db.story("sales", user="ada").text == REPORT
    assert db.result("r1", user="ada").rows


@pytest.mark.parametrize("typed", [True, False])
def test_erasing_a_thread_takes_its_story_unless_the_user_has_typed_in_it(db, say, store, typed):
    analyse(db, say)
    if typed:
        db.write_story("sales", f"My own zqnote.\n\n{REPORT}", version=1, user="ada")
    db.forget(user="ada", thread="t")
    left = [story.text for story in db.stories(user="ada")]
    assert left == ["My own zqnote.\n\n# Sales\n\n[erased]"] * typed
    assert traces(store, "zqsteady") == [] and len(db.files(user="ada")) == 2


def test_a_memory_takes_its_own_call_and_not_what_sibling_calls_made(db, say, store):
    calls = [
        Call("memory_save", {"quote": "I work at Zqacme", "text": "Works at Zqacme."}),
        Call("write_story", {"name": "plan", "text": "A zqstory."}),
        Call("write_file", {"path": "a.md", "text": "A zqfile."}),
    ]
    say("I work at Zqacme", calls, "Noted that you work at Zqacme.")
    say("Where?", "You work at Zqacme.", thread="other")
    say("And the weather?", "Rain.", thread="other")
    (memory,) = db.memories(user="ada")
    preview = db.forget(user="ada", memory=memory.id, dry_run=True)
    assert sorted(kinds(preview)) == [
        ("call", "t"),
        ("memory", memory.id),
        ("message", "t"),
        ("reply", "other"),
        ("reply", "t"),
    ]
    assert 'a reply in the thread other: "You work at Zqacme."' in map(str, preview.items)
    receipt = db.forget(user="ada", memory=memory.id, confirm=preview.confirmation)
    assert "zqacme" not in repr(receipt).lower() and traces(store, "zqacme") == []
    assert db.read_file("a.md", user="ada") == "A zqfile."
    assert db.story("plan", user="ada").text == "A zqstory."
    assert said(db, "other") == ["Where?", "[erased]", "And the weather?", "Rain."]
    assert "A zqfile." in str(say("go on")[1].requests[0].body)


def test_a_request_that_listed_an_erased_memory_is_not_reported_as_changed(db, say):
    def answer(request):  # the memory comes too late for this turn, and only the extractor sees it
        db.add_memory("Works at Zqacme.", user="ada")
        return "ok"

    say("It rains.", lambda request: asyncio.to_thread(answer, request))
    db.forget(user="ada", memory=db.memories(user="ada")[0].id)
    assert db.verify().faults == []


def test_a_reply_that_was_never_given_the_memory_stays(db, say):
    say("Who?", "Someone who works at Zqacme.")
    memory = db.add_memory("Works at Zqacme, as employee E-4711.", user="ada")
    say("And I?", "Your number is e-4711."), say("Thanks", "Work is good.")
    db.forget(user="ada", memory=memory.id)
    assert said(db, "t")[1::2] == ["Someone who works at Zqacme.", "[erased]", "Work is good."]


@pytest.mark.parametrize("verb", ["forget", "delete_file"])
def test_a_file_takes_its_attachment_in_every_fork_and_spares_the_other(db, say, store, verb):
    files = [Attachment(b"zqfirst", name="a.txt"), Attachment(b"zqsecond", name="b.txt")]
    agent, _ = say("zqlook", attachments=files, message_id="m")
    agent.thread("t", "ada").fork_sync(thread="between").fork_sync(thread="fork")
    db.delete_thread("between", user="ada")
    receipt = getattr(db, verb)(path="a.txt", user="ada")
    assert sorted(kinds(receipt)) == [
        ("attachment", "fork"),
        ("attachment", "t"),
        ("file", "a.txt"),
    ]
    assert list(objects(store).values()) == [b"zqsecond"]
    assert verb == "delete_file" or traces(store, "zqfirst", "a.txt") == []
    for thread in ("t", "fork"):
        request = say("again", thread=thread)[1].requests[0].text
        assert "zqlook" in request and "zqsecond" in request


def test_erasing_a_file_takes_the_call_that_wrote_it(db, say, store):
    calls = [
        Call("write_file", {"path": f"{name}.md", "text": f"zq{name}"})
        for name in ("first", "second")
    ]
    say("write", calls, "done")
    assert kinds(db.forget(user="ada", path="first.md")) == [("file", "first.md"), ("call", "t")]
    assert traces(store, "zqfirst") == [] and "zqsecond" in str(say("go on")[1].requests[0].body)


def test_what_was_made_from_a_deleted_thread_stands_and_a_later_erasure_reaches_it(db, say, store):
    agent, _ = say("zqorigin")
    agent.thread("t", "ada").fork_sync(thread="between")
    say("note tea.", Call("write_file", {"path": "a.md", "text": "kept"}), "ok", thread="between")
    agent.thread("between", "ada").fork_sync(thread="last")
    say("zqonly", thread="between")
    before = said(db, "last")
    assert kinds(db.delete_thread("between", user="ada")) == [("thread", "between")]
    assert traces(store, "zqonly") == [] and said(db, "last") == before
    assert texts(store, "ada") == ["Has tea."] and db.read_file("a.md", user="ada") == "kept"
    with pytest.raises(NotFound):
        db.history("between", user="ada")
    assert db.forget(user="ada", thread="t").changed_threads == ("last",)
    assert traces(store, "zqorigin") == [] and said(db, "last")[2] == "note tea."
    db.forget(user="ada")
    assert not db.verify().faults


def test_nothing_is_removed_if_more_has_appeared_since_the_preview(db, say):
    say("hello")
    previews = [
        remove("t", dry_run=True)
        for remove in (
            lambda t, **o: db.delete_thread(t, user="ada", **o),
            lambda t, **o: db.forget(user="ada", thread=t, **o),
        )
    ]
    with pytest.raises(Conflict, match="new preview"):
        db.forget(user="ada", thread="t", confirm=previews[0].confirmation)
    say("note tea.")
    with pytest.raises(Conflict, match="new preview"):
        db.forget(user="ada", thread="t", confirm=previews[1].confirmation)
    assert len(said(db, "t")) == 4 and db.memories(user="ada")


def test_spending_survives_as_totals_with_no_name(db, say, store):
    def requests():
        usage = blocking.wait(report.read_usage(db._store, report.period(2, None, None)))
        return {row.user: row.requests for row in report.grouped(usage, ["user"])}

    say("note tea."), say("hello", thread="other")
    before = requests()
    db.delete_thread("t", user="ada")
    assert requests() == before and before["ada"] >= 3
    db.forget(user="ada")
    assert requests() == {"(erased)": before["ada"]}


async def test_a_reply_that_is_under_way_cannot_bring_an_erased_memory_back(make, store):
    asked, go = asyncio.Event(), asyncio.Event()

    async def reply(request):
        if "zqtea" not in request.text:
            return "I do not know."
        asked.set()
        await go.wait()
        return "You like zqtea."

    async with perdure.open(store) as db:
        memory = await db.add_memory("Likes zqtea.")
        agent = make(ScriptedModel(reply, side=extractor), components=[Memory()])
        running = asyncio.ensure_future(agent.run("What do I like?"))
        await asked.wait()
        await db.forget(user="local", memory=memory.id)
        go.set()
        assert (await running).output == "I do not know." and traces(store, "zqtea") == []


def test_erasing_a_memory_that_only_an_extractor_was_shown_leaves_a_sound_store(make, store):
    def jot() -> str:
        with perdure.open(store) as db:
            return db.add_memory("Likes zqkayak trips.").id

    model = ScriptedModel([Call("jot"), "Noted."], side=extractor)
    make(model, tools=[jot], components=[Memory()]).run_sync("Please note trips.")
    assert "zqkayak" in model.requests[-1].text
    with perdure.open(store) as db:
        db.forget(user="local", memory=next(m.id for m in db.memories() if "zqkayak" in m.text))
        assert db.verify().faults == []
