"""What is particular to PostgreSQL. Whatever waits for a lease's term is in tests/slow/."""

import asyncio
import contextlib
import sys
import traceback

import pytest
from kit.postgres import PASSWORD, USER, postgres  # noqa: F401
from kit.relay import Relay
from kit.stores import connect, contents, erase, exists, sql
from kit.waiting import eventually

from perdure import Agent, ConfigError, InputError, NotFound, StoreError
from perdure.core import events as ev
from perdure.store.location import DatabaseUrl, open_store
from perdure.store.postgres import holder, store
from perdure.store.postgres import schema as formats
from perdure.store.search import terms
from perdure.store.sql import index
from perdure.testing import ScriptedModel

NOTE = ev.NoteAdded("test", text="x")
WAITING = "SELECT count(*) FROM pg_locks WHERE NOT granted"


@pytest.fixture
def place(fresh_schema):
    return fresh_schema


async def refusal(url, kind=StoreError, **options):
    """Its message, once neither that nor the traceback is seen to hold the password."""
    with pytest.raises(kind) as refused:
        await open_store(DatabaseUrl(url), **options)
    assert "kumquat" not in "".join(traceback.format_exception(refused.value))
    return str(refused.value)


async def test_nodes_that_start_together_migrate_once(place, reopen, monkeypatch):
    await asyncio.gather(*(reopen() for _ in range(5)))
    monkeypatch.setattr(formats, "MIGRATIONS", (*formats.MIGRATIONS, lambda: "CREATE TABLE x ()"))
    await asyncio.gather(*(reopen() for _ in range(5)))
    assert sql(place, "SELECT format FROM perdure_store") == [(len(formats.MIGRATIONS),)]


async def test_a_failed_migration_changes_nothing(db, place, monkeypatch):
    before, broken = contents(place), lambda: "CREATE TABLE x (); BROKEN"
    monkeypatch.setattr(formats, "MIGRATIONS", (*formats.MIGRATIONS, broken))
    await refusal(place)
    assert contents(place) == before


async def test_a_newer_format_is_refused_unchanged(db, place):
    sql(place, "UPDATE perdure_store SET format = 99")
    before = contents(place)
    assert "format 99" in await refusal(place)
    assert contents(place) == before


async def test_a_schema_that_is_not_a_store_is_left_unchanged(place):
    assert "no store" in await refusal(place, NotFound, create=False)
    assert not exists(place)
    sql(place, f"CREATE SCHEMA {place.rpartition('=')[2]}; CREATE TABLE logs ()")
    assert "not a Perdure store" in await refusal(place)
    assert contents(place) == {"logs": b""}


@pytest.mark.parametrize(
    ("right", "wrong", "kind", "said"),
    [
        ("Zq7", "Zq8", StoreError, "password authentication failed"),
        ("/postgres?", "/none?", StoreError, "does not exist"),
        ("Zq7-", "Zq7@", ConfigError, "percent-encoded"),
        ("Zq7-", "Zq7/", ConfigError, "percent-encoded"),
        ("Zq7-", "77/", ConfigError, "percent-encoded"),
        ("Zq7-", "Zq7%", ConfigError, "percent-encoded"),
        ("Zq7-", "Zq7\udc80", ConfigError, "percent-encoded"),
        ("?schema", "?shema", ConfigError, "no option 'shema'"),
        ("?schema=", '?schema="', ConfigError, "Use a to z"),
        ("?", "?pool_size=0&", ConfigError, "from 1 to"),
        ("?", "?objects=bucket&", ConfigError, "objects=s3://"),
        ("?", "?sslmode=yes&", StoreError, "sslmode"),
    ],
)
async def test_a_bad_url_names_the_cause_and_not_the_password(place, right, wrong, kind, said):
    assert said in await refusal(place.replace(right, wrong), kind)


async def test_a_server_that_is_not_there_is_reported(dead_url):
    url = dead_url.replace("http://", f"postgresql://{USER}:{PASSWORD}@")
    assert "check that it is running" in await refusal(f"{url}/name")


