import asyncio
import contextlib
import os
import sqlite3
import threading

import pytest
from kit.programs import finished
from kit.rules import check_chat

import perdure
from perdure import Agent, ConfigError, Limits, StoreError
from perdure.core import events as ev
from perdure.store.location import open_store
from perdure.store.sql.db import CONTENT, Unsynced
from perdure.store.sqlite import schema
from perdure.store.sqlite.store import SqliteStore
from perdure.testing import Call, ScriptedModel

pytestmark = pytest.mark.sqlite


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def ask(path, script=("hi",), **options):
    return Agent(ScriptedModel(script), store=path, **options).run_sync("hello", thread="t")


@pytest.mark.parametrize("content", [b"x", b"my notes\n", b"SQLite format 3\0" + b"?" * 5000, None])
def test_a_file_that_is_not_a_store_is_left_unchanged(tmp_path, content):
    path = tmp_path / "file"
    path.write_bytes(content) if content else sql(path, "CREATE TABLE mine (x)")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="not a Perdure store"):
        ask(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_an_empty_file_becomes_a_store(tmp_path):
    (tmp_path / "db").touch()
    assert ask(tmp_path / "db").output == "hi"


def test_a_newer_format_is_refused_unchanged(tmp_path):
    ask(path := tmp_path / "db")
    sql(path, "PRAGMA user_version = 99")
    before = path.read_bytes()
    with pytest.raises(StoreError, match=r"format 99.*Upgrade Perdure"):
        ask(path)
    assert path.read_bytes() == before


def test_a_migration_runs_once_and_a_failed_one_changes_nothing(tmp_path, monkeypatch):
    ask(path := tmp_path / "db")
    released = schema.MIGRATIONS
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, ("CREATE TABLE more (x)", "BROKEN")))
    with pytest.raises(StoreError):
        ask(path)
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, ("CREATE TABLE more (x)",)))
    ask(path), ask(path)
    assert sql(path, "PRAGMA user_version") == [(len(released) + 1,)]
    with perdure.open(path) as store:
        assert len(store.history("t")) == 6


@pytest.mark.parametrize("location", ["mysql://me:hunter2@127.0.0.1/db", ":memory:", "", 7])
def test_a_location_that_cannot_be_a_store_is_refused(location):
    with pytest.raises(ConfigError, match="path") as refusal:
        ask(location)
    assert "hunter2" not in str(refusal.value)


def test_a_folder_or_a_path_through_a_file_names_the_fix(tmp_path):
    with pytest.raises(StoreError, match=r"is a folder.*perdure\.db"):
        ask(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="a file, not a folder"):
        ask(tmp_path / "file" / "db")


def test_what_people_and_tools_wrote_is_only_in_the_content_column(tmp_path):
    def find(key: str) -> str:
        return "zebra"

    agent = Agent(
        ScriptedModel([Call("find", {"key": "zebra"}, "zebra"), Call("zebra"), "zebra"]),
        instructions="zebra",
        tools=[find],
        store=tmp_path / "db",
    )
    agent.run_sync("zebra", thread="t", context="zebra")
    rows = sql(tmp_path / "db", f"SELECT type, key, control, {CONTENT} FROM events")
    assert not [row for row in rows if "zebra" in repr(row[:3])]
    assert sum(b"zebra" in (row[3] or b"") for row in rows) == 7
    sql(tmp_path / "db", "UPDATE events SET content = NULL")
    model = ScriptedModel(["still works"])
    assert Agent(model, store=tmp_path / "db").run_sync("again", thread="t").output == "still works"
    check_chat(model.requests[0].body)
    assert "zebra" not in str(model.requests[0].body)


async def test_concurrent_appends_share_commits(tmp_path, monkeypatch):
    statements, gate, connect = [], threading.Event(), schema.connect

    def traced(path):
        db = connect(path)
        db.set_trace_callback(statements.append)
        return db

    monkeypatch.setattr(schema, "connect", traced)
    store = await open_store(tmp_path / "db")
    log = (await store.open_log("thread", "ada", "t")).id
    slow_disk = store._writer.submit(lambda db: gate.wait())
    appends = [store.append(log, [ev.NoteAdded("test")]) for _ in range(100)]
    statements.clear()
    gate.set()
    await asyncio.gather(slow_disk, *appends)
    assert statements.count("COMMIT") <= 2
    assert await store._writer.submit(lambda db: db.execute("PRAGMA synchronous").fetchone()) == (
        2,
    )
    await store.close()


@pytest.mark.slow(any_store=True)
def test_processes_that_create_a_store_together_all_succeed(folder, store):
    folder.write("Agent(ScriptedModel(['hi'])).run_sync('hello', thread=sys.argv[1])")
    children = [folder.start("app.py", n) for n in range(5)]
    assert [finished(child).stderr for child in children] == [""] * 5
    assert sql(store, "SELECT count(*) FROM logs") == [(5,)]


def test_a_full_disk_gives_one_error_and_the_turn_finishes_once_there_is_room(make, monkeypatch):
    def fill() -> str:
        return "x" * 60_000

    connect = schema.connect

    def small(path):
        db = connect(path)
        (pages,) = db.execute("PRAGMA page_count").fetchone()
        db.execute(f"PRAGMA max_page_count = {pages + 5}")
        return db

    model = ScriptedModel([Call("fill"), "done"])
    agent = make(model, tools=[fill], limits=Limits(store_wait_s=0))
    make(["ok"]).run_sync("hello")
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="disk is full"):
        patch.setattr(schema, "connect", small)
        agent.run_sync("go", thread="t")
    assert agent.resume_sync("t").output == "done"
    assert len(model.requests) == 2


