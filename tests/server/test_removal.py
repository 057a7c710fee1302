"""Deleting and erasing through the routes, and what the pages show afterwards."""

import asyncio
import base64
import html
import re
from itertools import count

import pytest
from kit.furnished import TABLE, WORD, call, features, furnish, side
from kit.stores import reading, traces

from perdure import Agent
from perdure.components import Delegate
from perdure.server import ServerLimits
from perdure.testing import Call, ScriptedModel

HTML = {"accept": "text/html"}


def upload(name, text):
    return {"name": name, "data": base64.b64encode(text.encode()).decode()}


def named(receipt):
    return [(item["kind"], item["name"]) for item in receipt["items"]]


async def shown(user, path):
    answer = await user.ask("GET", path, headers=HTML)
    assert answer.status == 200, (path, answer.text)
    return html.unescape(answer.text)


@pytest.mark.parametrize(
    ("path", "item"),
    [
        ("/api/threads/chat", ("thread", "chat")),
        ("/api/files/plan.md", ("file", "plan.md")),
        ("/api/stories/q3", ("story", "q3")),
    ],
)
async def test_a_deletion_takes_what_its_preview_named_and_only_from_its_owner(
    host, tmp_path, path, item
):
    site = await host(**features(tmp_path))
    ada, bo = await site.user("ada"), await site.user("bo")
    await furnish(ada)
    assert (await bo.ask("DELETE", path)).status == 404
    preview = await ada.ok("DELETE", f"{path}?dry_run=true")
    assert named(preview) == [item]
    assert (await ada.ask("DELETE", f"{path}?confirm=another")).status == 409
    assert (await ada.ask("GET", path)).status == 200
    receipt = await ada.ok("DELETE", f"{path}?confirm={preview['confirmation']}")
    assert (named(receipt), receipt["unfinished"]) == ([item], None)
    assert [(await ada.ask(method, path)).status for method in ("GET", "DELETE")] == [404, 404]
    assert len((await ada.ok("GET", "/api/memories?which=all"))["items"]) == 2


async def test_an_erasure_that_has_grown_since_its_preview_is_refused(host, tmp_path):
    ada = await (await host(**features(tmp_path))).user("ada")
    await ada.say("t", "Hello", "renamed")
    preview = await ada.ok("POST", "/api/forget", {"thread": "t", "dry_run": True})
    await ada.say("t", call("write_file", path="late.md", text="Late."))
    body = {"thread": "t", "confirm": preview["confirmation"]}
    refusal = await ada.ask("POST", "/api/forget", body)
    assert (refusal.status, refusal.json["error"]) == (409, "conflict")
    assert (await ada.ask("GET", "/api/files/late.md")).text == "Late."
    listed = await shown(ada, "/removal?thread=t")
    assert f"The thread “On {WORD}”, with 2 messages" in listed and "The file late.md" in listed
    assert "late.md" not in await shown(ada, "/removal?verb=delete&thread=t")
    body["confirm"] = re.search(r'data-confirmation="(\w+)"', listed)[1]
    assert ("file", "late.md") in named(await ada.ok("POST", "/api/forget", body))


@pytest.mark.parametrize("query", ["verb=delete", "verb=delete&memory=m", "thread=t&path=a.md"])
async def test_a_preview_of_no_single_thing_is_refused(host, query):
    ada = await (await host([])).user("ada")
    assert (await ada.ask("GET", f"/removal?{query}")).status == 422


@pytest.mark.sqlite
@pytest.mark.slow(any_store=True)
async def test_an_unfinished_removal_shows_as_that_until_it_has_finished_by_itself(host, store):
    ada = await (await host(["Hello."])).user("ada")
    await ada.say("t", "zqsecret")
    with reading(store):
        receipt = await ada.ok("DELETE", "/api/threads/t")
        assert "keeps trying" in receipt["unfinished"]
        assert await ada.ok("GET", "/api/erasure") == {"unfinished": True}
    async with asyncio.timeout(60):
        while (await ada.ok("GET", "/api/erasure"))["unfinished"]:
            await asyncio.sleep(0.05)
    assert traces(store, "zqsecret") == []


