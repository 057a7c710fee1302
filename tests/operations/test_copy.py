import asyncio
import itertools
import json
import shutil

import pytest
from kit.lived_in import agent_on, live_in, talk
from kit.memories import texts
from kit.stores import column, objects, set_content, set_object, sql, traces

import perdure
from perdure import StoreError
from perdure.core import events as ev
from perdure.store.location import open_store
from perdure.store.sql import store_copy
from perdure.testing import Call, ScriptedModel

ROWS = (
    "SELECT id, kind, {owner}, {name}, agent, status, due_ms, head, created_ms, updated_ms, "
    "parent, erased_at FROM logs ORDER BY number",
    "SELECT place, at_ms, type, version, ignorable, erased, key, control, {content} FROM events "
    "ORDER BY place",
    "SELECT * FROM sources ORDER BY 1, 2, 3, 4",
    "SELECT * FROM object_refs ORDER BY 1, 2",
)
UNFINISHED = "until `perdure copy` to this store has finished"


def everything(store):
    columns = {name: column(store, name) for name in ("content", "owner", "name")}
    return [*(sql(store, query.format(**columns)) for query in ROWS), objects(store)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    live_in(path := tmp_path_factory.mktemp("original") / "perdure.db")
    return path


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original.parent, tmp_path / "source") / "perdure.db"


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def target(request, tmp_path):
    return (
        tmp_path / "target/b.db"
        if request.param == "sqlite"
        else request.getfixturevalue("fresh_schema")
    )


def copy(source, target, progress):
    async def run():
        sides = [await open_store(source), await open_store(target)]
        try:
            return await store_copy.StoreCopier(*sides, progress).run()
        finally:
            for side in sides:
                await side.close()

    return asyncio.run(run())


def goes_on(cli, store):
    agent = agent_on(store)
    assert agent.resume_sync("owed", user="bob").output == "ok"
    agent.thread("parked", "ada").approve_sync()
    assert agent.resume_sync("parked", user="ada").output == "Paid 5."
    assert agent.run_sync("on", thread="fork", user="ada").output == "ok"
    assert agent.run_sync("hi", thread="new", user="ada").output == "ok"
    with perdure.open(store) as db:
        assert db.read_file("kept.md", user="ada") == "zqkept written"
        assert {"kept", "fork"} < {hit.thread for hit in db.search("zqkept", user="ada")}
        assert texts(store, "ada") == ["Has zqkept."] and traces(store, "zqgone") == []
        cli("verify", "--store", store)
        assert "fork" in db.forget(user="ada", thread="kept").changed_threads
    assert traces(store, "zqkept") == []
    cli("verify", "--store", store)


@pytest.mark.slow(any_store=True)
def test_a_store_goes_to_postgres_and_back_unchanged_and_each_copy_goes_on(
    cli, source, fresh_schema, tmp_path
):
    before, back = everything(source), tmp_path / "back/perdure.db"
    assert "events: " in cli("copy", source, fresh_schema).stderr
    report = json.loads(cli("copy", back, "--store", fresh_schema, "--json").stdout)
    assert (report["ok"], report["events"], report["objects"]) == (
        True,
        len(before[1]),
        len(before[4]),
    )
    assert everything(source) == everything(fresh_schema) == everything(back) == before
    assert sql(
        fresh_schema, "SELECT count(*) FROM procrastinate_jobs WHERE task_name = 'wake'"
    ) == [(1,)]
    assert sql(source, "SELECT * FROM shelves") and not sql(fresh_schema, "SELECT * FROM shelves")
    for store in (fresh_schema, back):
        goes_on(cli, store)


def test_an_event_of_an_unknown_type_is_copied_byte_for_byte(cli, source, target):
    odd = "type = 'FromTheFuture', version = 9, control = x'00ff'"
    last = "place = (SELECT max(place) FROM events WHERE content IS NOT NULL)"
    set_content(source, last, "x''")
    sql(source, f"UPDATE events SET {odd} WHERE {last}")
    cli("copy", source, target)
    assert everything(target) == everything(source)


@pytest.mark.slow
def test_objects_move_to_a_bucket_and_erasures_follow_them(cli, source, schema_with_s3, tmp_path):
    cli("copy", source, schema_with_s3)
    assert sql(schema_with_s3, "SELECT count(data), count(key) FROM objects") == [(0, 2)]
    cli("copy", schema_with_s3, back := tmp_path / "back/perdure.db")
    assert everything(back) == everything(schema_with_s3) == everything(source)
    cli("forget", "--user", "ada", "--yes", "--store", source)
    cli("copy", source, schema_with_s3)
    assert objects(schema_with_s3) == {} and traces(schema_with_s3, "zqkept") == []


def test_running_it_again_brings_what_was_added_and_takes_what_was_erased(cli, source, target):
    cli("copy", source, target)
    with perdure.open(target) as db:
        assert db.search("zqkept", user="ada")  # which puts the word in the target's index
    talk(agent_on(source), "later", "zqlater")
    cli("forget", "--user", "ada", "--thread", "kept", "--yes", "--store", source)
    assert "difference" in cli("copy", source, target, "--check", status=1).stderr
    assert traces(target, "zqkept")
    cli("copy", source, target)
    assert everything(target) == everything(source) and traces(target, "zqkept") == []
    assert json.loads(cli("copy", source, target, "--json").stdout)["written"] == 0