def test_a_write_that_the_system_refuses_gives_no_traceback(folder):
    folder.write("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(os.environ["ROOM"]),) * 2)
        def big() -> str:
            return "x" * 2_000_000
        script = lambda request: "done" if results(request) else Call("big")
        agent = Agent(ScriptedModel(script), tools=[big], limits=Limits(store_wait_s=0))
    """)
    command = ("run", "go", "--thread", "t", "--agent", "app:agent")
    full = folder.perdure(*command, env=os.environ | {"ROOM": "1000000"})
    assert (full.returncode, "disk is full" in full.stderr, "Traceback" in full.stderr) == (1, 1, 0)
    assert folder.perdure(*command, env=os.environ | {"ROOM": "100000000"}).stdout == "done\n"


def test_a_read_only_folder_names_the_fix(folder):
    # Root may write anywhere, so the child gives that up once it has imported what it needs.
    folder.write("""
        import tempfile
        Agent(ScriptedModel(["hi"])).run_sync("warm up")
        with tempfile.TemporaryDirectory() as locked:
            os.chmod(locked, 0o555)
            user = os.geteuid()
            os.seteuid(user or 65534)
            for path in (f"{locked}/db", f"{locked}/new/db"):
                try:
                    Agent(ScriptedModel(["hi"]), store=path).run_sync("hello")
                except StoreError as error:
                    print(error)
            os.seteuid(user)
    """)
    assert folder.run("app.py").stdout.count("Make the file and its folder writable") == 2


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        ("DELETE FROM events WHERE seq = 2", "its head is"),
        (
            'UPDATE erasable SET value = CAST(\'{"text":"x"}\' AS BLOB) '
            "WHERE number = (SELECT content FROM events WHERE seq = 1)",
            "its hash",
        ),
        ("UPDATE events SET control = x'ff' WHERE seq = 1", "is damaged"),
        ("UPDATE events SET key = 'other' WHERE seq = 1", "not under its key"),
    ],
)
def test_verify_finds_damage(tmp_path, damage, fault):
    ask(path := tmp_path / "db")
    sql(path, damage)
    with perdure.open(path) as store:
        assert fault in " ".join(store.verify().faults)


@pytest.mark.parametrize("ignorable", [0, 1])
def test_an_unknown_event_is_skipped_by_readers_and_stops_a_runner_unless_ignorable(
    tmp_path, ignorable
):
    ask(path := tmp_path / "db")
    sql(path, f"UPDATE events SET type = 'FromTheFuture', ignorable = {ignorable} WHERE seq = 3")
    with perdure.open(path) as store:
        assert [message.text for message in store.history("t")] == ["hello", "hi"]
    with contextlib.nullcontext() if ignorable else pytest.raises(StoreError, match="Upgrade"):
        assert ask(path).output == "hi"


async def test_every_event_is_synced_although_a_lease_is_not(tmp_path):
    store, syncs = await open_store(tmp_path / "db"), []
    committed = store._writer._on_commit

    def note(saved):
        syncs.append(store._writer._db.execute("PRAGMA synchronous").fetchone()[0] == 2)
        committed(saved)

    store._writer._on_commit = note
    log = (await store.open_log("thread", "ada", "t")).id
    await store.append(log, [ev.NoteAdded("test")])
    lease = await store.acquire(log)
    await store.append(log, [ev.NoteAdded("test")], lease=lease)
    await store.release(lease)
    assert syncs == [False, True, False, True, False]
    with store._writer._writing:  # so that a group has both kinds
        writes = [store._writer.submit(Unsynced(lambda db: None)) for _ in range(3)]
        writes.append(store.append(log, [ev.NoteAdded("test")]))
    await asyncio.gather(*writes)
    assert syncs[-1]
    await store.close()


async def test_finding_a_users_unfinished_threads_does_not_read_the_finished_ones(tmp_path):
    db = SqliteStore(tmp_path / "db")

    async def instructions():
        counted = []
        db._reader._db.set_progress_handler(lambda: counted.append(1), 1)
        await db.owed(None, 2**62, owner="ada", kind="thread"), await db.owed("a", 5, owner="ada")
        await db.busy_logs("thread", "ada")
        return len(counted)

    await db.open_log("thread", "ada", "first", agent="a")
    few = await instructions()
    await asyncio.gather(*(db.open_log("thread", "ada", str(n), agent="a") for n in range(300)))
    assert await instructions() < few + 300  # the reader's own polling may add some
    await db.close()


async def test_a_look_up_queues_behind_a_long_query_and_leaves_the_event_loop_free(tmp_path):
    db, began, may_end = SqliteStore(tmp_path / "db"), threading.Event(), threading.Event()
    log = await db.open_log("thread", "ada", "t")
    long = db._reader.submit(lambda _: (began.set(), may_end.wait(60)))
    await asyncio.to_thread(began.wait)
    asyncio.get_running_loop().call_soon(may_end.set)
    assert await db.get_log(log.id) == log
    assert await long == (None, True)
    await db.close()
