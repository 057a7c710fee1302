"""What one agent holds open on one event loop: its store, connections, sessions and scheduler.

An engine is open while anything uses it: a call, a runner, or `async with agent`. Without the last,
a thread runs only while a caller waits for it or follow-up work remains. With it the engine
serves: its scheduler runs every thread of the agent that owes work, whoever is waiting.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from perdure.core.component import C
from perdure.core.log import LogInfo
from perdure.models.pool import Pool
from perdure.runtime.model_client import ModelClient
from perdure.runtime.owner_protocols import ChildHost
from perdure.runtime.relay import Relay
from perdure.runtime.resolved_models import ResolvedModels
from perdure.runtime.scheduler import Scheduler
from perdure.runtime.served_names import SERVED_NAMES
from perdure.runtime.session import ThreadSession
from perdure.runtime.session_pool import SessionPool
from perdure.runtime.spec import AgentSpec
from perdure.runtime.subscription import Subscription
from perdure.store.contract import Store
from perdure.store.location import open_store
from perdure.system.clock import END_OF_TIME_MS
from perdure.system.concurrency import in_thread


class Engine:
    """Get one from `Engines.open`. It is the host of its sessions and their runners."""

    # Set by `_open_store`
    store: Store
    relay: Relay
    scheduler: Scheduler
    # Set by `resolve_models`
    model_client: ModelClient

    def __init__(
        self,
        spec: AgentSpec,
        make_children: "Callable[[Engine], ChildHost]",
        on_close: Callable[[], object],
    ) -> None:
        self.spec = spec
        self.children = make_children(self)
        self.sessions = SessionPool(self, lambda log: ThreadSession(self, self.relay, log))
        self._on_close = on_close
        self._references = 0
        self._serve_blocks = 0  # open `async with agent` blocks
        self._blocking_calls: Counter[str] = Counter()  # those under way, by user
        self._pool = Pool.join()
        self._store_lock = asyncio.Lock()
        self._shared: dict[object, Any] = {}

    @property
    def serving(self) -> bool:
        """Whether `async with agent` is open on this event loop."""
        return self._serve_blocks > 0

    @property
    def resolved(self) -> bool:
        """Whether `resolve_models` has succeeded."""
        return hasattr(self, "model_client")

    async def resolve_models(self) -> None:
        """Set up `model_client`. Raises ConfigError if the models cannot serve this agent."""
        if self.resolved:
            return
        spec = self.spec
        spec.models = spec.models or await in_thread(
            lambda: ResolvedModels(spec.policy, spec.mount, spec.lock_file)
        )
        if not self.resolved:  # another caller may have got here first
            self.model_client = ModelClient(spec.models, self._pool, spec.limits)

    def session(self, log: LogInfo) -> contextlib.AbstractContextManager[ThreadSession]:
        """Open the session through which a thread is run and waited for."""
        return self.sessions.open(log)

    def subscribe(self, log: LogInfo, position: int) -> Subscription:
        """Follow a thread from just after `position`, with no effect on how it runs."""
        return Subscription(self.store, self.relay, log, position)

    def require_own_name(self) -> None:
        """Raise ConfigError if another agent with this one's name is serving the store."""
        SERVED_NAMES.require_free(self.store, self.spec.name, self.spec.mount)

    @contextlib.asynccontextmanager
    async def serve(self) -> AsyncIterator[None]:
        """Run all of the agent's owed work in the background, and drain it on leaving."""
        await self.resolve_models()
        with SERVED_NAMES.claim(self.store, self.spec.name, self.spec.mount):
            self._serve_blocks += 1
            self.scheduler.start_scanning()
            orderly = False
            try:
                yield
                orderly = True
            finally:
                self._serve_blocks -= 1
                if not self.serving:
                    self.scheduler.stop_scanning()
                    await self.sessions.stop_background_work(orderly=orderly)

    async def run_follow_ups(self, log: LogInfo) -> None:
        """Run a thread's follow-up work, for as long as the agent's limits allow."""
        await self.start_follow_ups(log)
        await self.sessions.finish_follow_ups(self.spec.limits.follow_up_s, log.owner)

    # The rest of the `SessionHost` protocol, which documents these methods

    def shared(self, key: object, make: Callable[[], C]) -> C:
        if key not in self._shared:
            self._shared[key] = make()
        return cast(C, self._shared[key])

    async def start_follow_ups(self, log: LogInfo) -> None:
        await self.scheduler.dispatch([log])

    async def threads_with_follow_ups(self, own: LogInfo) -> list[LogInfo]:
        # On a server that takes one request at a time, a wait for the thread's own follow-ups
        # would be felt. It is not needed either, since the model can see that thread's messages.
        serial = any(endpoint.serial_key for endpoint in self.model_client.models.endpoints())
        found = []
        for log in await self.store.owed(None, END_OF_TIME_MS, owner=own.owner, kind=own.kind):
            session = self.sessions.get(log.id)
            following_up = session is not None and session.following_up
            if log.id == own.id:
                wanted = following_up and not serial
            else:
                can_run = log.leased or log.agent == self.spec.name
                wanted = can_run and log.status in ("idle", "failed")
            if wanted:
                # A row that was read before the runner's first commit ends as the previous runner
                # left it, so the thread is reported as not running.
                runner = session.runner if session else None
                has_begun = following_up and runner and log.head > runner.start_head
                starting = session is not None and session.task is not None and not has_begun
                found.append(replace(log, leased=False) if starting else log)
        return found

    def runner_failed(self, log: LogInfo) -> None:
        self.scheduler.pause(log)

    @contextlib.asynccontextmanager
    async def keep_open(self, log: LogInfo) -> AsyncIterator[None]:
        self._references += 1
        try:
            with self.sessions.open(log):
                yield
        finally:
            await self._release()

    # Opening and closing

    async def _open_store(self) -> None:
        async with self._store_lock:
            if not hasattr(self, "store"):
                given = self.spec.store
                self.store = (
                    given
                    if isinstance(given, Store)
                    else await open_store(given, cache=self.spec.aggregates)
                )
                if self.store is not given:  # so that a server's searches use it too
                    self.store.embedder = self.spec.mount.embedder
                self.relay = Relay(self.store, self.sessions.runner_of)
                self.scheduler = Scheduler(self.store, self.spec.name)
                self.scheduler.register(self.spec.kind, self.sessions)

    async def _release(self) -> None:
        self._references -= 1
        if self._references:
            return
        self._on_close()
        if hasattr(self, "relay"):
            self.relay.close()
        async with contextlib.AsyncExitStack() as closing:
            if hasattr(self, "store") and self.store is not self.spec.store:
                closing.push_async_callback(self.store.close)
            closing.push_async_callback(self._pool.leave)
            for resource in self._shared.values():
                closing.push_async_callback(resource.aclose)


