"""P6 and P7: any sequence of changes, against a plain model of what must be remembered."""

import asyncio
import contextlib
import copy
import itertools
import shutil
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from kit.memories import extractor
from kit.promises import check_store
from kit.stores import traces

import perdure
from perdure import Agent
from perdure.components import Memory
from perdure.components.memory.memory_index import MemoryIndex
from perdure.runtime import blocking
from perdure.testing import ScriptedModel

threads = st.sampled_from("abc")
picks = st.integers(0, 50)


class Memories(RuleBasedStateMachine):
    """Each memory is known by the word that it began with, which no other ever has."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.stack = contextlib.ExitStack()
        self.words = (f"zq{n:03}" for n in itertools.count())
        self.active = {}  # to its word today
        self.past = []  # `active` before each change that can be undone
        self.thread_of = {}
        self.gone = []
        self.said_twice = set()  # in two threads, each of which has its own extractor's reply
        self.together = None
        self.open(self.folder / "0" / "db")
        self.db.add_memory("Has bystander.", user="bob")

    def open(self, path):
        self.stack.close()
        self.path, self.db = path, self.stack.enter_context(perdure.open(path))
        model = ScriptedModel(lambda _: "ok", side=self.side)
        self.agent = Agent(model, components=[Memory(catch_up_s=0)], store=path)
        self.requests = model.requests

    async def side(self, request):
        if self.together:
            await self.together.wait()
        return extractor(request)

    def teardown(self):
        self.stack.close()
        blocking.wait(check_store(self.path, [self.agent]))
        shutil.rmtree(self.folder)

    def pick(self, number):
        name = sorted(self.active)[number % len(self.active)]
        return name, next(m.id for m in self.db.memories() if self.active[name] in m.text)

    def learned(self, word, thread, instead_of=None):
        self.past.append(copy.copy(self.active))
        self.active.pop(instead_of, None)
        self.active[word], self.thread_of[word] = word, thread

    def erased(self, names, still_said=()):
        self.gone += [f"has {name}" for name in names if name not in still_said]
        self.active = {name: word for name, word in self.active.items() if name not in names}
        self.past = []

    @rule(thread=st.none() | threads)
    def add(self, thread):
        word = next(self.words)
        if thread:
            self.agent.run_sync(f"note {word}.", thread=thread)
        else:
            self.db.add_memory(f"Has {word}.")
        self.learned(word, thread)

    @precondition(lambda self: self.active)
    @rule(number=picks, thread=threads, crash=st.sampled_from([None, "before", "after"]))
    def supersede(self, number, thread, crash):
        """A crash is a copy of the store's files, taken at that point, which is then opened."""
        name, word, plain = self.pick(number)[0], next(self.words), MemoryIndex.change
        target = self.folder / word

        async def change(*arguments):
            if crash == "after":
                await plain(*arguments)
            shutil.copytree(self.path.parent, target, ignore=shutil.ignore_patterns("*-shm"))
            await plain(*arguments)

        MemoryIndex.change = change if crash else plain
        try:
            self.agent.run_sync(f"swap {self.active[name]} for {word}.", thread=thread)
        finally:
            MemoryIndex.change = plain
        if crash:
            self.open(target / "db")
            assert len(self.db.memories()) == len(self.active)
            self.agent.resume_sync(thread)
        self.learned(word, thread, name)

    @rule(number=st.none() | picks)
    def extract_at_once(self, number):
        name = self.pick(number)[0] if number is not None and self.active else None
        words = [next(self.words), next(self.words)] if name else [next(self.words)] * 2
        verb = f"swap {self.active[name]} for" if name else "note"

        async def both():
            self.together = asyncio.Barrier(2)
            async with self.agent as agent:
                await asyncio.gather(
                    *(agent.run(f"{verb} {w}.", thread=t) for w, t in zip(words, "ab", strict=True))
                )
            self.together = None

        blocking.wait(both())
        self.said_twice |= set() if name else {words[0]}
        (won,) = [m for m in self.db.memories() if m.text[4:-1] in words]
        self.learned(won.text[4:-1], won.thread, name)

    @precondition(lambda self: self.active)
    @rule(number=picks, deletes=st.booleans())
    def edit_or_delete(self, number, deletes):
        name, id = self.pick(number)
        self.past.append(copy.copy(self.active))
        if deletes:
            self.db.delete_memory(id)
            del self.active[name]
        else:
            self.active[name] += "e"
            self.db.edit_memory(id, f"Has {self.active[name]}.")

    @precondition(lambda self: self.past)
    @rule()
    def undo(self):
        self.db.undo_memory()
        self.active = self.past.pop()

    @precondition(lambda self: self.active)
    @rule(number=picks)
    def forget_memory(self, number):
        name, id = self.pick(number)
        self.db.forget(user="local", memory=id)
        self.erased([name])

    @rule(thread=threads, keep=st.booleans())
    def forget_thread(self, thread, keep):
        if thread in [found.id for found in self.db.threads()]:
            self.db.forget(user="local", thread=thread, keep_memories=keep)
            names = [name for name, source in self.thread_of.items() if source == thread]
            self.thread_of |= dict.fromkeys(names)
            self.erased([] if keep else names, self.said_twice)

    @rule(thread=threads)
    def a_thread_is_told_nothing_that_was_deleted_or_erased(self, thread):
        self.agent.run_sync("ok", thread=thread)
        told = self.requests[-1].text.lower()
        assert not any(f"{text}." in told for text in self.gone)
        assert all(word in told for name, word in self.active.items())

    @invariant()
    def the_store_agrees(self):
        memories = self.db.memories()
        assert sorted(m.text for m in memories) == sorted(f"Has {w}." for w in self.active.values())
        for memory in memories:
            assert memory.thread == self.thread_of[memory.text[4:9]]
            assert bool(memory.quote) == bool(memory.thread)
        assert [m.text for m in self.db.memories(user="bob")] == ["Has bystander."]
        assert not [text for text in self.gone if traces(self.path, text)]


TestMemories = Memories.TestCase
TestMemories.settings = settings(max_examples=12, stateful_step_count=20)
