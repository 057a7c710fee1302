"""Two erasures at once."""

import asyncio

from kit.memories import extractor

import perdure
from perdure.components import Memory
from perdure.store.sql.store import SqlStore
from perdure.testing import ScriptedModel


async def test_forgetting_a_memory_ends_though_its_thread_is_erased_meanwhile(
    make, store, monkeypatch
):
    agent = make(ScriptedModel(["ok"], side=extractor), components=[Memory()])
    await asyncio.to_thread(agent.run_sync, "note tea.", thread="t")
    plain = SqlStore.with_children

    async def erase_first(self, owner, logs):
        monkeypatch.setattr(SqlStore, "with_children", plain)
        await db.forget(user="local", thread="t", keep_memories=True)
        return await plain(self, owner, logs)

    async with perdure.open(store) as db:
        [memory] = await db.memories()
        monkeypatch.setattr(SqlStore, "with_children", erase_first)
        await db.forget(user="local", memory=memory.id)
        assert await db.memories(which="all") == await db.threads() == []
