"""Imports from ChatGPT, Claude, Mem0 and LangChain."""

import io
import json
import zipfile
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from kit.memories import extractor

import perdure
from perdure import InputError
from perdure.cli import main, transfer
from perdure.client.transfer import chat_apps, langchain, mem0, sources
from perdure.testing import ScriptedModel

MAY = datetime(2024, 5, 8, 13, 56, 0, 500_000, UTC)


def node(parent, role, *parts, kind="text", **more):
    content = {"content_type": kind, "parts": [*parts]}
    message = {"author": {"role": role}, "create_time": MAY.timestamp(), "content": content}
    return {"parent": parent, "message": message | more}


CHATGPT = {
    "id": "c1",
    "current_node": "end",
    "mapping": {
        "end": node("result", "assistant", "In Oslo.\ue200cite\ue202turn0search1\ue201"),
        "root": {"parent": None, "message": None},
        "old": node("root", "user", "Wher is it?"),
        "ask": node("root", "user", {"content_type": "image_asset_pointer"}, "note otters."),
        "call": node("ask", "assistant", "search(...)", recipient="web"),
        "result": node("call", "tool", "A page."),
    },
}
CLAUDE = {
    "uuid": "c2",
    "chat_messages": [
        {
            "uuid": "a",
            "sender": "human",
            "text": "Read this.",
            "created_at": MAY.isoformat(),
            "attachments": [{"file_name": "zoo.pdf", "extracted_content": "Zebras have stripes."}],
            "files": [{"file_name": "zoo.pdf"}],
        },
        {"uuid": "b", "parent_message_uuid": "a", "sender": "assistant", "text": "First try."},
        {
            "uuid": "c",
            "parent_message_uuid": "a",
            "sender": "assistant",
            "text": "Hmm. Done.",
            "content": [
                {"type": "thinking", "thinking": "Hmm."},
                {"type": "text", "text": "Done."},
            ],
        },
    ],
}


@pytest.fixture
def db(store):
    with perdure.open(store) as opened:
        yield opened


def zipped(**files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in files.items():
            archive.writestr(f"export/{name}.json", json.dumps(value))
    return data.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        json.dumps([CHATGPT]).encode(),
        json.dumps([CHATGPT], indent=2).encode("utf-16"),
        json.dumps(CHATGPT, indent=2).encode("utf-8-sig"),
        zipped(conversations=[CHATGPT]),
    ],
    ids=["list", "indented", "one", "zip"],
)
def test_chatgpt_gives_the_branch_that_was_shown_and_counts_the_rest(db, tmp_path, data):
    (file := tmp_path / "export").write_bytes(data)
    assert db.import_messages(file).left_out == {
        chat_apps.OTHER_BRANCH: 1,
        chat_apps.NOT_SPOKEN: 2,
        chat_apps.NO_FILE: 1,
    }
    assert [(m.role, m.text, m.at) for m in db.history("chatgpt-c1")] == [
        ("user", "note otters.\n[File: image]", MAY),
        ("assistant", "In Oslo.", MAY),
    ]
    assert db.import_messages(file).added == 0


def test_claude_gives_its_last_branch_with_the_text_of_its_documents(db):
    done = db.import_messages(io.BytesIO(zipped(conversations=[CLAUDE], users=[])))
    assert done.left_out == {
        sources.OTHER_FILES: 1,
        chat_apps.OTHER_BRANCH: 1,
        chat_apps.NOT_SPOKEN: 1,
    }
    assert [m.text for m in db.history("claude-c2")] == ["Read this.", "Done."]
    assert [(hit.message_id, hit.at) for hit in db.search("zebra")] == [("a", MAY)]


def test_mem0_memories_keep_their_dates_and_metadata_and_reach_only_their_user(db):
    about = {"created_at": MAY.isoformat(), "metadata": {"score": 0.5}, "categories": ["food"]}
    results = [
        {"memory": "Is vegetarian", "user_id": "ada", "role": "user", **about},
        {"memory": "Is in Rome", "user_id": "ada", "expiration_date": "2024-06-01"},
        {"memory": "My password is hunter2-Xy9!", "user_id": "ada"},
        {"memory": "long " * 300, "user_id": "ada"},
        {"memory": "Has a cat", "user_id": "bob"},
    ]
    with pytest.raises(InputError, match="belong to 2 users"):
        db.import_messages([{"results": results}])
    done = db.import_messages([{"results": results}], user="ada")
    assert done.memories == 2
    assert done.left_out == {mem0.OTHER_USERS: 1, mem0.BAD_SIZE: 1, mem0.SECRET: 1}
    (kept,) = db.search_memories("vegetarian Rome cat", user="ada")
    assert (kept.at, kept.metadata) == (MAY, {"score": 0.5, "categories": ["food"]})
    db.delete_memory(kept.id, user="ada")
    again = db.import_messages(results, user="ada")
    assert (again.memories, again.skipped) == (0, 2)


