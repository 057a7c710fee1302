import asyncio
import contextlib
import json

import pytest
from kit import services
from kit.promises import events
from kit.server import refuses, says
from kit.services import Say as Thought

import perdure
from perdure import ConfigError, NotFound, TurnFailed, tool
from perdure.components import Compaction, Files
from perdure.core import events as ev
from perdure.core.component import Component
from perdure.testing import Call, Fail, Say, ScriptedModel


def page(n: int, words: int = 80) -> str:
    return f"<{n}> " + "word " * words


def main(model):
    return [request for request in model.requests if not request.purpose]


def results(request):
    return [m["content"] for m in request.messages if m["role"] == "tool"]


def test_an_earlier_message_shows_12000_characters_and_the_current_one_all(make):
    model = ScriptedModel(["x" * 20_000, "ok"], context_window=32_000)
    agent = make(model)
    assert not agent.run_sync("y" * 20_000, thread="t").clipped
    agent.run_sync("z" * 20_000, thread="t")
    assert len(model.requests[0].messages[0]["content"]) == 20_000
    asked, answered, current = (m["content"] for m in model.requests[1].messages)
    assert 11_900 < len(asked) <= 12_000 and 11_900 < len(answered) <= 12_000
    assert len(current) == 20_000
    assert (
        f"of 20,000 characters left out. recall(handle=1, offset={asked.index(chr(10))})" in asked
    )
    assert [len(m.text) for m in agent.thread("t").history_sync()][:3] == [20_000] * 3


@pytest.mark.parametrize(
    ("window", "given", "most"),
    [(8000, None, 6000), (128_000, None, 24_000), (10**6, None, 187_500), (10**6, 900, 900)],
)
def test_the_limit_on_a_result_grows_with_the_window_unless_it_is_set(make, window, given, most):
    model = ScriptedModel([Call("page", {"n": 1, "words": 50_000}), "done"], context_window=window)
    make(model, tools=[page], components=[Compaction(max_result_chars=given)]).run_sync("go")
    assert most - 100 < len(results(model.requests[1])[0]) <= most


def test_a_large_window_reads_a_long_file_in_one_call(make, store):
    text = "A line of an ordinary report.\n" * 5000
    with perdure.open(store) as opened:
        opened.write_file("report.md", text)
    model = ScriptedModel(
        [Call("read_file", {"path": "files/report.md"}), "ok"], context_window=10**6
    )
    make(model, components=[Files()]).run_sync("go")
    assert results(model.requests[1])[0].endswith(f"lines 1 to 5000 of 5000.]\n{text.strip()}")


def test_a_reply_says_when_its_own_message_was_clipped(make):
    assert make(ScriptedModel(["ok"], context_window=2000)).run_sync("y" * 20_000).clipped


def test_the_results_of_one_step_share_a_budget_and_short_ones_stay_whole(make):
    made = [Call("page", {"n": n, "words": 1000 if n else 10}) for n in range(11)]
    model = ScriptedModel([made, "done"], context_window=32_000)
    make(model, tools=[page]).run_sync("go")
    shown = results(model.requests[1])
    assert 29_000 < sum(map(len, shown)) <= 30_000
    assert shown[0] == page(0, 10) and all("left out" in text for text in shown[1:])


def test_a_clip_stores_no_second_copy(make, store):
    make([Call("page", {"n": 1, "words": 2000}), "done"], tools=[page]).run_sync("go", thread="t")
    assert str(events(store)).count("<1>") == 1


def test_old_results_become_stubs_before_any_summary_is_written(make, store):
    steps = [Call("page", {"n": n, "words": 400}) for n in range(20)]
    model = ScriptedModel([*steps, "done"], context_window=8000)
    make(model, tools=[page]).run_sync("go", thread="t")
    assert len(main(model)) == len(model.requests)
    oldest, *_, newest = results(model.requests[-1])
    assert oldest.startswith("[... 2,004 of 2,004 characters left out. recall(handle=")
    assert newest == page(19, 400)
    assert len(events(store, "t", ev.EntriesClipped)) <= 3


