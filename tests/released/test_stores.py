"""What a release stored, every later one can use. Never change a test here to let a change pass."""

import hashlib
import json
from importlib.resources import files

import pytest
from click.testing import CliRunner
from kit.memories import texts
from kit.stores import sql, traces
from released import scenes, stores

import perdure
from perdure.cli import main
from perdure.core.event import _TYPES
from perdure.store.postgres import schema as postgres
from perdure.store.sqlite import schema as sqlite

ARCHIVES = sorted(stores.FOLDER.glob("*.tar.xz"))
# A change to a format is a further migration, with a further hash.
MIGRATIONS = {
    "sqlite": [
        "fe6fe95b8fee4277",
        "fab3d2f1626184b9",
        "ffdbc78c2f2b1680",
        "148250c70b2533f3",
        "f6036892eee18ea7",
    ],
    "postgres": [
        "222c2357151c97f5",
        "85f7ddb9e7c7f7c4",
        "68a86505efc107cc",
        "da113af4eb289422",
        "885fdb68012e0457",
    ],
}


def command(*arguments):
    done = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done.stdout


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def unpacked(request, tmp_path):
    return stores.unpack(request.param, tmp_path / "old")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def old(request, unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "sqlite":
        return unpacked
    command("copy", unpacked, url := request.getfixturevalue("fresh_schema"))
    return url


def test_it_reads_as_its_own_release_read_it_and_every_request_is_rebuilt(old, unpacked):
    assert stores.facts(old) == json.loads(unpacked.with_name("facts.json").read_text("utf-8"))


def test_its_unfinished_turns_finish_and_a_compacted_thread_goes_on_with_memories(old):
    agent, model = scenes.clerk(old)
    agent.thread("parked", "ada").approve_sync()
    assert agent.resume_sync("parked", user="ada").output == "Paid 5."
    assert agent.resume_sync("owed", user="ada").output == "ok"
    assert agent.resume_sync("crashed", user="ada").status == "completed"

    asked = len(model.requests)
    agent.run_sync("Please note zqpaddle.", thread="long", user="ada")
    shown = model.requests[asked].text
    assert "Goal: " in shown and "Page 0 " not in shown and "Page 7 " in shown
    agent.run_sync("Hello.", user="ada")
    assert "Has zqcanoe." in [r for r in model.requests if not r.purpose][-1].text
    assert sorted(texts(old, "ada")) == ["Has zqcanoe.", "Has zqpaddle."]
    command("verify", "--store", old)


def test_it_is_searched_and_erased(old):
    with perdure.open(old) as store:
        assert [hit.thread for hit in store.search("zqimported", user="ada")] == ["old"]
        assert store.search("zqsecret", user="bob") and traces(old, "zqsecret")
        store.forget(user="bob", thread="private")
        assert traces(old, "zqsecret") == traces(old, "zqgone") == []
        assert scenes.clerk(old)[0].run_sync("Again.", thread="other", user="bob").output == "ok"
        store.forget(user="dee")
        assert traces(old, "zqword") == store.verify().faults == []


def test_its_finding_can_be_dismissed_and_its_other_records_read(old, tmp_path):
    (tmp_path / "perdure.toml").touch()
    rows = command("recommend", "list", "--json", "--store", old)
    (finding,) = map(json.loads, rows.splitlines())
    assert "14 days" in command("recommend", "show", finding["id"], "--store", old)
    command("recommend", "dismiss", finding["id"], "--store", old)
    assert "dismissed" in command("recommend", "show", finding["id"], "--store", old).lower()
    assert len(command("test", "runs", "--json", "--store", old).splitlines()) >= 2
    assert "dee" in command("token", "list", "--store", old)
    assert "extraction" in command("usage", "--by", "purpose", "--days", 3660, "--store", old)
    with perdure.open(old) as store:
        assert store.read_file("plan.md", user="dee") == "zqword"
        assert "Down." in store.story("q1", user="cy").text


def test_every_type_of_event_is_in_a_committed_store_and_is_still_known(tmp_path):
    held, today = set(), stores.event_types()
    for archive in ARCHIVES:
        store = stores.unpack(archive, tmp_path / archive.name)
        held |= set(sql(store, "SELECT DISTINCT type, version FROM events"))
    assert {name for name, _ in held} <= _TYPES.keys()
    assert not today - held, (
        "Have a scene of tests/released/scenes.py record these. Then run `python "
        "tests/released/stores.py NEW_NAME`, and commit that store beside the others."
    )


def test_no_released_migration_is_edited():
    ours = files("perdure.store.postgres") / "format-1.sql"  # the rest of the first is a library's
    scripts = {
        "sqlite": ["\n".join(statements) for statements in sqlite.MIGRATIONS],
        "postgres": [ours.read_text("utf-8"), *(script() for script in postgres.MIGRATIONS[1:])],
    }
    assert {
        name: [hashlib.sha256(text.encode()).hexdigest()[:16] for text in found]
        for name, found in scripts.items()
    } == MIGRATIONS
