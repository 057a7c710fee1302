import contextlib
import json

import pytest
from kit.server import calls, says
from kit.stores import traces

from examples.support import agents, app, shop
from examples.support.stand_in import stand_in
from perdure.testing import crash_everywhere, replay

pytestmark = pytest.mark.sqlite
CARD = shop.ORDERS["acme/ann", "A1"].card
REFUND = f"Please refund A1 to {CARD}."
REFUNDED = [("acme/ann", "A1", 4200)]


@contextlib.asynccontextmanager
async def service(folder, model=None):
    """Yield a function that makes one request, as a server would hand it to the app."""
    api = app.create(model, folder)

    async def ask(user, path, body=None):
        headers = [(b"content-type", b"application/json"), (b"x-user", user.encode())]
        scope = {"type": "http", "path": path, "headers": headers, "query_string": b""}
        sent = []

        async def receive():
            return {"type": "http.request", "body": json.dumps(body).encode()}

        async def send(message):
            sent.append(message)

        await api(scope | {"method": "POST" if body else "GET"}, receive, send)
        return json.loads(sent[1]["body"]) if sent[0]["status"] == 200 else sent[0]["status"]

    async with api.router.lifespan_context(api):
        yield ask


async def say(ask, user, text):
    return await ask(user, "/threads/t/messages", {"id": str(len(text)), "text": text})


def paid_back(folder):
    assert traces(folder / agents.STORE, CARD) == []
    return shop.Payments(folder / "payments.db").refunds()


async def test_a_refund_waits_across_a_restart_for_the_tenants_own_staff(tmp_path, monkeypatch):
    monkeypatch.delenv("PERDURE_MODEL", raising=False)
    async with service(tmp_path) as ask:
        waiting = await say(ask, "acme/ann", REFUND)
    assert waiting == {"status": "waiting", "agent": "billing", "text": None}
    async with service(tmp_path) as ask:
        (pending,) = await ask("acme/olga", "/approvals")
        assert await ask("globex/grace", "/approvals") == []
        decision = pending | {"approve": True}
        refused = [
            await ask(who, "/approvals", decision) for who in ("x", "acme/ann", "globex/grace")
        ]
        assert refused == [401, 403, 404] and paid_back(tmp_path) == []
        assert (await ask("acme/olga", "/approvals", decision))["text"] == "Refunded 4200 cents."
        where = await say(ask, "acme/ann", "Where is A1?")
    assert where["agent"] == "shipping" and where["text"].endswith("on the card [card].")
    assert paid_back(tmp_path) == REFUNDED
    today = agents.build(stand_in(), tmp_path)
    assert (await replay(today, tmp_path / agents.STORE, thread="t", user="acme/ann")).requests == 8


async def test_a_user_has_only_their_roles_tools_and_their_own_orders(tmp_path):
    async with service(tmp_path, stand_in()) as ask:
        assert "990 cents" in (await say(ask, "acme/ben", "Express for B7?"))["text"]
        assert "only for business" in (await say(ask, "acme/ann", "Express for A1?"))["text"]
        assert "has no order B7" in (await say(ask, "acme/ann", "Where is B7?"))["text"]
        assert "1500 cents" in (await say(ask, "globex/gus", "Where is A1?"))["text"]


async def test_each_tenants_requests_have_its_own_key_and_no_card(tmp_path, serve, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "key-of-acme")
    monkeypatch.delenv("GLOBEX_API_KEY", raising=False)
    steps = [("transfer_to_billing", {}), ("look_up", {"order": "A1"})]
    server = serve(
        [*(calls((f"c{n}", *step)) for n, step in enumerate(steps)), says("Hi"), says("Hi")]
    )
    async with service(tmp_path, server.model(api_key=agents.key_of)) as ask:
        await say(ask, "acme/ann", REFUND)
        assert await say(ask, "globex/gus", "Hello") == 503
        monkeypatch.setenv("GLOBEX_API_KEY", "key-of-globex")
        await say(ask, "globex/gus", "Hello again")
    keys = [headers["authorization"] for headers in server.headers]
    assert keys == ["Bearer key-of-acme"] * 3 + ["Bearer key-of-globex"]
    assert "on the card [card]" in str(server.bodies) and CARD not in str(server.bodies)


@pytest.mark.slow(any_store=True)
async def test_no_crash_doubles_or_loses_the_refund_or_leaves_the_card():
    async def scenario(agent):
        turn = {"thread": "t", "user": "acme/ann", "tenant": "acme", "message_id": "m"}
        if (await agent.run(REFUND, **turn)).pending:
            await agent.thread("t", "acme/ann").approve(by="acme/olga")
        reply = await agent.resume("t", user="acme/ann")
        assert (reply.agent, reply.output) == ("billing", "Refunded 4200 cents.")

    survived = await crash_everywhere(
        lambda folder: agents.build(stand_in(), folder), scenario, observe=paid_back
    )
    assert "before ToolReturned 3 of thread 't'" in survived.crashes and not survived.missed