@pytest.mark.parametrize(
    ("module", "extra"), [(store.__name__, "postgres"), ("obstore.store", "s3")]
)
async def test_a_missing_extra_is_named_and_no_store_is_made(place, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"[{extra}]" in await refusal(f"{place}&objects=s3://bucket", ConfigError)
    assert not exists(place)


async def test_a_role_needs_only_its_schema_or_rights_to_its_tables(postgres, reopen):  # noqa: F811
    maker, user = f"{postgres.name}_maker", f"{postgres.name}_user"
    urls = {role: postgres.url.replace(USER, role) for role in (maker, user)}
    for role in urls:
        postgres.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    assert "lacks a privilege" in await refusal(urls[maker])
    postgres.execute(f"CREATE SCHEMA perdure AUTHORIZATION {maker}")
    await reopen(urls[maker])
    assert "lacks a privilege" in await refusal(urls[user])
    postgres.execute(f"""
        GRANT USAGE ON SCHEMA perdure TO {user};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA perdure TO {user};
        GRANT USAGE ON ALL SEQUENCES IN SCHEMA perdure TO {user}""")
    assert (await Agent(ScriptedModel(["hi"]), store=urls[user]).run("hello")).output == "hi"
    db = await reopen(urls[user])
    assert await db.search("thread", "local", "hello")
    assert (await erase(db, "local")).dropped


@pytest.mark.parametrize("name", ["a\x00b", "a\ud800", "".join(map(chr, range(0x4E00, 0x5E00)))])
@pytest.mark.parametrize("field", ["thread", "user", "message_id"])
async def test_a_name_that_postgresql_cannot_index_is_refused_as_input(place, field, name):
    with pytest.raises(InputError):
        await Agent(ScriptedModel(["hi"]), store=place).run("hello", **{field: name})


@pytest.mark.parametrize("by", ["a notice", "looking"])
@pytest.mark.slow(any_store=True)
async def test_a_follower_catches_up_after_its_connections_are_killed(
    place, reopen, monkeypatch, by
):
    writer, name = await reopen(), place.rpartition("=")[2]
    if by == "a notice":
        monkeypatch.setattr(holder, "RENEW_S", 1000)
    else:
        monkeypatch.setattr(writer._notices, "send", lambda _: None)
    db = await reopen(f"{place}&application_name={name}")
    own = f"FROM pg_stat_activity WHERE application_name = '{name}'"
    await writer.append(log := (await db.open_log("thread", "ada", "t")).id, [NOTE])
    async with contextlib.aclosing(db.follow(log)) as records:
        assert (await anext(records)).seq == 1
        waiting = asyncio.ensure_future(anext(records))
        await eventually(lambda: sql(place, f"SELECT count(*) {own}")[0][0] >= 3)
        sql(place, f"SELECT pg_terminate_backend(pid, 5000) {own}")
        await writer.append(log, [NOTE])
        assert (await waiting).seq == 2
        waiting = asyncio.ensure_future(anext(records))
        await db.head(log)
        await writer.append(log, [NOTE])
        assert (await waiting).seq == 3


@pytest.fixture
def relay(cluster):
    with Relay(cluster.port) as relay:
        yield relay


@pytest.fixture
async def relayed(relay, cluster, place, reopen):
    return await reopen(place.replace(f":{cluster.port}/", f":{relay.port}/"))


@pytest.mark.parametrize("event", [NOTE, ev.MessageReceived("m", text="x")], ids=["plain", "keyed"])
@pytest.mark.parametrize("expected", [None, 0])
async def test_an_append_whose_answer_is_lost_is_recorded_once_and_succeeds(
    relay, relayed, event, expected
):
    log = (await relayed.open_log("thread", "ada", "t")).id
    relay.cut = log.encode()
    assert await relayed.append(log, [event], expected_head=expected) == 1
    assert (relay.cut, await relayed.head(log)) == (None, 1)


async def test_an_append_that_its_own_retry_overtakes_is_recorded_once(db, log, monkeypatch):
    execute, delayed = store.PostgresConnection.execute, []

    def lost(self, query, values=()):
        if query == store._APPEND and not delayed:
            delayed.append(values)
            raise store.psycopg.OperationalError("lost")
        return execute(self, query, values)

    monkeypatch.setattr(store.PostgresConnection, "execute", lost)
    assert await db.append(log, [NOTE]) == 1
    await db.call(store._APPEND, *delayed[0])
    assert await db.head(log) == 1


async def test_a_lease_whose_answer_is_lost_is_still_granted(relay, relayed):
    log = (await relayed.open_log("thread", "ada", "t")).id
    relay.cut = log.encode()
    assert await relayed.append(log, [NOTE], lease=await relayed.acquire(log)) == 1
    assert relay.cut is None


async def test_a_lease_that_its_own_lost_request_overtakes_is_given_up(db, log, place):
    lease = await db.acquire(log)
    await db.call("SELECT acquire(?, ?)", log, db._lease_holder.id)
    await db.release(lease)
    await eventually(lambda: sql(place, "SELECT holder FROM logs") == [(None,)])


async def test_only_the_users_own_writes_wait_for_an_erasure(db, log, place):
    bobs = (await db.open_log("thread", "bob", "t")).id
    with connect(place) as other:
        with other.transaction():
            other.execute("SELECT lock_owners(%s, false)", ([log],))
            assert (await erase(db, "ada", dry_run=True)).dropped
            erasing = asyncio.ensure_future(erase(db, "ada"))
            await eventually(lambda: sql(place, WAITING) == [(1,)])
            late = asyncio.gather(
                db.append(log, [NOTE]),
                db.put_snapshot(log, "f", b"x", 0),
                db.put_object(b"x", log),
                return_exceptions=True,
            )
            await eventually(lambda: sql(place, WAITING) == [(4,)])
            assert await db.append(bobs, [ev.TurnStarted(1)]) == 1
        await erasing
    assert [type(result) for result in await late] == [NotFound, type(None), NotFound]
    assert [contents(place)[table] for table in ("snapshots", "objects")] == [b""] * 2
    assert sql(place, "SELECT type FROM events") == [("TurnStarted",)]


async def test_a_new_version_of_the_index_leaves_no_batch_of_the_old_one(
    db, log, place, monkeypatch
):
    await db.append(log, [ev.MessageReceived("m", text="zebra")])
    await db.search("thread", "ada", "zebra")
    monkeypatch.setattr(terms, "_VERSION", 9999)
    with connect(place) as old, old.transaction():  # a node that is not upgraded yet
        old.execute("UPDATE shelves SET batches = 2")
        old.execute("INSERT INTO postings VALUES (1, 2, 1, 1, 'zqlate', '')")
        search = asyncio.ensure_future(db.search("thread", "ada", "zebra"))
        await eventually(lambda: sql(place, WAITING) == [(1,)])
    assert await search and await db.scrub() == ""
    assert b"zqlate" not in contents(place)["postings"]


async def test_the_longest_terms_fit_the_index(db, log):
    text = "-".join("".join(map(chr, range(n, n + 9))) for n in range(0x20000, 0x21000, 9))
    cyrillic = "".join(chr(0x430 + n * n % 31) for n in range(3000))
    await db.append(log, [ev.MessageReceived("m", text=f"{text} {cyrillic} a\x00b zebra")])
    assert (await db.search("thread", "ada", "zebra"))[0].passage != index.LOST