def test_a_copy_that_stops_anywhere_is_unusable_until_it_is_run_again(
    cli, source, target, monkeypatch
):
    monkeypatch.setattr(store_copy, "BATCH_ROWS", 40)
    monkeypatch.setattr(store_copy, "BATCH_BYTES", 9000)

    def stop_after(batches):
        count = itertools.count()
        return lambda *_: 1 / (batches - next(count))

    with perdure.open(target) as opened_earlier:
        for batches in itertools.count(0, 3):
            try:
                assert copy(source, target, stop_after(batches)).ok
                break
            except ZeroDivisionError:
                assert UNFINISHED in cli("threads", "--store", target, status=1).stderr
            with pytest.raises(StoreError, match=UNFINISHED):
                opened_earlier.add_memory("Too early.")
        assert batches > 6 and everything(target) == everything(source)
        assert opened_earlier.add_memory("In time.")


def test_what_is_erased_during_a_run_does_not_stay_and_a_busy_source_is_not_finished(
    cli, source, target
):
    def once_at(stage, act):
        acts = [act]
        return lambda at, *_: acts.pop()() if at == stage and acts else None

    with perdure.open(source) as db:
        report = copy(source, target, once_at("objects", lambda: db.add_memory("New.", user="bo")))
        assert report.source_in_use and not report.ok
        assert UNFINISHED in cli("copy", target, source, status=1).stderr
        assert copy(source, target, once_at("objects", lambda: db.forget(user="ada"))).ok
    assert everything(target) == everything(source) and traces(target, "zqkept") == []


async def test_a_source_with_a_running_thread_is_in_use(cli, source, tmp_path):
    store = await open_store(source)
    await store.acquire((await store.find_log("thread", "bob", "owed")).id)
    sides = store, await open_store(tmp_path / "b.db")
    assert (await store_copy.StoreCopier(*sides, lambda *_: None).run()).source_in_use
    for side in sides:
        await side.close()


@pytest.mark.parametrize("change", ["another", "grown", "both grown", "erased"])
def test_a_target_that_holds_anything_else_is_left_unchanged(cli, source, tmp_path, change):
    target = tmp_path / "b.db"

    async def unpin(path, turn):
        store = await open_store(path)
        await store.append(
            (await store.find_log("thread", "ada", "fork")).id, [ev.MessageUnpinned(turn)]
        )
        await store.close()

    if change == "another":
        cli("memory", "add", "Tea.", "--store", target)
    else:
        cli("copy", source, target)
    if change == "erased":
        cli("forget", "--user", "bob", "--yes", "--store", target)
    for turn, path in enumerate(
        {"grown": [target], "both grown": [target, source]}.get(change, ())
    ):
        asyncio.run(unpin(path, turn))
    before = everything(target)
    assert "copy to a new file" in cli("copy", source, target, status=1).stderr
    assert everything(target) == before


def test_check_finds_a_changed_byte_and_a_damaged_object_and_a_copy_mends_them(cli, source, target):
    cli("copy", source, target)
    set_content(target, "type = 'MessageReceived' AND seq = 1", "'{}'")
    set_object(target, min(objects(target)), b"rot")
    said = cli("copy", source, target, "--check", status=1).stdout
    assert "thread 'kept' of user 'ada', position 1" in said and "target's object" in said
    cli("copy", source, target)
    cli("copy", source, target, "--check")


def test_a_write_that_the_target_alters_is_a_difference(cli, source, tmp_path):
    with perdure.open(target := tmp_path / "b.db"):
        altering = "UPDATE events SET at_ms = 0 WHERE place = new.place"
        sql(target, f"CREATE TRIGGER t AFTER INSERT ON events BEGIN {altering}; END")
    assert "difference" in cli("copy", source, target, status=1).stderr
    assert UNFINISHED in cli("verify", "--store", target, status=1).stderr


def test_an_object_that_the_source_has_lost_stops_the_copy_unless_allowed(cli, source, tmp_path):
    set_object(source, min(objects(source)), None)
    assert "--allow-lost" in cli("copy", source, tmp_path / "b.db", status=1).stderr
    cli("copy", source, tmp_path / "b.db", "--allow-lost")
    cli("threads", "--store", tmp_path / "b.db")


def test_a_mistake_names_its_cause_and_creates_nothing(cli, source, tmp_path):
    assert "There is no store" in cli("copy", "missing.db", "b.db", status=1).stderr
    assert "There is no store" in cli("copy", source, "b.db", "--check", status=1).stderr
    assert "both source and target" in cli("copy", source, source, status=1).stderr
    cli("copy", source, "b.db", "--store", source, status=2)
    assert not (tmp_path / "b.db").exists()


def test_a_run_that_awaits_a_turn_is_woken_in_the_copy(cli, tmp_path, target):
    @perdure.tool(approval=True)
    def pay() -> str:
        return "Paid."

    def job_on(store):
        agent = perdure.Agent(
            ScriptedModel(lambda r: "It is paid." if "Paid." in r.text else Call("pay")),
            tools=[pay],
        )

        async def job(flow) -> str:
            return (await flow.run(agent, "Pay.")).output

        return perdure.workflow(job, store=store)

    (pending,) = job_on(source := tmp_path / "source.db").run_sync(id="w").pending
    cli("copy", source, target)
    with perdure.open(target) as store:
        store.thread(pending.thread).approve_sync()
    copied = job_on(target)
    assert copied.resume_sync("w").status == "completed"
