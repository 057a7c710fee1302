import asyncio
import json

import pytest
from kit.programs import KILLED
from kit.promises import events
from kit.waiting import eventually, until

import perdure
from perdure import ConfigError, Conflict, InputError, NotFound, ask_user, tool
from perdure.agent.hosting import spec_of
from perdure.core import events as ev
from perdure.system.clock import now_ms
from perdure.testing import Call, ScriptedModel

REFUND = Call("refund", {"order": "A1", "amount": 50})


def script(*first):
    def step(request):
        results = [m["content"] for m in request.messages if m["role"] == "tool"]
        return " | ".join(results) if results else list(first or [REFUND])

    return step


@pytest.fixture
def paid():
    return []


@pytest.fixture
def shop(make, paid):
    def shop(*first, others=(), **options):
        @tool(**{"approval": True} | options)
        def refund(order: str, amount: int) -> str:
            paid.append(amount)
            return f"paid {amount}"

        return make(script(*first), tools=[refund, *others])

    return shop


def test_a_call_waits_while_the_others_of_its_step_go_on(shop, paid, store):
    def stock() -> str:
        return "3 left"

    agent = shop(REFUND, Call("stock"), others=[stock])
    reply = agent.run_sync("go", thread="t", user="ada")
    (pending,) = reply.pending
    assert (reply.status, pending.tool, pending.arguments) == (
        "waiting",
        "refund",
        REFUND.arguments,
    )
    assert [r.text for r in events(store, "t", ev.ToolReturned, user="ada")] == ["3 left"]
    assert agent.resume_sync("t", user="ada").pending == reply.pending and paid == []
    before = now_ms()
    with perdure.open(store) as opened:
        assert opened.pending() == [] and opened.pending(everyone=True) == [pending]
        opened.thread("t", "ada").approve_sync(pending.id, by="olga")
    assert shop(others=[stock]).resume_sync("t", user="ada").output == "paid 50 | 3 left"
    (answered,) = events(store, "t", ev.Answered, user="ada")
    assert (answered.by, answered.decided_ms >= before, paid) == ("olga", True, [50])


def test_a_denial_reaches_the_model_with_its_reason(shop, paid):
    agent = shop()
    agent.run_sync("go", thread="t")
    agent.thread("t").deny_sync(reason="Too late.")
    assert "denied" in (output := agent.resume_sync("t").output) and "Too late." in output
    assert paid == []


def test_edited_arguments_are_checked_run_and_told_to_the_model(shop, paid):
    agent = shop()
    agent.run_sync("go", thread="t")
    for bad in ({"amount": 5}, {"order": "A1", "amount": "lots"}, [1]):
        with pytest.raises(InputError, match="arguments"):
            agent.thread("t").approve_sync(arguments=bad)
    agent.thread("t").approve_sync(arguments={"order": "A1", "amount": 5})
    assert 'changed the arguments to {"order": "A1", "amount": 5}' in agent.resume_sync("t").output
    assert paid == [5]


async def over(amount):
    return amount > 10


@pytest.mark.parametrize(
    "rule",
    [
        lambda amount: amount > 10,
        lambda args: args["amount"] > 10,
        lambda **k: k["amount"] > 10,
        over,
    ],
)
def test_a_predicate_decides_which_calls_wait(shop, paid, rule):
    reply = shop(REFUND, Call("refund", {"order": "B", "amount": "5"}), approval=rule).run_sync(
        "go"
    )
    assert ([p.arguments["amount"] for p in reply.pending], paid) == ([50], [5])


def test_a_predicate_that_raises_asks_an_operator_and_one_that_fits_nothing_is_refused(shop):
    assert shop(approval=lambda amount: 1 / 0).run_sync("go").pending[0].operator
    for bad in (lambda a, b: True, "admin"):
        with pytest.raises(ConfigError, match="approval"):
            shop(approval=bad)


def test_a_call_with_bad_arguments_bothers_nobody(shop):
    assert "Invalid arguments" in shop(Call("refund", {"order": 1})).run_sync("go").output