@pytest.mark.parametrize("verb", ["delete", "erase"])
async def test_a_removed_attachment_is_a_stub_everywhere_and_its_neighbour_still_opens(
    host, tmp_path, store, folder, verb
):
    ada = await (await host(**features(tmp_path))).user("ada")
    files = [upload("zqgone.txt", "zqgone text"), upload("kept.txt", "Kept.")]
    await ada.say("t", "Read these.", "renamed", message_id="m1", attachments=files)
    await ada.ok("POST", "/api/threads/t/fork", {"id": "fork"})
    if verb == "delete":
        await ada.ok("DELETE", "/api/files/zqgone.txt")
    else:
        await ada.ok("POST", "/api/forget", {"path": "zqgone.txt"})
    assert traces(store, "zqgone text") == []
    gone, kept = [await ada.ask("GET", f"/api/threads/t/attachments/1/{n}") for n in (1, 2)]
    assert (gone.status, kept.text) == (404, "Kept.")
    (message, *_) = (await ada.ok("GET", "/api/threads/t/messages"))["items"]
    assert message["attachments"] == ["[erased]", "kept.txt"]
    (update,) = await ada.until("t", "user_message")
    assert [file["removed"] for file in update.data["attachments"]] == [True, False]
    page = await shown(ada, "/threads/t")
    assert "Removed attachment" in page and re.findall(r"attachments/1/(\d)", page) == ["2"]
    await ada.say("t", "And now?")
    for path in ("/threads/t/inspect?request=1", "/threads/t/inspect?request=3", "/api/export"):
        assert "zqgone text" not in await shown(ada, path)
    for command in ("log", "explain", "export"):
        ran = await asyncio.to_thread(folder.perdure, command, "t", "--user", "ada")
        assert ran.returncode == 0 and "zqgone text" not in ran.stdout, ran.stderr
    await ada.ok("POST", "/api/threads/t/messages/m1/edit", {"text": "Read the other."})


async def test_an_erased_call_is_shown_without_its_arguments(host, tmp_path):
    calls = iter([("write_file", {"path": "a.md", "text": "zqwritten"})])

    def reply(_):
        return next((Call(*one) for one in calls), "Done.")

    site = await host(**features(tmp_path) | {"model": ScriptedModel(reply, side=side)})
    ada = await site.user("ada")
    await ada.say("t", "Write it.", "renamed")
    await ada.ok("POST", "/api/forget", {"path": "a.md"})
    _, made, *_ = (await ada.ok("GET", "/api/threads/t/messages"))["items"]
    assert [one["arguments"] for one in made["calls"]] == [{}]
    for path in ("/threads/t", "/threads/t/inspect?request=1"):
        page = await shown(ada, path)
        assert "write_file" in page and "zqwritten" not in page and "/files/a.md" not in page
    again = {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "n", "role": "user", "content": "Hi"}],
    }
    stream = (await ada.ask("POST", "/api/ag-ui", again)).text
    assert "RUN_FINISHED" in stream and "zqwritten" not in stream


async def test_an_ag_ui_client_may_send_a_message_again_that_has_been_erased(host, tmp_path):
    ada = await (await host(**features(tmp_path))).user("ada")
    said = {"id": "m1", "role": "user", "content": f"Please note {WORD}."}
    run = {"threadId": "t", "runId": "r", "messages": [said]}
    await ada.ask("POST", "/api/ag-ui", run)
    await ada.until("t", "memories_changed")
    (memory,) = (await ada.ok("GET", "/api/memories?which=all"))["items"]
    await ada.ok("POST", "/api/forget", {"memory": memory["id"]})
    stream = (await ada.ask("POST", "/api/ag-ui", run)).text
    assert "RUN_FINISHED" in stream and WORD not in stream
    assert (await ada.ok("GET", "/api/threads/t/messages"))["items"][0]["text"] == "[erased]"


