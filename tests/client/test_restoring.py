"""An export restores: memories, files, results and stories move between stores."""

import asyncio
import base64
import contextlib
import dataclasses
import json
import lzma
import os
import re
import shutil
import tracemalloc
from pathlib import Path

import pytest
from kit.documents import obedient, use
from kit.memories import extractor
from kit.mover import furnish

import perdure
from perdure import InputError, NotFound
from perdure.client.store import AsyncStore
from perdure.client.transfer.importer import Imported
from perdure.components import SQL, Files, Memory
from perdure.runtime import blocking
from perdure.testing import ScriptedModel

RELEASED = Path(__file__).parents[1] / "released" / "export-0.1.0.jsonl.xz"
THINGS = {"memories": 5, "files": 5, "stories": 1, "results": 3}


@pytest.fixture(scope="module")
def old_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    furnish(folder / "perdure.db")
    return folder


@pytest.fixture
def old(old_folder, tmp_path):
    """A copy of the store that the user comes from."""
    with perdure.open(shutil.copytree(old_folder, tmp_path / "old") / "perdure.db") as opened:
        yield opened


def exported(db, kind="full"):
    if kind == "released":
        return [json.loads(line) for line in lzma.open(RELEASED)]
    view = (
        AsyncStore(db._store, "ada", end_user=True) if kind == "download" else AsyncStore(db._store)
    )
    return json.loads(json.dumps([*blocking.iterate(view.export(user="ada"))]))


def belongings(db, user="ada"):
    files = [v for file in db.files(user=user) for v in db.file_versions(file.path, user=user)]
    stories = [
        v for story in db.stories(user=user) for v in db.story_versions(story.name, user=user)
    ]
    return {
        "memories": [
            (memory, db.why(memory.id, user=user).history)
            for memory in db.memories(user=user, which="all")
        ],
        "files": [(v, db.read_bytes(v.path, version=v.version, user=user)) for v in files],
        "stories": [dataclasses.replace(version, link=None) for version in stories],
        "results": [db.result(f"r{n}", user=user) for n in (1, 2, 3)],
        "messages": sorted(map(json.dumps, db.export_messages(user=user))),
    }


def remains(db):
    """Return where each marked word can still be read."""
    texts = {m.text: m.text for m in db.memories(user="ada", which="all")}
    texts |= {f.path: db.read_file(f.path, user="ada") for f in db.files(user="ada")}
    texts |= {f"stories/{s.name}": s.text for s in db.stories(user="ada")}
    for id in ("r1", "r2", "r3"):
        with contextlib.suppress(NotFound):
            texts[id] = str(db.result(id, user="ada").rows)
    for thread in db.threads(user="ada"):
        for number, m in enumerate(db.history(thread.id, user="ada")):
            texts[f"{thread.id} {number}"] = f"{m.text} {m.calls} {m.attachments}"
    marks = r"zq\w+|7731|\w+\.(?:csv|txt)"
    return {(place, word) for place, text in texts.items() for word in re.findall(marks, text)}


def things(imported):
    return {name: getattr(imported, name) for name in THINGS}


@pytest.mark.parametrize("kind", ["full", "download"])
def test_everything_comes_back_but_the_share_link_and_only_once(old, db, kind):
    rows = exported(old, kind)
    first = db.import_messages(rows, user="eve")
    assert things(first) == THINGS
    assert belongings(db, "eve") == belongings(old)
    assert old.story("sales", user="ada").link and not db.story("sales", user="eve").link
    nothing = Imported(first.threads, 0, first.added)
    assert db.import_messages(rows, user="eve") == nothing
    assert old.import_messages(db.export(user="eve"), user="ada") == nothing
    assert db.memories(user="ada") == db.threads(user="ada") == []


@pytest.mark.parametrize("kind", ["full", "download", "released"])
def test_erasing_in_the_new_store_reaches_what_it_did_in_the_old_one(old, db, kind):
    assert things(db.import_messages(exported(old, kind), user="ada")) == THINGS
    for named in ("sales.csv", "left.md", "plain.txt", "Has zqboat.", "Has zqrome."):
        before = remains(old)
        for each in (old, db):
            ids = {memory.text: memory.id for memory in each.memories(user="ada")}
            each.forget(user="ada", **{"memory": ids[named]} if named in ids else {"path": named})
        assert remains(db) == remains(old) < before, named
    assert {"zqright", "zqtyped", "zqkept"} <= {word for _, word in remains(db)}


