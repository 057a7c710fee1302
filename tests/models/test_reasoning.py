"""A reply's native form goes back to its origin, whole or not at all, and nowhere else."""

import asyncio

import pytest
from kit.promises import events
from kit.rules import check_google
from kit.server import DONE, HANG, Response, delta, fragment, refuses, sse
from kit.services import (
    SIGNING,
    Anthropic,
    BudgetedAnthropic,
    Chat,
    DeepSeek,
    Google,
    Responses,
    Say,
    call,
)
from kit.waiting import eventually

from perdure import TurnFailed
from perdure.core import events as ev
from perdure.models import codec

each_signer = pytest.mark.parametrize("kind", SIGNING)


def look(key: str = "") -> str:
    return "found"


def dropped(store):
    return [event.reason for event in events(store, "t", ev.NativeDropped)]


@each_signer
def test_only_the_endpoint_that_signed_gets_its_reasoning_back(make, serve, kind):
    a, b = kind(serve, [call("look"), "One.", "Three."]), kind(serve, ["Two."])
    for service in (a, b, a):
        make(service.model(), tools=[look]).run_sync("Go.", thread="t")
    assert b.replayed(issuer=a) == a.replayed(issuer=b) == []
    assert a.replayed() == a.issued[:2] != []


@each_signer
def test_another_model_on_the_same_endpoint_does_not_get_it(make, serve, kind):
    service = kind(serve, ["One.", "Two."])
    for name in (kind.label, f"{kind.label}-20260101"):
        make(service.model(name)).run_sync("Go.", thread="t")
    assert (len(service.issued), service.replayed()) == (2, [])


@each_signer
def test_endpoints_of_one_group_get_each_others_reasoning(make, serve, kind):
    a, b, outsider = (kind(serve, ["Fine."]) for _ in range(3))
    b.secret = a.secret
    for service, group in ((a, "ours"), (b, "ours"), (outsider, "theirs")):
        make(service.model(endpoint_group=group)).run_sync("Go.", thread="t")
    assert b.replayed(issuer=a) == a.issued != []
    assert outsider.replayed(issuer=a) == []


@each_signer
def test_a_rejected_signature_costs_one_retry_and_is_never_sent_again(make, serve, store, kind):
    def rotate() -> str:
        service.change_secret()
        return "rotated"

    service = kind(serve, [call("rotate"), "One.", "Two."])
    for answer in ("One.", "Two."):
        assert make(service.model(), tools=[rotate]).run_sync("Go.", thread="t").output == answer
    assert [service.issued[0] in service.replayed(n) for n in (1, 2, 3)] == [True, False, False]
    assert (dropped(store), len(service.server.rejected)) == (["rejected"], 1)
    service.server.rejected.clear()


@each_signer
def test_reasoning_is_kept_if_dropping_it_does_not_help(make, serve, kind):
    service = kind(serve, ["One."])  # after that it refuses everything
    agent = make(service.model())
    agent.run_sync("Go.", thread="t")
    with pytest.raises(TurnFailed):
        agent.run_sync("More.", thread="t")
    assert service.replayed() == []
    service.script.append("Two.")
    assert agent.resume_sync("t").output == "Two."
    assert service.replayed() == service.issued[:1]


@pytest.mark.parametrize("kind", [Responses, BudgetedAnthropic, Google])
@pytest.mark.parametrize("payload", ["{", "[[{},99,-1]]", "[[{},-1,-1],[{},-1,0]]"])
def test_a_malformed_payload_is_logged_and_left_out(make, serve, store, monkeypatch, kind, payload):
    service = kind(serve, [call("look"), "Done."])
    monkeypatch.setattr(codec, "pack", lambda parts: payload)
    assert make(service.model(), tools=[look]).run_sync("Go.", thread="t").output == "Done."
    assert (dropped(store), service.replayed()) == (["malformed"], [])


@pytest.mark.parametrize(("kind", "kept"), [(Anthropic, 0), (Responses, 1), (Google, 1)])
def test_a_changed_prefix_drops_only_reasoning_that_is_bound_to_it(make, serve, kind, kept):
    service = kind(serve, ["One.", "Two."])
    for instructions in ("Be brief.", "Be thorough."):
        make(service.model(), instructions=instructions).run_sync("Go.", thread="t")
    assert service.replayed() == service.issued[:kept]


@each_signer
async def test_reasoning_of_a_cancelled_reply_is_not_replayed(make, serve, store, kind):
    service = kind(serve, [lambda s: Response([*s.stream(Say("Half"))[:-1], HANG]), "Whole."])
    agent = make(service.model())
    running = asyncio.ensure_future(agent.run("Go.", thread="t"))
    await eventually(lambda: service.issued)
    await agent.thread("t").cancel()
    await asyncio.gather(running, return_exceptions=True)
    assert (await agent.run("Again.", thread="t")).output == "Whole."
    assert service.replayed() == []


def test_a_gemini_signature_returns_on_its_own_part_after_a_restart(make, serve):
    two = Say(calls=[("look", {}), ("look", {"key": "b"})], thought="")
    service = Google(serve, [two, refuses(401), "Done.", "More."])
    with pytest.raises(TurnFailed):
        make(service.model(), tools=[look]).run_sync("Go.", thread="t")
    make(service.model(), tools=[look]).resume_sync("t")
    make(service.model(), tools=[look]).run_sync("Go on.", thread="t")
    _, calls, _, answer, _ = service.requests[-1]["contents"]
    assert [part.get("thoughtSignature") for part in calls["parts"]] == [service.issued[0], None]
    assert answer["parts"] == [
        {"text": "Done."},
        {"text": "", "thoughtSignature": service.issued[1]},
    ]