def test_a_user_can_neither_decide_for_an_operator_nor_edit_their_way_past_one(shop, paid):
    agent = shop(approval=lambda amount: "operator" if amount > 100 else True)
    thread = agent.thread("t", "ada")
    assert not agent.run_sync("go", thread="t", user="ada").pending[0].operator
    thread.approve_sync(arguments={"order": "A1", "amount": 5000})
    (again,) = agent.resume_sync("t", user="ada").pending
    assert (again.operator, again.arguments["amount"], paid) == (True, 5000, [])
    for by in (None, "ada"):
        with pytest.raises(InputError, match="operator"):
            thread.approve_sync(by=by)
    thread.approve_sync(by="olga")
    assert agent.resume_sync("t", user="ada").status == "completed" and paid == [5000]


def test_approving_twice_runs_once_and_a_different_answer_is_refused(shop, paid):
    agent = shop()
    thread, id = agent.thread("t"), agent.run_sync("go", thread="t").pending[0].id
    with pytest.raises(InputError, match="Use approve"):
        thread.answer_sync(id, "yes")
    thread.approve_sync(id), thread.approve_sync(id, by="other")
    agent.resume_sync("t"), thread.approve_sync(id), agent.resume_sync("t")
    with pytest.raises(InputError, match="first answer stands"):
        thread.deny_sync(id)
    assert paid == [50]


def test_approving_after_a_cancel_is_refused(shop, paid):
    agent = shop()
    id = agent.run_sync("go", thread="t").pending[0].id
    assert agent.thread("t").cancel_sync()
    with pytest.raises(NotFound, match="waiting for nothing"):
        agent.thread("t").approve_sync(id)
    assert (agent.resume_sync("t").status, paid) == ("cancelled", [])
    assert "it was not run" in agent.thread("t").history_sync()[-1].text


def test_a_message_that_is_cancelled_in_the_queue_never_reaches_the_model(shop, make, store):
    agent = shop()
    agent.run_sync("go", thread="t"), agent.send_sync("oops", thread="t", message_id="m")
    assert agent.thread("t").cancel_sync("m")
    with perdure.open(store) as opened:
        assert opened.threads()[0].status == "waiting"
    agent.thread("t").deny_sync()
    make(model := ScriptedModel(["a", "b"])).run_sync("next", thread="t")
    assert "oops" not in model.requests[-1].text and "stopped" not in model.requests[-1].text


async def test_of_an_approval_and_a_denial_that_race_exactly_one_stands(shop, paid):
    agent = shop()
    thread, id = agent.thread("t"), (await agent.run("go", thread="t")).pending[0].id
    yes, no = await asyncio.gather(thread.approve(id), thread.deny(id), return_exceptions=True)
    assert {type(yes), type(no)} == {type(None), Conflict}
    await agent.resume("t")
    assert paid == ([50] if yes is None else [])


def test_an_expired_approval_cannot_be_given(shop, paid):
    agent = shop(approval_timeout=0.3)
    agent.run_sync("go", thread="t")
    until(lambda: not agent.thread("t").pending_sync())
    with pytest.raises(InputError, match="expired"):
        agent.thread("t").approve_sync(
            f"call-{events(spec_of(agent).store, 't', ev.Asked)[0].sources[0].first}-0"
        )
    assert "in time" in agent.resume_sync("t").output and paid == []


async def test_a_serving_agent_goes_on_by_itself_after_an_approval_or_its_expiry(shop, paid, store):
    async with shop() as patient:
        await patient.run("go", thread="t")
        await patient.thread("t").approve()
        await eventually(lambda: events(store, "t", ev.TurnEnded))
    async with shop(approval_timeout=0.2) as hasty:
        await hasty.run("go", thread="u")
        await eventually(lambda: events(store, "u", ev.TurnEnded))
    assert paid == [50]


