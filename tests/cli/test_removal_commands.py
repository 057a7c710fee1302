import json
import os
import pty

import pytest
from kit.documents import obedient, use
from kit.programs import finished
from kit.stores import reading, traces

import perdure
from perdure.components import Files
from perdure.testing import ScriptedModel


@pytest.fixture
def agent(make):
    agent = make(ScriptedModel(obedient), components=[Files()])
    agent.run_sync("zqhello \x1b[31m", thread="t", user="ada")
    use(agent, "write_file", "t", "ada", path="a.md", text="zqwritten")
    return agent


def test_delete_names_what_it_takes_and_leaves_what_was_made(agent, folder, store):
    unasked = folder.perdure("delete", "--user=ada", "--thread=t")
    assert unasked.returncode == 2 and "Nothing was deleted" in unasked.stderr
    assert 'the thread t, with 2 messages: "zqhello' in unasked.stderr
    assert "\x1b" not in unasked.stderr and "a.md" not in unasked.stderr
    done = folder.perdure("delete", "--user=ada", "--thread=t", "--yes")
    assert done.stdout.startswith("Deleted, of user ada:\n  the thread t, with 2 messages\n")
    assert traces(store, "zqhello") == [] and traces(store, "zqwritten")
    receipt = json.loads(
        folder.perdure("delete", "--user=ada", "--path=a.md", "-y", "--json").stdout
    )
    assert [item["name"] for item in receipt["items"]] == ["a.md"]
    assert traces(store, "zqwritten") == []


@pytest.mark.parametrize("arguments", [(), ("--thread=t", "--path=a.md")])
def test_delete_needs_exactly_one_thing(folder, arguments):
    refused = folder.perdure("delete", "--yes", *arguments)
    assert refused.returncode == 2 and "either --thread or --path" in refused.stderr


def test_forget_asks_again_when_more_has_appeared_since_its_question(agent, folder, store):
    keyboard, terminal = pty.openpty()
    child = folder.start("-m", "perdure", "forget", "--user=ada", "--thread=t", stdin=terminal)

    def question():
        said = ""
        while not said.endswith("[y/N]:"):
            character = child.stderr.read(1)
            assert character, said
            said += character
        return said

    assert "b.md" not in question()
    use(agent, "write_file", "t", "ada", path="b.md", text="zqlate")
    os.write(keyboard, b"y\n")
    again = question()
    assert "nothing was erased" in again and "the file b.md" in again
    assert traces(store, "zqlate")
    os.write(keyboard, b"y\n")
    assert "the file b.md" in finished(child, None).stdout
    assert traces(store, "zqlate", "zqhello") == []
    for descriptor in (keyboard, terminal):
        os.close(descriptor)


@pytest.mark.sqlite
@pytest.mark.slow(any_store=True)
def test_an_unfinished_deletion_fails_and_says_how_it_ends(agent, folder, store):
    with reading(store):
        ran = folder.perdure("delete", "--user=ada", "--thread=t", "--yes")
    assert ran.returncode == 1 and "Any process that has the store open keeps" in ran.stderr
    assert folder.perdure("verify").returncode == 0 and traces(store, "zqhello") == []


def test_vacuum_gives_back_the_space_of_a_deleted_thread(agent, folder, store):
    with perdure.open(store) as db:
        rows = [{"thread": "big", "role": "user", "content": f"{n} " * 500} for n in range(1000)]
        db.import_messages(rows)
        db.delete_thread("big")
    ran = folder.perdure("vacuum")
    assert ran.returncode == 0, ran.stderr
    if not isinstance(store, str):
        assert "went from" in ran.stderr and store.stat().st_size < 500_000
    assert agent.run_sync("Still there?", thread="t", user="ada").output == "ok"