def test_the_summariser_reads_stubbed_results_as_the_model_saw_them(make):
    steps = [Call("page", {"n": n, "words": 150}) for n in range(80)]
    model = ScriptedModel([*steps, "done"], context_window=3000)
    make(model, tools=[page]).run_sync("go")
    summarised = "".join(request.text for request in model.requests if request.purpose)
    in_view = [m["tool_calls"][0] for m in model.requests[-1].messages if m.get("tool_calls")]
    first = json.loads(in_view[0]["function"]["arguments"])["n"]
    assert first > 20 and all(page(n, 150) in summarised for n in range(first))


def test_tool_lines_can_be_clipped_for_the_summariser(make):
    model = ScriptedModel([*(Call("page", {"n": n}) for n in range(60)), "x"], context_window=2000)
    make(model, tools=[page], components=[Compaction(summary_tool_chars=200)]).run_sync("go")
    asked = next(request.text for request in model.requests if request.purpose)
    assert "Result of page: <0> word" in asked and page(0) not in asked


def test_a_pinned_prohibition_outlives_a_summariser_that_omits_it(make, store):
    model = ScriptedModel(lambda _: "ok", context_window=2000)
    agent, rule = make(model), "Never touch the production database."
    agent.run_sync(rule, thread="t", message_id="rule", pin=True)
    for n in range(40):
        agent.run_sync(page(n), thread="t")
    assert len(events(store, "t", ev.PrefixCut)) >= 3
    assert all(request.messages[0]["content"] == rule for request in main(model))
    agent.thread("t").unpin_sync("rule")
    for n in range(15):
        agent.run_sync(page(n), thread="t")
    assert rule not in main(model)[-1].text
    with pytest.raises(NotFound, match="no pinned message"):
        agent.thread("t").unpin_sync("other")


def test_pinned_messages_that_cannot_fit_are_named_and_unpinning_cures_it(make):
    make(["ok"]).run_sync(page(0, 3000), thread="t", message_id="m", pin=True)
    small = make(ScriptedModel(["ok"], context_window=2000))
    with pytest.raises(TurnFailed, match=r"pinned messages\. Unpin"):
        small.run_sync("hi", thread="t")
    small.thread("t").unpin_sync("m")
    assert small.resume_sync("t").output == "ok"


def test_a_pinned_note_such_as_a_skill_stays_loaded(make, store):
    class Skill(Component):
        name = "skill"

        def prepare(self, state, moment):
            loaded = any(entry.stay == "pinned" for entry in moment.thread.view.entries)
            return () if loaded else [ev.NoteAdded("skill", text="SKILL", stay="pinned")]

    model = ScriptedModel(lambda _: "ok", context_window=2000)
    agent = make(model, components=[Skill()])
    for n in range(25):
        agent.run_sync(page(n), thread="t")
    assert events(store, "t", ev.PrefixCut) and len(events(store, "t", ev.NoteAdded)) == 1
    assert main(model)[-1].messages[0]["content"] == "SKILL"


@tool(transient=True)
def clock() -> str:
    return "TICK"


@pytest.mark.parametrize("every_turn", [False, True])
def test_transient_calls_leave_at_the_next_compaction_or_turn(make, every_turn):
    first = [
        Call("clock"),
        [Call("clock"), Call("page", {"n": 99, "words": 1})],
        Say("Let me look.", [Call("clock")]),
    ]
    model = ScriptedModel([*first, *["ok"] * 30], context_window=2000)
    agent = make(model, tools=[clock, page], components=[Compaction(prune_every_turn=every_turn)])
    for n in range(20):
        agent.run_sync(page(n), thread="t")
    ticks = [request.text.count("TICK") for request in main(model)]
    assert ticks[3:5] == [3, 0 if every_turn else 3] and ticks[-1] == 0
    summarised = "".join(request.text for request in model.requests if request.purpose)
    assert "TICK" not in summarised and "<99>" in summarised and "Let me look." in summarised


@pytest.mark.parametrize("kind", [services.Responses, services.Anthropic, services.Google])
@pytest.mark.parametrize("every_turn", [False, True])
def test_reasoning_of_finished_turns_is_pruned_and_no_provider_objects(
    make, serve, store, kind, every_turn
):
    script = iter([Thought("Looking.", [("clock", {})]), Thought(calls=[("clock", {})]), "ok"] * 12)
    service = kind(serve, lambda body: next(script) if "tools" in body else "Goal: pages")
    settings = Compaction(prune_every_turn=every_turn)
    agent = make(service.model(context_window=3000), tools=[clock], components=[settings])
    for n in range(12):
        agent.run_sync(page(n, 200), thread="t")
    assert len(service.replayed(2)) == 2
    assert len(service.replayed(3)) == (0 if every_turn else 3)
    assert "finished turn" in {dropped.reason for dropped in events(store, "t", ev.NativeDropped)}
    assert events(store, "t", ev.ModelFailed) == []