def test_a_gemini_signature_on_a_part_with_nothing_else_is_kept(make, serve):
    def bare(service):
        return Response([b"".join(service.stream(Say("One."))).replace(b'"text": "", ', b"")])

    service = Google(serve, [bare, "Two."])
    for _ in range(2):
        make(service.model()).run_sync("Go.", thread="t")
    assert service.replayed() == service.issued[:1]


@pytest.mark.parametrize(("name", "stands_in"), [("gemini-2.5-flash", False), ("gemini-3", True)])
def test_only_newer_gemini_gets_a_stand_in_on_its_own_unsigned_call(make, serve, name, stands_in):
    replies = [
        Response([sse({"candidates": [{"content": {"parts": [part]}, "finishReason": "STOP"}]})])
        for part in ({"functionCall": {"name": "look"}}, {"text": "Done."})
    ]
    server = serve(replies, check=check_google)
    make(server.model(f"google:{name}"), tools=[look]).run_sync("Go.")
    assert (b"thoughtSignature" in server.bodies[1]) == stands_in


def test_stateless_responses_replays_encrypted_content_and_never_a_bare_id(make, serve):
    service = Responses(serve, [call("look"), "Done.", call("look"), "Done."])
    make(service.model(), tools=[look]).run_sync("Go.")
    assert service.requests[1]["store"] is False
    assert service.requests[1]["input"][1]["encrypted_content"] == service.issued[0]
    make(service.model(extra_body={"include": None}), tools=[look]).run_sync("Go.")
    assert not any("id" in item for item in service.requests[3]["input"])


@pytest.mark.parametrize("name", ["gpt-4o", "ft:gpt-4.1:acme::x", "gpt-5-chat-latest"])
def test_a_model_that_cannot_reason_is_not_asked_for_encrypted_content(make, serve, name):
    service = Responses(serve, [Say("Fine.", thought="")])
    make(service.model(f"openai:{name}", reasoning_effort=None)).run_sync("Go.")
    assert "include" not in service.requests[0]


def test_deepseek_gets_reasoning_content_on_every_reply_whoever_wrote_it(make, serve):
    foreign, own = Chat(serve, [call("look"), "One."]), DeepSeek(serve, ["Two.", "Three."])
    for service in (foreign, own, own):
        make(service.model(), tools=[look]).run_sync("Go.", thread="t")
    replies = [m for m in own.requests[-1]["messages"] if m["role"] == "assistant"]
    assert [reply["reasoning_content"] for reply in replies] == ["", "", own.issued[0]]


def test_reasoning_that_led_to_an_item_which_is_not_replayed_is_left_out(make, serve):
    def searching(service):
        reasoning = {"type": "reasoning", "id": "rs_s", "encrypted_content": service._sign("rs_s")}
        first = sse([reasoning, {"type": "web_search_call", "id": "ws_s"}])[7:-3]
        *chunks, last = service.stream(Say("One."))
        return Response([*chunks, last.replace(b'"output": [', b'"output": [%b, ' % first)])

    service = Responses(serve, [searching, "Two."])
    for _ in range(2):
        make(service.model()).run_sync("Go.", thread="t")
    assert b"rs_s" not in service.server.bodies[1]
    assert service.replayed() == service.issued[:1]


def test_thinking_with_no_signature_is_not_replayed(make, serve):
    def unsigned(service):
        return Response([c for c in service.stream(call("look")) if b"signature_delta" not in c])

    service = BudgetedAnthropic(serve, [unsigned, "Done."])
    assert make(service.model(), tools=[look]).run_sync("Go.").output == "Done."
    assert b"thinking" not in service.server.bodies[1]


def test_a_thinking_budget_rests_until_a_foreign_tool_loop_is_over(make, serve):
    foreign = Chat(serve, [call("look"), refuses(402), refuses(402)])
    service = BudgetedAnthropic(serve, [call("look"), "One.", "Two."])
    agent = make([foreign.model(), service.model()], tools=[look])
    assert [agent.run_sync("Go.", thread="t").output for _ in range(2)] == ["One.", "Two."]
    assert ["thinking" in request for request in service.requests] == [False, False, True]


@pytest.mark.parametrize("signature", ["signed", ""])
def test_openrouters_reasoning_details_are_joined_and_go_back_only_if_signed(
    make, serve, signature
):
    detail = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    pieces = [{"text": "Let me "}, {"text": "think."}, {"signature": signature}]
    chunks = [delta(reasoning_details=[detail | piece]) for piece in pieces]
    server = serve(
        [Response([*chunks, fragment(0, "c", "look"), DONE]), Response([delta(content="ok"), DONE])]
    )
    make(server.model("openrouter:anthropic/claude"), tools=[look]).run_sync("Go.")
    whole = [detail | {"text": "Let me think.", "signature": signature}]
    assert server.requests[1]["messages"][1].get("reasoning_details") == (
        whole if signature else None
    )