def test_langchain_messages_are_imported_with_their_calls(db):
    call = {"id": "k", "name": "find", "args": {"what": "parcel"}}
    db.import_messages(
        [
            {"thread": "t", "type": "human", "data": {"content": "Where?"}},
            {"thread": "t", "type": "ai", "content": "", "tool_calls": [call]},
            {"thread": "t", "type": "tool", "content": "Oslo", "tool_call_id": "k"},
        ]
    )
    rows = [*db.export_messages()]
    assert [row["role"] for row in rows] == ["user", "assistant", "tool"]
    assert json.loads(rows[1]["tool_calls"][0]["function"]["arguments"]) == call["args"]


def test_langchain_blocks_and_chunks_are_read_and_what_is_lost_is_counted(db):
    call, text = {"id": "k", "name": "find", "args": {"n": 1}}, {"type": "text", "text": "Looking."}
    use = {"type": "tool_use", "id": "k", "name": "find", "input": {"n": 1}}
    lost = [{"type": kind} for kind in ("thinking", "reasoning", "server_tool_call")]
    media = [
        {"type": "image", "url": "https://example.com/a.png"},
        {"type": "file", "base64": "aGk=", "mime_type": "text/plain"},
    ]
    found = [{"type": "document", "text": "A1", "score": 1}]
    result = {"type": "ToolMessageChunk", "content": found, "tool_call_id": "k"}
    replies = [
        {"type": "ai", "content": [*lost, text, use], "tool_calls": [call]},
        {"type": "AIMessageChunk", "content": [text, call | {"type": "tool_call"}]},
        {"type": "ai", "content": [text, use], "tool_calls": []},
        {"type": "ai", "content": "Looking.", "invalid_tool_calls": [call | {"args": '{"n":1}'}]},
    ]
    rows = [{"type": "HumanMessageChunk", "content": media}]
    rows += [row for reply in replies for row in (reply, result)]
    done = db.import_messages([row | {"thread": "t"} for row in rows])
    assert done.left_out == {langchain.REASONING: 2, langchain.OTHER_BLOCKS: 1}
    asked, *rest = db.history("t")
    assert (asked.text, asked.attachments) == ("[Image: https://example.com/a.png]", ("file.txt",))
    said = [(m.text, [(c.id, c.tool, c.arguments) for c in m.calls]) for m in rest[::2]]
    assert said == [("Looking.", [("k", "find", {"n": 1})])] * 4
    assert [json.loads(m.text) for m in rest[1::2]] == [found] * 4


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"type": "span"}\n{"type": "span"}', "Left out 2: rows with the type 'span'"),
        (b'[{"mapping": 5}]', "item 1: It looks like a ChatGPT conversation"),
        (b'[{"chat_messages": [{}], "uuid": "a"}]', "a Claude conversation"),
        (b'{"results": [7]}', "a memory of Mem0's"),
        (b'{"memory": "a", "created_at": "soon"}', '"created_at" is'),
        (b'[{"mapping": {', "not JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (zipped(users=[]), "no conversations.json"),
        (zipped(conversations=[CHATGPT])[:-30], "ZIP file cannot be read"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_imported_is_refused_as_what_it_is(db, data, message):
    with pytest.raises(InputError, match=message):
        db.import_messages(io.BytesIO(data))
    assert db.threads() == []


def test_an_export_starts_with_the_oldest_conversation_whatever_the_order_of_import(db):
    years = {"b": 2022, "c": 2020, "a": 2022, "d": 2021}
    rows = [
        {"thread": name, "role": "user", "content": "Hi", "at": f"{year}-01-01"}
        for name, year in years.items()
    ]
    for user, given in (("ada", rows), ("bob", rows[::-1])):
        db.import_messages(given, user=user)
        assert [row["thread"] for row in db.export_messages(user=user)] == [*"cdab"]


def test_the_command_reports_what_it_left_out_and_can_extract_memories(db, store, monkeypatch):
    monkeypatch.setattr(transfer, "Model", lambda _: ScriptedModel([], side=extractor))
    command = ["import", "-", "--store", str(store), "--remember-with", "any:model"]
    for memories in (True, False):
        done = CliRunner().invoke(main, command, input=zipped(conversations=[CHATGPT]))
        assert f"Left out 1: {chat_apps.OTHER_BRANCH}." in done.stdout, done.output
        assert ("Memories: 1." in done.stdout) == memories
    assert [(memory.text, memory.at) for memory in db.memories()] == [("Has otters.", MAY)]


def test_langchains_older_calls_and_a_result_inside_a_message_are_kept(db):
    call = {"function_call": {"name": "f", "arguments": "{}"}}
    rows = [
        {"type": "human", "content": "Go."},
        {"type": "ai", "content": "", "additional_kwargs": call},
        {"type": "function", "name": "f", "content": "first"},
        {"type": "human", "content": [{"type": "tool_result", "content": "second"}]},
    ]
    assert db.import_messages([row | {"thread": "t"} for row in rows]).left_out == {}
    history = db.history("t")
    assert [message.text for message in history] == ["Go.", "", "first", "second"]
    assert history[1].calls[0].tool == "f"
