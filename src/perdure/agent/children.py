"""Running the threads of child agents, in their parent's store.

Only the parent's tool call ever runs a child's thread. The scheduler never starts one.
"""

import contextlib
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from msgspec.structs import replace

from perdure.core import events as ev
from perdure.core.event import Event
from perdure.core.log import THREAD, HeadMoved, LogInfo
from perdure.core.request import ModelInfo
from perdure.core.thread import Thread
from perdure.errors import NotFound
from perdure.runtime.children import ChildAbandoned, ChildStarted
from perdure.runtime.engine import Engine, Engines
from perdure.runtime.outcomes import TurnRef
from perdure.runtime.spec import AgentSpec
from perdure.store.contract import LogStatus
from perdure.system.clock import now_ms
from perdure.threads import cancellation
from perdure.threads.submit import post


class ChildRunner:
    """Runs the children of one engine. It implements `ChildHost`, which documents its methods."""

    def __init__(self, parent: Engine) -> None:
        self._parent = parent

    async def run(
        self,
        parent: LogInfo,
        child: AgentSpec,
        started: ChildStarted,
        task: ev.MessageReceived,
        answers: Sequence[ev.Answered],
        *,
        record: Callable[[Event], Awaitable[None]],
        picked: ModelInfo | None,
    ) -> Thread:
        store = self._parent.store
        child_engine = self._parent.shared(child, lambda: _child_engine(child, self._parent))
        address = (THREAD, parent.owner, started.thread)
        if not await store.find(parent.id, started.key()):
            await store.open_log(*address, agent=started.agent, parent=parent.id)
            await record(started)
        if (log := await store.find_log(*address)) is None:
            raise NotFound(f"The thread {started.thread!r} has been erased.")
        async with child_engine.open() as engine:  # it stays open for as long as the parent's does
            if child.shares_parents_model and picked and picked.own_credentials:
                task = replace(task, model=picked.id)
                engine.model_client.models.assign(log.id, task.id, picked)
        turn = await self._post_task(log, task)
        for answer in answers:
            await post(store, log.id, answer)
        with (
            self._parent.session(parent) as parent_session,
            engine.session(log) as session,
            parent_session.adopt(session),
        ):
            await session.wait_for_turn(turn, background=True)
            return await session.peek()

    async def abandon(self, owner: str, thread: str) -> ChildAbandoned:
        return await cancellation.abandon_child(self._parent.store, owner, thread)

    async def _post_task(self, log: LogInfo, task: ev.MessageReceived) -> TurnRef:
        """Make the task the first event of the child's log, unless it is there already."""
        store = self._parent.store
        if not log.head:
            with contextlib.suppress(HeadMoved):
                status = LogStatus("running", now_ms())
                await store.append(log.id, [task], expected_head=0, status=status)
        if (stored := await store.find(log.id, task.key())) is None:
            raise NotFound(f"The thread {log.name!r} was abandoned before it had its task.")
        return TurnRef(stored.seq, task.id)


class BorrowedEngine:
    """The engine of an agent that runs on the store of the log which awaits it.

    Args:
        original: The agent's spec, which is given the models once they are resolved.
        engines: Those of a copy of that spec. Their engine stays open until `aclose`. They may also
            be the original's own, which are not held: that may be the awaiting log's very engine,
            which could then never close.
    """

    def __init__(self, original: AgentSpec, engines: Engines) -> None:
        self.engines = engines
        self._original = original
        self._cleanup = contextlib.AsyncExitStack()
        self._kept: Engine | None = None

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Engine]:
        """Give the engine, with its models resolved."""
        async with self.engines.open() as engine:
            if self._kept is None and self.engines.spec is not self._original:
                self._kept = engine
                await self._cleanup.enter_async_context(self.engines.open())
            await engine.resolve_models()
            self._original.models = engine.spec.models
            yield engine

    async def aclose(self) -> None:
        await self._cleanup.aclose()


def _child_engine(child: AgentSpec, parent: Engine) -> BorrowedEngine:
    spec = copy.copy(child)  # the child may also be used on its own, with its own store
    spec.store, spec.observers = parent.store, parent.spec.observers
    spec.inherited_limits = parent.spec.period_limits
    return BorrowedEngine(child, Engines(spec, ChildRunner))