async def test_no_page_links_to_a_deleted_thread_file_or_story(host, tmp_path):
    options = features(tmp_path)
    clerk = Agent(ScriptedModel(lambda _: "Filed."), name="clerk")
    options["components"].append(Delegate(clerk))
    ada = await (await host(**options)).user("ada")
    await ada.say("t", f"Please note {WORD}.", "memories_changed")
    await ada.say("t", call("write_file", path="a.md", text="A."))
    await ada.say("t", call("write_story", name="s", text="# S"))
    await ada.say("t", call("clerk", task="File it."))
    await ada.ok("POST", "/api/threads/t/fork", {"id": "fork"})

    async def links():
        pages = await shown(ada, "/memory?which=pending") + await shown(ada, "/threads/fork")
        found = re.findall(r'(?:href|data-load)="(/(?:threads|files|stories)/[^"]+)"', pages)
        return {link for link in found if not link.startswith("/threads/fork")}

    assert len(await links()) == 5  # the thread, its message, its child, the file and the story
    for path in ("threads/t", "files/a.md", "stories/s"):
        await ada.ok("DELETE", f"/api/{path}")
    assert await links() == set()
    await ada.say("t", "A new thread with the same id.")
    assert await links() == {"/threads/t"}
    assert "Its thread was deleted" in await shown(ada, "/memory?which=pending")


async def test_a_story_that_lost_its_figures_still_renders_for_its_readers(host, tmp_path):
    site = await host(**features(tmp_path))
    ada, bo = await site.user("ada"), await site.user("bo")
    await ada.say("sums", call("run_sql", sql="SELECT 'zq' || 'figure' AS n"), "renamed")
    await ada.ok("PUT", "/api/stories/q3", {"text": f"# My own words\n\nSee [r1].\n\n{TABLE}"})
    await ada.ok("POST", "/api/stories/q3/publish", {"version": 1})
    link = (await ada.ok("PUT", "/api/stories/q3/sharing", {"shared": True}))["link"]
    views = [(ada, "/stories/q3"), (ada, "/api/stories/q3/export"), (bo, f"/shared/ada/{link}")]
    assert all(["zqfigure" in await shown(*view) for view in views])
    assert ("story_passages", "q3") in named(
        await ada.ok("POST", "/api/forget", {"thread": "sums"})
    )
    for view in views:
        page = await shown(*view)
        assert "My own words" in page and "zqfigure" not in page and "/results/r1" not in page


@pytest.mark.parametrize(
    "removals", [4, pytest.param(100, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]
)
async def test_removals_leave_no_byte_while_another_user_chats_and_searches(
    host, tmp_path, store, removals
):
    limits = ServerLimits(requests_per_s=10**6)
    site = await host(**features(tmp_path), app={"limits": limits})
    ada, bo = await site.user("ada"), await site.user("bo")
    turns, stop = [], asyncio.Event()

    async def chat():
        for n in count():
            await bo.say(f"b{n % 5}", f"Steady talk {n}, " + "and more " * 50)
            assert (await bo.ok("GET", "/api/search?q=steady"))["items"]
            turns.append(n)
            if stop.is_set():
                return

    async def remove(n):
        word = f"zqsecret{n}z"
        text = f"{word} filler " * (1 + n * 37 % 900)  # some rows overflow their page
        if is_file := n % 4 >= 2:
            await ada.say(f"a{n}", "Look.", "renamed", attachments=[upload("a.txt", text)])
        else:
            await ada.say(f"a{n}", text, "renamed")
        await ada.ok("GET", f"/api/search?q={word}")  # so that the index has it too
        assert traces(store, word)
        if n % 2:
            what = {"path": "a.txt"} if is_file else {"thread": f"a{n}"}
            receipt = await ada.ok("POST", "/api/forget", what)
        else:
            receipt = await ada.ok(
                "DELETE", "/api/files/a.txt" if is_file else f"/api/threads/a{n}"
            )
        assert (receipt["unfinished"], traces(store, word)) == (None, []), n

    async with asyncio.TaskGroup() as group:
        group.create_task(chat())
        for n in range(removals):
            await remove(n)
        stop.set()
    assert len(turns) >= removals / 2 and traces(store, "zqsecret") == []
    assert await ada.ok("GET", "/api/erasure") == {"unfinished": False}
