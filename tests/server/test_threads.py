from perdure.testing import Call


def lookup(key: str) -> str:
    """Return the record stored under a key."""
    return f"{key} holds 42"


async def test_a_message_is_answered_and_its_events_tell_the_turn(host):
    site = await host([Call("lookup", {"key": "k7"}), "It holds 42."], tools=[lookup])
    ada = await site.user("ada")
    sent = await ada.ask("POST", "/api/threads/t/messages", {"text": "k7?", "message_id": "m1"})
    assert (sent.status, sent.json) == (202, {"thread": "t", "message_id": "m1"})
    events = [e for e in await ada.until("t", "turn_ended") if e.name != "delta"]
    assert [e.name for e in events] == [
        *("user_message", "turn_started", "request_sent", "reply", "tool_result"),
        *("request_sent", "reply", "turn_ended"),
    ]
    assert events[4].data["text"] == "k7 holds 42"
    assert (await ada.ok("GET", "/api/threads/t"))["status"] == "idle"
    assert "/api/threads/{id}/events" in (await site.nobody.ok("GET", "/openapi.json"))["paths"]
