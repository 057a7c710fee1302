"""Import, export and search, on an opened store."""

import base64
import io
import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from kit.promises import events
from PIL import Image

import perdure
from perdure import Attachment, ConfigError, InputError, NotFound, TurnFailed
from perdure.client.transfer import importer
from perdure.client.transfer.importer import Imported
from perdure.client.transfer.thread_plan import NO_RESULT
from perdure.components import Compaction
from perdure.core import events as ev
from perdure.testing import Call, Fail, ScriptedModel


def row(role, content, **fields):
    return {"thread": "t", "role": role, "content": content} | fields


def calling(*ids, arguments="{}"):
    calls = [{"id": id, "function": {"name": "look", "arguments": arguments}} for id in ids]
    return row("assistant", None, tool_calls=calls)


def result(id, content):
    return row("tool", content, tool_call_id=id)


def texts(db, thread="t"):
    return [message.text for message in db.history(thread)]


def png(edge=4):
    Image.new("RGB", (edge, 4), "red").save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_a_hit_names_its_thread_message_time_and_role(db, make):
    db.import_messages([row("assistant", "A zebra.", id="m1", at="2023-05-08T13:56:00Z")])
    db.import_messages([row("user", "zebra", thread="secret")], user="bob")
    make(["The zebra is well."]).run_sync("How is my zebra?", thread="u", message_id="m2")
    hits = db.search("zebra")
    assert {(hit.thread, hit.message_id, hit.role, hit.text) for hit in hits} == {
        ("t", "m1", "assistant", "A zebra."),
        ("u", "m2", "user", "How is my zebra?"),
        ("u", None, "assistant", "The zebra is well."),
    }
    [hit] = db.search("zebra", thread="t")
    assert (hit.seq, hit.at) == (1, datetime(2023, 5, 8, 13, 56, tzinfo=UTC))
    assert len(db.search("zebra", limit=2)) == 2


def test_a_search_with_wrong_arguments_says_which(db):
    with pytest.raises(InputError, match="query must be a string"):
        db.search(None)
    with pytest.raises(InputError, match="limit"):
        db.search("a", limit=0)
    with pytest.raises(NotFound, match="no thread"):
        db.search("a", thread="t")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_may_have_a_bom_crlf_blank_lines_and_odd_unicode(db, tmp_path, encoding):
    lines = [
        json.dumps(row("user", "a\u2028b\x85😀", id=7), ensure_ascii=False),
        "  ",
        '{"type": "memory", "text": "skipped"}',
        json.dumps(row("assistant", "half \ud83d nul \x00")),
    ]
    (file := tmp_path / "in.jsonl").write_bytes("\r\n".join(lines).encode(encoding))
    left_out = {"rows with the type 'memory' and no \"role\"": 1}
    assert db.import_messages(file) == Imported(threads=1, added=2, skipped=0, left_out=left_out)
    assert [(m.message_id, m.text) for m in db.history("t")] == [
        ("7", "a\u2028b\x85😀"),
        (None, "half \ufffd nul \ufffd"),
    ]


@pytest.mark.parametrize(
    "at", ["2023-05-08T00:00:00Z", "2023-05-08T02:00+02:00", "2023-05-08 00:00:00", "2023-05-08"]
)
def test_a_time_with_no_zone_is_utc(db, at):
    db.import_messages([row("user", "a", at=at)])
    assert db.history("t")[0].at == datetime(2023, 5, 8, tzinfo=UTC)


@pytest.mark.parametrize(
    ("bad", "fix"),
    [
        ('{"thread": "t", ', "not JSON"),
        (b"\xff", "UTF-8"),
        ("[]", "one message a line"),
        pytest.param("[" * 100_000, "nested", id="deep"),
        ({"role": "user", "content": "a"}, '"thread" is missing'),
        (row("robot", "a"), "Make it user"),
        (row("user", 5), "list of parts"),
        (row("user", [{"type": "video"}]), "video"),
        (row("user", [picture("data:image/png;base64,@@@")]), "base64"),
        (row("user", [picture("data:image/png;base64,AAAA")]), "Check the file"),
        (row("user", "a", at="yesterday"), "2024-05-08"),
        (row("user", "a", at="0001-01-01T00:00+05:00"), "2024-05-08"),
        (row("user", "a", id="a\nb"), "control character"),
        (row("user", "other words", id="m1"), "already used"),
        (row("user", "a", agent="b"), "already has the agent"),
        (row("assistant", None, tool_calls=[{"id": "c"}]), "no name"),
        (result("c", "a"), "answers no call"),
    ],
)
def test_a_bad_line_is_named_with_its_fix_and_nothing_is_imported(db, bad, fix):
    good = [row("user", "a", thread="first"), row("user", "a", id="m1", agent="a")]
    with pytest.raises(InputError, match=f"line 4: .*{fix}"):
        db.import_messages([*good, "", bad])
    assert db.threads() == []


