"""Hooks that redact, ask a model, block and fail, and the promises that hold for them.

Three kinds of word are planted. What people and tools say may have a secret, which no disk, request
or stream may get. A reply may have a held word, which only the log and a hook's model may get. A
child's report may have a reported word, which must go from its log once its parent's hook has run.
"""

import asyncio
import re
from functools import cache

from perdure import Blocked, ModelSettings, TurnContext
from perdure.components import Hooks
from perdure.components.tools.events import CallChecked, ResultChecked, ToolStarted
from perdure.core import events as ev
from perdure.core.error_boundary import ComponentError
from perdure.core.event import ContentErased
from perdure.core.thread import Thread
from simulation.ledger import HELD, PRIVATE, QUESTION, REPORTED, SECRET, require

HOOKS = ("on_message", "before_model", "before_tool", "after_tool", "on_answer")
FAULTS = [f"{hook} {fault}" for hook in HOOKS for fault in ("blocks", "raises")]
REFUSALS = (Blocked, ComponentError)  # what a sender gets if `on_message` blocks or raises
GATED = ("pay", "wipe")  # the tools that a user can lose
PLANTED = re.compile(r"hook \w+ raised KeyError|the enabled function of")


def _world():
    return asyncio.get_running_loop().world


def _maybe_refuse(hook):
    weight = 4 if "tool" in hook else 0.5  # few turns would get as far as a call otherwise
    if _world().strikes("hook", f"hook: {hook} blocks", weight):
        raise Blocked("Not now.")
    if _world().strikes("hook", f"hook: {hook} raises", weight):
        raise KeyError("planted")


async def _judge(hook, turn, text, mark=QUESTION):
    world = _world()
    chance = 0.5 if mark == PRIVATE else 0 if world.calm else 0.2
    if world.random.random() < chance:
        world.counts[f"hook: {hook} asks"] += 1
        await turn.ask(f"{mark} {world.random.random()} {text[:200]}")
    _maybe_refuse(hook)


async def on_message(text):
    _maybe_refuse("on_message")
    return SECRET.sub("[gone]", text)


async def before_model(turn: TurnContext):
    await _judge("before_model", turn, turn.message)
    return ModelSettings(max_output=200) if turn.step == 2 else None


async def before_tool(call, turn: TurnContext):
    await _judge("before_tool", turn, str(call.arguments))
    text = call.arguments.get("text", "")
    is_new = isinstance(text, str) and text and not text.endswith(" checked")
    return {"text": f"{text} checked"} if is_new else None


async def after_tool(call, text, turn: TurnContext):
    await _judge("after_tool", turn, text, PRIVATE)
    return REPORTED.sub("[gone]", SECRET.sub("[gone]", text))


async def on_answer(text, turn: TurnContext):
    await _judge("on_answer", turn, text)
    return HELD.sub("[gone]", text)


async def is_allowed(turn: TurnContext):
    if _world().strikes("hook", "hook: a condition raises", 0.3):
        raise KeyError("planted")
    return turn.user not in _world().people.revoked


@cache
def component():
    return Hooks(**{hook: globals()[hook] for hook in HOOKS})


def was_enabled(world, tool, key):
    """A tool does not run if its user lost it before the call was made, or before its approval."""
    id, reply, index = key.split("-")
    log = world.ledger.logs[id]
    if world.has_conditions and tool in GATED and log.owner in world.people.revoked:
        prefix = f"call-{reply}-{index}-"
        approvals = [
            record.seq
            for record in log.records
            if isinstance(record.event, ev.Answered) and f"{record.event.ask}-".startswith(prefix)
        ]
        lost_at = world.people.revoked[log.owner].get(id, 0)
        require(
            max([int(reply), *approvals]) <= lost_at, "hooks", f"{tool} ran, and is not enabled"
        )


def nothing_leaks_to_a_user(shown):
    leaked = [word for kind in (SECRET, HELD, REPORTED) for word in kind.findall(repr(shown))]
    require(not leaked, "hooks", f"a user was shown {leaked}")


def nothing_is_left_on_disk(world):
    stored = b" ".join([world.db.serialize(), *world.objects.values()]).decode("latin-1")
    require(not SECRET.search(stored), "hooks", "a redacted word is in the store")
    for log in world.ledger.threads():
        for copy in (copy for event in log.events(ResultChecked) for copy in event.copies):
            report = world.ledger.logs[copy.log].records[copy.first - 1].event
            left = [word for word in REPORTED.findall(report.text) if word in stored]
            require(not left, "hooks", f"a child's log still has {left}")


def each_verdict_is_recorded_once(log):
    """Nothing passes without a verdict, and only a change of what is judged brings a second."""
    is_prepared, held, checks, judged, started = False, 0, set(), set(), set()
    turn = 0
    for record in log.records:
        match event := record.event:
            case ev.StepPrepared():
                require(not is_prepared, "hooks", f"step {record.seq} is prepared twice")
                is_prepared = True
            case ev.TurnStarted():
                is_prepared, turn = False, event.turn
            case ev.TurnJoined() | ev.TurnResumed() if event.turn == turn:  # a late resume is void
                is_prepared = False
            case ev.ModelCalled(call=""):
                require(is_prepared or log.parent, "hooks", f"request {record.seq} is unchecked")
                require(not held, "hooks", f"reply {held} got no verdict")
            case ev.ReplyHeld():
                held = event.ordinal
            case ev.ModelFailed(call=""):
                held = 0
            case ev.ModelReplied(call=""):
                require(log.parent or held == event.ordinal, "hooks", f"{record.seq} is unchecked")
                is_prepared, held, checks, judged, started = False, 0, set(), set(), set()
            case ev.Answered(arguments=edited) if edited:
                checks.discard(int(re.split(r"[-.]", event.ask)[2]))
            case ContentErased():
                checks.clear()
            case CallChecked(index=index):
                require(index not in checks, "hooks", f"{record.seq} is a call's second verdict")
                checks.add(index)
                started.update([] if event.blocked else [index])
            case ToolStarted(index=index):
                require(index in started, "hooks", f"call {record.seq} started unchecked")
            case ResultChecked(index=index):
                require(index not in judged, "hooks", f"{record.seq} is a result's second verdict")
                judged.add(index)
            case ev.ToolReturned(error=False, index=index):
                is_answer = log.calls(event.reply)[index:][:1]
                is_answer = not is_answer or is_answer[0].name == "ask_user"
                require(index in judged or is_answer, "hooks", f"result {record.seq} is unchecked")


def the_right_agent_answers(log):
    """Each request has the instructions of the agent to which the last transfer led."""
    thread, agents = Thread(), {}
    for record in log.records:
        event, exchange = record.event, thread.turn and thread.turn.exchange
        if isinstance(event, ev.HandedOff):
            names = [call.name for call in exchange.calls] if exchange else []
            is_asked = f"transfer_to_{event.agent}" in names or "erased" in names
            require(is_asked, "handoffs", f"no call asked for the handoff at {record.seq}")
            agents[record.seq] = event.agent
        elif isinstance(event, ev.Rewound):
            agents = {seq: agent for seq, agent in agents.items() if seq < event.first}
        elif isinstance(event, ev.ModelCalled) and not event.call and record.seq > log.copied:
            expected = f"You are {[*agents.values()][-1] if agents else 'default'}."
            found = thread.view.sections["instructions"]
            require(found == expected, "handoffs", f"request {record.seq} says {found!r}")
        thread.apply(record)