@pytest.mark.parametrize("kind", ["full", "download"])
def test_an_export_with_erased_parts_and_kept_spending_imports(old, db, kind):
    old.forget(user="ada", path="sales.csv")
    old.forget(user="ada", path="left.md")
    old.delete_thread("asks", user="ada")
    rows = exported(old, kind)
    assert db.import_messages(rows, user="ada").results == 1
    assert remains(db) == remains(old)
    assert db.history("data", user="ada")[0].attachments == ("kept.txt", "[erased]")
    assert db.result("r3", user="ada").rows == [(1,)]
    for each in (old, db):
        again = each.import_messages(rows, user="ada")
        assert again == Imported(again.threads, 0, again.skipped)


def test_a_reply_after_an_edit_is_still_erased_with_the_memory_that_it_repeats(old, db):
    agent = perdure.Agent(
        ScriptedModel(["ok", "A zqboat."], side=extractor),
        components=[Memory()],
        store=old._store.location,
    )
    agent.run_sync("Hello", thread="edited", user="ada", message_id="m")
    agent.thread("edited", "ada").edit_sync("m", "What is mine?")
    db.import_messages(exported(old), user="ada")
    (boat,) = [memory for memory in db.memories(user="ada") if "zqboat" in memory.text]
    db.forget(user="ada", memory=boat.id)
    assert [m.text for m in db.history("edited", user="ada")] == ["What is mine?", "[erased]"]


def test_names_and_ids_that_are_taken_give_way_and_nothing_is_replaced(old, db, make):
    use(make(obedient, components=[SQL()]), "run_sql", "own", "ada", sql="SELECT 5 AS mine")
    db.write_file("left.md", "mine", user="ada")
    db.write_story("sales", "Mine [r1].", user="ada")
    db.add_memory("Has zqboat.", user="ada")
    rows = exported(old)
    first = db.import_messages(rows, user="ada")
    assert db.read_file("left.md", user="ada") == "mine"
    assert db.read_file("left-2.md", user="ada") == "zqleft again"
    assert db.story("sales", user="ada").text == "Mine [r1]."
    moved = old.story("sales", user="ada").text.replace("r3", "r4").replace("r2", "r3")
    assert db.story("sales-2", user="ada").text == moved
    assert db.story("sales-2", published=True, user="ada").version == 1
    assert db.result("r3", user="ada").sql == "SELECT sum(units) AS total FROM r2"
    said = [message.text for message in db.history("data", user="ada")]
    assert "It is large [r3]." in said
    assert "r2" in said[4].splitlines()[0]
    assert [m.text for m in db.memories(user="ada")].count("Has zqboat.") == 1
    assert db.import_messages(rows, user="ada") == Imported(first.threads, 0, first.added)


def test_a_later_export_adds_what_is_new_and_a_change_made_here_stands(old, db):
    db.import_messages(exported(old), user="ada")
    ids = {memory.text: memory.id for memory in db.memories(user="ada")}
    db.edit_memory(ids["Has zqboat."], "Has two boats.", user="ada")
    for text in ("Has zqboat.", "Be short."):
        old.delete_memory(ids[text], user="ada")
    old.write_file("right.md", "newer", user="ada")
    later = db.import_messages(exported(old), user="ada")
    assert things(later) == {"memories": 1, "files": 1, "stories": 0, "results": 0}
    assert [m.text for m in db.memories(user="ada")] == ["Has zqrome.", "Has two boats."]
    assert len(db.file_versions("right.md", user="ada")) == 2


def test_an_import_that_is_interrupted_after_each_append_ends_the_same(old, db, monkeypatch):
    rows, append, allowed = exported(old), db._store.append, []

    def once(*arguments, **named):
        allowed.pop()
        return append(*arguments, **named)

    monkeypatch.setattr(db._store, "append", once)
    for tries in range(1, 100):  # noqa: B007
        allowed[:] = [True]
        with contextlib.suppress(IndexError):
            db.import_messages(rows, user="ada")
            break
        db.memories(user="ada", which="all")
    monkeypatch.setattr(db._store, "append", append)
    assert tries > 20
    assert belongings(db) == belongings(old)
    for each in (old, db):
        each.forget(user="ada", path="sales.csv")
    assert remains(db) == remains(old)


def test_two_imports_at_once_add_everything_once(old, db):
    rows, opened = exported(old), AsyncStore(db._store)

    async def both():
        await asyncio.gather(*(opened.import_messages(rows, user="ada") for _ in range(2)))

    blocking.wait(both())
    assert belongings(db) == belongings(old)


def first(rows, type):
    return next(row.get("event", row) for row in rows if row.get("event", row).get("type") == type)