@pytest.mark.parametrize("deploy", ["removed", "new option", "new requirement", "no approval"])
def test_a_deploy_while_a_call_waits_never_runs_what_was_not_shown(make, shop, paid, deploy):
    def optional(order: str, amount: int, currency: str = "EUR") -> str:
        return "paid in " + currency

    def required(order: str, amount: int, currency: str) -> str:
        return "paid"

    shop().run_sync("go", thread="t")
    changed = {"new option": [optional], "new requirement": [required]}.get(deploy, [])
    agent = make(script(), tools=[tool(name="refund")(function) for function in changed])
    agent = shop(approval=False) if deploy == "no approval" else agent
    assert agent.resume_sync("t").status == "waiting"
    agent.thread("t").approve_sync()
    reply = agent.resume_sync("t")
    if deploy == "new option":
        assert reply.status == "waiting"
        agent.thread("t").approve_sync()
        reply = agent.resume_sync("t")
    said = {"removed": "no tool named", "new option": "in EUR", "new requirement": "Invalid arg"}
    assert said.get(deploy, "paid 50") in reply.output


def test_a_turn_that_waited_keeps_the_output_type_that_it_was_sent_with(make):
    go = tool(name="go", approval=True)(lambda: "ok")
    make([Call("go")], tools=[go], output=int).run_sync("go", thread="t")
    deployed = make(['{"value": 7}'], tools=[go], output=list[str])
    deployed.thread("t").approve_sync()
    assert deployed.resume_sync("t").output == 7


@pytest.mark.parametrize(
    ("options", "asks_first", "asks_again"),
    [("approval=True", 1, 1), ("approval=True, on_crash='rerun'", 1, 0), ("on_crash='ask'", 0, 1)],
)
@pytest.mark.slow(any_store=True)
def test_a_crash_inside_a_call_asks_again_unless_the_tool_says_otherwise(
    folder, options, asks_first, asks_again
):
    folder.write(f"""
        @tool({options})
        def pay(call: ToolContext) -> str:
            return die() if trace(call.idempotency_key) == 1 else "paid"
        agent = Agent(ScriptedModel(lambda r: "".join(results(r)) or Call("pay")), tools=[pay])
    """)
    run = ("run", "go", "--agent", "app:agent", "--thread", "t", "--message-id", "m", "--json")
    if asks_first:
        assert folder.perdure(*run).returncode == 3
        assert folder.command("approve", "t").returncode == 0
    assert folder.perdure(*run).returncode == KILLED
    if asks_again:
        assert json.loads(folder.perdure(*run).stdout)["pending"][0]["kind"] == "rerun"
        assert json.loads(folder.command("pending", "--json").stdout)["tool"] == "pay"
        assert len(folder.lines()) == 1 and folder.command("approve", "t").returncode == 0
    assert json.loads(folder.perdure(*run).stdout)["output"] == "paid"
    assert len(folder.lines()) == 2 and len(set(folder.lines())) == 1


def test_ask_user_parks_for_an_answer(make):
    agent = make(script(Call("ask_user", {"question": "Which size?"})), tools=[ask_user])
    (pending,) = agent.run_sync("go", thread="t").pending
    assert (pending.kind, pending.arguments) == ("question", {"question": "Which size?"})
    with pytest.raises(InputError, match="Use answer"):
        agent.thread("t").approve_sync()
    agent.thread("t").answer_sync(None, "Large.")
    assert agent.resume_sync("t").output == "Large."


def test_chat_asks_inline(folder):
    folder.write("""
        @tool(approval=True)
        def pay(amount: int) -> str:
            return f"paid {amount}"
        def script(request):
            last = request.messages[-1]
            return last["content"] if last["role"] == "tool" else Call("pay", {"amount": 9})
        agent = Agent(ScriptedModel(script), tools=[pay])
    """)
    typed = 'go\ny\ngo\nok\nn not now\ngo\n{oops\n{"amount": 2}\ngo\n/cancel\n'
    chat = folder.perdure("chat", "--agent", "app:agent", input=typed)
    assert chat.returncode == 0 and 'pay {"amount": 9}' in chat.stderr
    assert all(text in chat.stdout for text in ("paid 9", "Their reason: not now", "paid 2"))
    assert folder.command("pending").stdout == ""
