"""What a turn waits for. `catch_up_s` is an hour wherever a wait must not happen at all."""

import asyncio

import pytest
from kit.memories import extractor
from kit.programs import KILLED
from kit.promises import events
from kit.stores import erase
from kit.waiting import eventually, forever

from perdure import Limits
from perdure.components import Component, Effect, Memory
from perdure.components.memory.events import ExtractionFinished
from perdure.runtime.effects import EffectRuntime
from perdure.store.location import open_store
from perdure.testing import Fail, Remember, ScriptedModel

HOUR_S = 3600
BRIEF = Limits(follow_up_s=0, backoff_s=0.001)


class Endless(Component):
    """Has follow-up work that never ends, and has nothing to do with memory."""

    name = "endless"

    def follow_up(self, state, moment):
        return [Effect("endless", forever)]


def ok(request):
    return "ok"


def turns(model):
    return [request for request in model.requests if not request.purpose]


async def seconds(agent, thread):
    start = asyncio.get_running_loop().time()
    await agent.run("note tea.", thread=thread)
    return asyncio.get_running_loop().time() - start


@pytest.mark.parametrize("thread", ["t", "u"])
async def test_a_turn_waits_for_extraction_but_not_for_other_follow_up_work(make, thread):
    async def slowly(request):
        await asyncio.sleep(0.2)
        return extractor(request)

    model = ScriptedModel(ok, side=slowly)
    parts = [Memory(catch_up_s=HOUR_S), Endless()]
    async with make(model, components=parts, limits=BRIEF) as agent, asyncio.timeout(30):
        await agent.run("note tea.", thread="t")
        await agent.run("hello", thread=thread)
    assert [request.purpose for request in model.requests[:3]] == ["", "extraction", ""]
    assert ("Has tea" in turns(model)[1].text) == (thread == "u")


async def test_a_turn_does_not_wait_for_the_follow_up_work_of_an_agent_without_memory(make):
    other = make(ok, name="other", components=[Endless()], limits=BRIEF)
    agent = make(ok, components=[Memory(catch_up_s=HOUR_S)])
    async with other, asyncio.timeout(30):
        await other.run("hello")
        assert (await agent.run("hi")).output == "ok"


@pytest.mark.parametrize("threads", ["tttt", "tuuu", "tuvw"])
@pytest.mark.slow
async def test_a_hung_extraction_is_waited_for_once_and_not_on_every_turn(make, threads):
    model = ScriptedModel(ok, side=forever)
    async with make(model, components=[Memory(catch_up_s=2)], limits=BRIEF) as agent:
        taken = [await seconds(agent, thread) for thread in threads]
    assert min(taken[2:]) < 1


@pytest.mark.slow(any_store=True)
def test_a_restart_does_not_renew_the_wait_for_a_hung_extraction(make):
    def start(catch_up_s, follow_up_s):
        limits = Limits(follow_up_s=follow_up_s)
        model = ScriptedModel(ok, side=forever)
        return make(model, components=[Memory(catch_up_s=catch_up_s)], limits=limits)

    start(0, follow_up_s=2.5).run_sync("note tea.", thread="t")
    assert min(asyncio.run(seconds(start(2, follow_up_s=0), thread)) for thread in "uv") < 1


@pytest.mark.slow(any_store=True)
async def test_the_time_since_a_crash_does_not_count_against_an_extraction(make, folder):
    folder.write("""
        agent = Agent(ScriptedModel(["ok"], side=lambda _: die()), components=[Memory()])
        agent.run_sync("note tea.")
    """)
    assert folder.run("app.py").returncode == KILLED
    await asyncio.sleep(3)  # the time itself is what is under test
    model = ScriptedModel(ok, side=extractor)
    async with make(model, components=[Memory(catch_up_s=3)]) as agent:
        await agent.run("hi")  # the scheduler and this turn's wait both start the crashed thread
    assert "Has tea" in turns(model)[0].text


@pytest.mark.slow(any_store=True)
async def test_turns_wait_again_once_the_extractor_has_recovered(make, store):
    recovered = asyncio.Event()

    async def side(request):
        await recovered.wait()
        await asyncio.sleep(0.1)
        return extractor(request)

    model = ScriptedModel(ok, side=side)
    async with make(model, components=[Memory(catch_up_s=2)], limits=BRIEF) as agent:
        await agent.run("note tea.", thread="t")
        await agent.run("hi", thread="u")
        recovered.set()
        await eventually(lambda: events(store, "t", ExtractionFinished))
        await agent.run("note jam.", thread="t")
        await agent.run("hi", thread="v")
    assert "Has jam" in turns(model)[-1].text


def test_an_extraction_that_failed_is_tried_again_before_a_turn_in_another_thread(make):
    answer = Remember("Likes tea.", "I like tea")
    model = ScriptedModel(ok, side=[Fail(401), answer])
    agent = make(model, components=[Memory(catch_up_s=HOUR_S)])
    agent.run_sync("I like tea", thread="t")
    agent.run_sync("hi", thread="u")
    assert "Likes tea" in turns(model)[1].text


async def test_a_turn_outlives_the_erasure_of_a_thread_that_it_waits_for(make, store, monkeypatch):
    agent = make(ok, components=[Memory()])
    await agent.run("note tea.", thread="gone")
    db = await open_store(store)
    listed = await db.list_logs(kind="thread")
    await erase(db, "local", logs=[log.id for log in listed])
    await db.close()

    async def stale_list(self):
        return listed

    monkeypatch.setattr(EffectRuntime, "threads_with_follow_ups", stale_list)
    assert (await agent.run("hello", thread="t")).output == "ok"