def test_an_untidy_history_is_continued_with_a_valid_request(db, make):
    url = f"data:image/png;base64,{base64.b64encode(png()).decode()}"
    db.import_messages(
        [
            row("developer", "Old instructions."),
            row("assistant", ""),
            row("user", None),
            row("user", [{"type": "text", "text": "see"}, picture(url), picture("cat.png")]),
            calling("a", "b", arguments='{"k": "\\u0000"}'),
            result("b", "B"),
            row("user", "well?"),
            result("a", {"value": 1}),
            calling("a", "a", arguments="{broken"),
            result("a", ""),
            result("c", "early"),
            calling("c", None),
            row("tool", "unnamed"),
        ]
    )
    assert texts(db) == [
        *("Old instructions.", "[empty]", "[empty]", "see\n[Image: cat.png]"),
        *("", '{"value": 1}', "B", "well?", "", "", NO_RESULT, "", "early", "unnamed"),
    ]
    assert [m.text for m in db.history("t") if m.error] == [NO_RESULT]
    assert db.history("t")[3].attachments == ("image.png",)
    agent = make(lambda request: str("Old instructions" in str(request.messages)))
    assert agent.run_sync("Go on.", thread="t").output == "False"


def test_a_history_larger_than_the_window_is_continued(db, make):
    chat = [row(role, f"{n} " * 300) for n in range(40) for role in ("user", "assistant")]
    db.import_messages([*chat, calling("a"), result("a", "x" * 200_000)])
    model = ScriptedModel(["Done."], side=lambda _: "A summary.", context_window=8000)
    assert make(model, components=[Compaction()]).run_sync("Go on.", thread="t").output == "Done."


def test_importing_again_adds_only_what_the_file_has_gained(db):
    rows = [row("user", "ok"), row("assistant", "ok"), row("user", "ok"), calling("a")]
    assert db.import_messages(rows[:3]) == Imported(1, 3, 0)
    assert db.import_messages(rows) == Imported(1, 1, 3)
    rows += [result("a", "late"), row("user", "ok")]
    assert db.import_messages(rows) == Imported(1, 2, 4)
    assert db.import_messages(rows) == Imported(1, 0, 6)
    assert db.import_messages([*db.export_messages()]).added == 0
    assert texts(db) == ["ok", "ok", "ok", "", NO_RESULT, "", "late", "ok"]


def test_an_id_stored_with_other_content_stops_the_whole_import(db):
    db.import_messages([row("user", "a", id="m1")])
    with pytest.raises(InputError, match=r"line 2: The id 'm1'"):
        db.import_messages([row("user", "a", thread="u"), row("user", "b", id="m1")])
    assert [thread.id for thread in db.threads()] == ["t"]


def test_an_export_gives_the_same_history_elsewhere_and_nothing_new_at_home(db, make, tmp_path):
    def look(key: str) -> list:
        return [key * 20_000, png()]

    agent = make([[Call("look", {"key": "a"}), Call("look", {"key": "b"})], "Seen."], tools=[look])
    db.import_messages([row("system", "Old."), row("user", "Hi", name="Ada", at="2020-01-01")])
    files = [Attachment(png(3000), name="wide.png"), Attachment(b"a note", name="a.txt")]
    agent.run_sync("Look.", thread="t", attachments=files)
    rows = json.loads(json.dumps([*db.export_messages()]))
    assert db.import_messages(rows).added == 0
    with perdure.open(tmp_path / "other" / "db") as other:
        other.import_messages(rows)
        ours, theirs = ([replace(m, seq=0) for m in s.history("t")] for s in (db, other))
        assert ours == theirs and ours[4].text == "a" * 20_000
        assert [*other.export_messages("t")] == rows
        assert other.threads()[0].agent == "default"
    assert rows[2]["content"][1]["image_url"]["url"].endswith(base64.b64encode(png(3000)).decode())


@pytest.mark.parametrize("failed", [False, True])
def test_a_thread_with_an_unfinished_turn_takes_no_history(db, make, failed):
    agent = make([Fail(401)])
    agent.send_sync("Hi", thread="t")
    if failed:
        with pytest.raises(TurnFailed):
            agent.resume_sync("t")
    assert db.import_messages([*db.export_messages()]).added == 0
    with pytest.raises(InputError, match="unfinished turn"):
        db.import_messages([row("user", "a", thread="u"), row("user", "a")])
    assert [thread.id for thread in db.threads()] == ["t"]


def test_a_message_that_arrives_during_an_import_stops_it(db, make, store, monkeypatch):
    write = importer._write

    async def late(*arguments):
        await make([]).send("Hi", thread="t")
        return await write(*arguments)

    monkeypatch.setattr(importer, "_write", late)
    with pytest.raises(InputError, match="queued message"):
        db.import_messages([row("user", "a")])
    assert events(store, "t", ev.MessageImported) == []


def test_the_first_agent_to_run_an_imported_thread_adopts_it(db, make):
    db.import_messages([row("user", "a")])
    db.import_messages([row("user", "a", thread="u")], agent="second")
    assert {t.id: t.agent for t in db.threads()} == {"t": "", "u": "second"}
    make(["ok"], name="first").run_sync("Hi", thread="t")
    assert {t.id: t.agent for t in db.threads()} == {"t": "first", "u": "second"}
    with pytest.raises(ConfigError, match="belongs to the agent 'first'"):
        make([], name="second").run_sync("Hi", thread="t")
    with pytest.raises(InputError, match="belongs to the agent 'first'"):
        db.import_messages([row("user", "b")], agent="second")


def test_an_imported_message_has_no_turn_to_resend_or_resume(db, make):
    db.import_messages([row("user", "a", id="m1")])
    with pytest.raises(InputError, match="no turn to resume"):
        make([]).resume_sync("t")
    with pytest.raises(InputError, match="imported into thread"):
        make([]).run_sync("a", thread="t", message_id="m1")