@pytest.mark.parametrize(
    ("type", "change", "message"),
    [
        ("object", {"base64": "AAAA"}, "do not match their hash"),
        ("FileWritten", {"path": "../x"}, "leaves its folder"),
        ("FileWritten", {"size": 1}, '"size" is not valid'),
        ("FileWritten", {"seq": 4}, "out of order"),
        ("FileWritten", {"at": "noon"}, '"at" is'),
        ("ResultStored", {"rows": "many"}, "damaged"),
        ("StoryWritten", {"text": "See [r9]."}, "names 'r9'"),
        ("StoryWritten", {"name": "a b/c"}, "story's name"),
        ("StoryViewed", {"state": "{"}, '"state" is not valid'),
        ("MemoryWritten", {"text": "Two\nlines"}, '"text" is not valid'),
        ("MemoryChanged", {"action": "undone"}, '"action" is not valid'),
        ("MemoryChanged", {"id": "other"}, "receipt"),
        ("memory", {"text": "Has a dog."}, "cut or edited"),
        ("derivation", {"sources": 5}, "damaged"),
    ],
)
def test_a_damaged_export_is_refused_by_line_and_nothing_is_written(old, db, type, change, message):
    rows = exported(old)
    first(rows, type).update(change)
    with pytest.raises(
        InputError, match=rf"Nothing was imported, because of line \d+: .*{message}"
    ):
        db.import_messages(rows, user="ada")
    assert [*db.export(user="ada")] == []


def test_an_export_can_name_neither_another_users_bytes_nor_their_logs(old, db):
    db.write_file("secret.txt", "zqkept", user="bob")
    rows = exported(old)
    with pytest.raises(InputError, match="bytes that it names are missing"):
        kept = base64.b64encode(b"zqkept").decode()
        db.import_messages([r for r in rows if "type" in r and r.get("base64") != kept], user="ada")
    (log,) = blocking.wait(db._store.list_logs(owner="bob"))
    rows = [row for row in rows if row.get("type") != "derivation"]
    first(rows, "FileWritten")["sources"] = [[1, 1, log.id]]
    db.import_messages(rows, user="ada")
    db.forget(user="bob")
    assert belongings(db) == belongings(old)


@pytest.mark.parametrize("marked", [True, False])
def test_an_upload_that_no_model_could_read_comes_back(old, db, marked):
    agent = perdure.Agent(ScriptedModel(obedient), components=[Files()], store=old._store.location)
    latin = perdure.Attachment("Zürich".encode("latin-1"), name="cities.csv")
    agent.run_sync("Here", thread="t", user="bob", attachments=[latin])
    rows = [*old.export(user="bob")]
    if not marked:  # as in the released version
        del (part := rows[0]["content"][1])["upload"]
        part["file"]["file_data"] = "data:application/octet-stream;base64,WvxyaWNo"
    db.import_messages(rows)
    assert db.read_bytes("cities.csv") == b"Z\xfcrich"
    assert [*db.export_messages()] == [*old.export_messages(user="bob")]


def test_what_the_old_store_had_lost_is_left_out(old, db, caplog):
    rows = exported(old)
    events = [row["event"] for row in rows if "event" in row]
    lost = {e["digest"] for e in events if e.get("path") == "right.md" or "sum" in e.get("sql", "")}
    rows = [row | {"base64": None} if row.get("sha256") in lost else row for row in rows]
    assert things(db.import_messages(rows, user="ada")) == THINGS | {"files": 4, "results": 2}
    assert "right.md" in caplog.text
    assert "r2" not in db.story("sales", user="ada").text


def test_what_was_said_without_memory_stays_out_of_the_models_search(old, db, make):
    def agent_on(store, **options):
        model = ScriptedModel(obedient, side=lambda _: '{"verdicts": []}')
        return {"model": model, "components": [Memory(**options)]} | store

    on_old = {"store": old._store.location}
    perdure.Agent(**agent_on(on_old, enabled=False)).run_sync("zqhush private", user="ada")
    agent = perdure.Agent(**agent_on(on_old))
    agent.run_sync("zqhush public", user="ada")
    old.switch_memory(False, user="ada")
    agent.run_sync("zqhush off", user="ada")
    db.import_messages(exported(old, "download"), user="ada")
    assert not db.memory_is_on(user="ada")
    db.switch_memory(True, user="ada")
    found = use(make(**agent_on({})), "memory_search", user="ada", query="zqhush")
    assert re.findall(r"zqhush (\w+)", found) == ["public"]


def test_an_import_holds_one_file_in_memory_at_a_time(old, db, tmp_path):
    size, count = 2**20, 24
    for number in range(count):
        old.upload(os.urandom(size), name=f"{number}.bin", user="big")
    with (path := tmp_path / "big.jsonl").open("w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in old.export(user="big"))
    tracemalloc.start()
    try:
        assert db.import_messages(path).files == count
        assert tracemalloc.get_traced_memory()[1] < size * count / 2
    finally:
        tracemalloc.stop()