def test_a_server_that_takes_no_tools_goes_on_without_recall(make, serve):
    server = serve(
        lambda body: refuses(400, "mock does not support tools") if "tools" in body else says("ok")
    )
    agent = make(server.model(context_window=2000))
    assert {agent.run_sync(page(n), thread="t").output for n in range(25)} == {"ok"}
    assert sum("tools" in body for body in server.requests) == 1


def test_a_lower_count_from_the_provider_puts_compaction_off(make, serve, store):
    def thrifty(body):
        return says("ok", prompt=len(json.dumps(body["messages"])) * 15 // 100)

    for thread, script in (("counted", thrifty), ("silent", lambda _: says("ok", prompt=0))):
        agent = make(serve(script).model(context_window=4000))
        for n in range(28):
            agent.run_sync(page(n), thread=thread)
    assert events(store, "silent", ev.PrefixCut) and not events(store, "counted", ev.PrefixCut)


@pytest.mark.parametrize(
    "setting",
    [{"keep": 1}, {"threshold": "x"}, {"max_result_chars": 5}, {"recall": 1}, {"summary_tries": 0}],
)
def test_a_senseless_setting_is_named(setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        Compaction(**setting)


@pytest.mark.parametrize(
    ("window", "message", "count", "words"),
    [
        (128_000, 400_000, 1, 600),
        (32_000, 12_800, 6, 1000),
        (8000, 1, 6, 1000),
        (8000, 5200, 2, 900),
    ],
)
def test_a_result_is_never_summarised_before_the_model_has_read_it(
    make, window, message, count, words
):
    steps = [
        [Call("page", {"n": 10 * step + n, "words": words}) for n in range(count)]
        for step in range(5)
    ]
    model = ScriptedModel([*steps, "done"], context_window=window)
    make(model, tools=[page]).run_sync(page(99, message))
    for step, request in enumerate(main(model)[1:]):
        newest = results(request)[-count:]
        assert [text.split()[0] for text in newest] == [f"<{10 * step + n}>" for n in range(count)]
        assert min(map(len, newest)) > 900
    assert sum(len(request.text) for request in model.requests if request.purpose) < 200_000


def test_a_large_attachment_gets_the_room_that_small_ones_leave(make):
    model = ScriptedModel(["ok"])
    files = [b"x" * 20_000, *(f"tiny {n}".encode() for n in range(20))]
    make(model).run_sync("read", attachments=files)
    assert "x" * 20_000 in model.requests[0].text


def test_an_outage_sets_aside_neither_a_pin_nor_imported_history(make, store):
    with perdure.open(store) as opened:
        opened.import_messages([{"thread": "t", "role": "user", "content": "imported"}])
    model = ScriptedModel([*[Fail(503)] * 15, "ok"])
    agent = make(model)
    for text, pin in (("pinned", True), ("plain", False), ("last", False)):
        with contextlib.suppress(TurnFailed):
            agent.run_sync(text, thread="t", pin=pin)
    shown = [message["content"] for message in model.requests[-1].messages]
    assert shown[:2] == ["imported", "pinned"] and "with handle" in shown[3]


async def test_an_outage_does_not_set_aside_a_message_that_was_only_stopped(make):
    asked = asyncio.Event()
    steps = iter([Fail(401), *[Fail(503)] * 5, "ok"])

    async def script(request):
        if request.messages[-1]["content"] == "stopped":
            asked.set()
            await asyncio.Event().wait()
        return next(steps)

    model = ScriptedModel(script)
    agent = make(model)
    with pytest.raises(TurnFailed):
        await agent.run("failed", thread="t")
    stopped = asyncio.create_task(agent.run("stopped", thread="t"))
    await asked.wait()
    await agent.thread("t").cancel()
    await stopped
    await agent.run("next", thread="t")
    shown = [message["content"] for message in model.requests[-1].messages]
    assert "with handle" in shown[0] and shown[2] == "stopped"