class Engines:
    """An agent's engines, one for each event loop that uses the agent.

    `make_children` gives each engine the object that runs its child agents.
    """

    def __init__(self, spec: AgentSpec, make_children: Callable[[Engine], ChildHost]) -> None:
        self.spec = spec
        self._make_children = make_children
        self._by_loop: dict[asyncio.AbstractEventLoop, Engine] = {}
        self._serve_blocks: dict[asyncio.AbstractEventLoop, list[contextlib.AsyncExitStack]] = {}

    async def enter_serving(self) -> None:
        """Begin an `async with` block, within which the engine runs all owed work."""
        async with contextlib.AsyncExitStack() as stack:
            engine = await stack.enter_async_context(self.open())
            await stack.enter_async_context(engine.serve())
            self._serve_blocks.setdefault(asyncio.get_running_loop(), []).append(stack.pop_all())

    async def exit_serving(self, *raised: Any) -> None:
        """End the running event loop's latest such block. `raised` is as for `__aexit__`."""
        loop = asyncio.get_running_loop()
        stack = self._serve_blocks[loop].pop()
        if not self._serve_blocks[loop]:
            del self._serve_blocks[loop]
        await stack.__aexit__(*raised)

    def current(self) -> Engine | None:
        """Return the running event loop's engine, if one is open."""
        return self._by_loop.get(asyncio.get_running_loop())

    @contextlib.asynccontextmanager
    async def open(self, *, with_store: bool = True) -> AsyncIterator[Engine]:
        """Give the running event loop's engine, which closes when its last user leaves."""
        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            forget = partial(self._by_loop.pop, loop)
            self._by_loop[loop] = Engine(self.spec, self._make_children, forget)
        engine = self._by_loop[loop]
        engine._references += 1
        try:
            if with_store:
                await engine._open_store()
            yield engine
        finally:
            await engine._release()

    @contextlib.asynccontextmanager
    async def finish_before_exit(self, user: str) -> AsyncIterator[None]:
        """Leave none of the user's work running after the block, since the program may end there.

        Follow-up work gets `Limits.follow_up_s` to finish, or no time if the block raised.
        """
        timeout_s = 0.0
        async with self.open(with_store=False) as engine:
            engine._blocking_calls[user] += 1
            try:
                yield
                timeout_s = self.spec.limits.follow_up_s
            except GeneratorExit:  # a stream was closed early, which is no failure
                timeout_s = self.spec.limits.follow_up_s
                raise
            finally:
                try:
                    await engine.sessions.wait_for_follow_ups(timeout_s, user)
                finally:
                    engine._blocking_calls -= Counter([user])
                    if not engine._blocking_calls[user]:  # otherwise the last call stops the work
                        await engine.sessions.finish_follow_ups(0, user)
