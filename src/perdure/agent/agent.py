"""The agent."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypedDict, Unpack, cast

from perdure.agent import blocking, inputs
from perdure.agent.access import AsyncStore, BlockingStore
from perdure.agent.history import find_thread
from perdure.agent.reply import Receipt, Reply, T, reply_for
from perdure.agent.stream import Narrator, StreamEvent
from perdure.agent.thread import Thread, require_agent
from perdure.components import Compaction, Output
from perdure.components.instructions import Instructions
from perdure.components.tools.component import Tools
from perdure.core.component import Component
from perdure.core.event import Record
from perdure.core.limits import Limits
from perdure.core.log import THREAD
from perdure.core.mount import Mount
from perdure.errors import ConfigError, InputError
from perdure.models.model import Model, Models, as_models
from perdure.runtime import turns
from perdure.runtime.engine import Blueprint, Engine
from perdure.runtime.roster import model_ids
from perdure.runtime.seat import Seat
from perdure.store.location import Location, locate


class TurnOptions(TypedDict, total=False):
    """The keyword arguments that go with a message."""

    thread: str | None
    user: str | None
    message_id: str | None
    context: Any
    model: str | Model | None


class Agent(Generic[T]):
    """A model with instructions and tools, whose conversations survive a crash at any point.

    `model` is "provider:name", a `Model`, or a list: the default, then its fallbacks.
    `instructions` is text, or a function of the turn's context. `deps` reaches tools and is never
    stored; a function or class there is called once per turn with the turn's context.
    """

    def __init__(
        self,
        model: Models,
        *,
        name: str = "default",
        instructions: str | Callable[..., Any] = "",
        tools: Iterable[Callable[..., Any]] = (),
        output: type[T] = str,  # type: ignore[assignment]
        components: Iterable[Component[Any]] = (),
        deps: Any = None,
        store: Location | AsyncStore | BlockingStore = None,
        limits: Limits | None = None,
    ) -> None:
        if output is not str:
            raise ConfigError("output must be str: an agent answers in text.")
        if not isinstance(limits, Limits | None):
            raise ConfigError("limits must be a Limits, as in limits=Limits(max_steps=50).")
        mount = _mount(Instructions(instructions), Tools(tools, deps), components)
        self._blueprint = Blueprint(
            inputs.checked_id(name, "An agent's name"),
            list(dict.fromkeys(as_models(model))),
            mount,
            limits or Limits(),
            store._store if isinstance(store, AsyncStore | BlockingStore) else locate(store),
        )
        self._hosts: dict[asyncio.AbstractEventLoop, list[contextlib.AsyncExitStack]] = {}

    @property
    def name(self) -> str:
        return self._blueprint.name

    def __repr__(self) -> str:
        return f"Agent({self._blueprint.models[0].label!r}, name={self.name!r})"

    async def run(self, message: str, **options: Unpack[TurnOptions]) -> Reply[T]:
        """Answer a message. Raises TurnFailed if the turn fails; `resume` then tries it again.

        No `thread` starts a new one. A `message_id` that is sent again continues or returns its
        turn. `context` is JSON that is kept with the turn, for tools. `model` picks one of the
        agent's models for this turn.
        """
        async with self._submitted(message, options, waits=True) as (engine, seat, ticket):
            return await _reply(engine, seat, ticket)

    def run_sync(self, message: str, **options: Unpack[TurnOptions]) -> Reply[T]:
        """`run`, blocking. It also waits for follow-up work, up to `Limits.follow_up_s`."""

        async def run() -> Reply[T]:
            async with self._settling(options.get("user")):
                return await self.run(message, **options)

        return blocking.wait(run())

    async def stream(
        self, message: str, **options: Unpack[TurnOptions]
    ) -> AsyncGenerator[StreamEvent | Reply[T]]:
        """`run`, yielding text, reasoning and tool activity as they happen, and last the Reply."""
        async with self._submitted(message, options, waits=True) as (engine, seat, ticket):
            narrator, last = Narrator(ticket.turn), None
            async with contextlib.aclosing(turns.watch(engine, seat, ticket, live=True)) as items:
                async for last in items:
                    for event in narrator.tell(last):
                        yield event
            reply = await reply_for(engine.store, seat.log, ticket.message_id, cast(Record, last))
        yield reply  # last of all, so that a reader who stops here leaves nothing open

    def stream_sync(
        self, message: str, **options: Unpack[TurnOptions]
    ) -> Iterator[StreamEvent | Reply[T]]:
        async def stream() -> AsyncGenerator[StreamEvent | Reply[T]]:
            events = contextlib.aclosing(self.stream(message, **options))
            async with self._settling(options.get("user")), events as items:
                async for item in items:
                    yield item

        return blocking.iterate(stream())

    async def send(self, message: str, **options: Unpack[TurnOptions]) -> Receipt:
        """Store a message, for `resume` or for `async with agent` in any process to answer."""
        async with self._submitted(message, options, waits=False) as (engine, seat, ticket):
            if engine.serving:
                await engine.start(seat)
            return Receipt(seat.log.name, ticket.message_id)

    def send_sync(self, message: str, **options: Unpack[TurnOptions]) -> Receipt:
        return blocking.wait(self.send(message, **options))

    async def resume(self, thread: str, *, user: str | None = None) -> Reply[T]:
        """Finish what a thread owes, or retry its failed turn. Returns its last turn's reply."""
        name, owner = inputs.checked_id(thread, "thread"), inputs.checked_user(user)
        async with self._blueprint.engine() as engine:
            log = require_agent(await find_thread(engine.store, owner, name), self.name)
            with engine.seat(log) as seat:
                return await _reply(engine, seat, await turns.take_up(engine, seat))

    def resume_sync(self, thread: str, *, user: str | None = None) -> Reply[T]:
        async def resume() -> Reply[T]:
            async with self._settling(user):
                return await self.resume(thread, user=user)

        return blocking.wait(resume())

    def thread(self, id: str, user: str | None = None) -> Thread:
        return Thread(self._blueprint, inputs.checked_id(id, "thread"), inputs.checked_user(user))

    async def __aenter__(self) -> Self:
        """Run the agent's owed work in the background. Callers who stop waiting only detach."""
        async with contextlib.AsyncExitStack() as stack:
            engine = await stack.enter_async_context(self._blueprint.engine())
            await stack.enter_async_context(engine.serve())
            self._hosts.setdefault(asyncio.get_running_loop(), []).append(stack.pop_all())
        return self

    async def __aexit__(self, *raised: Any) -> None:
        loop = asyncio.get_running_loop()
        stack = self._hosts[loop].pop()
        if not self._hosts[loop]:
            del self._hosts[loop]
        await stack.__aexit__(*raised)

    @contextlib.asynccontextmanager
    async def _submitted(
        self, text: str, options: TurnOptions, *, waits: bool
    ) -> AsyncGenerator[tuple[Engine, Seat, turns.Ticket]]:
        if unknown := sorted(options.keys() - TurnOptions.__annotations__.keys()):
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
        message_id, thread = options.get("message_id"), options.get("thread")
        model = self._pick(options.get("model"))
        message = inputs.checked_message(text, message_id, options.get("context"), model)
        name = inputs.new_thread_id() if thread is None else inputs.checked_id(thread, "thread")
        user = inputs.checked_user(options.get("user"))
        async with self._blueprint.engine() as engine:
            log = await engine.store.find_log(THREAD, user, name)
            if log is None:
                await engine.resolve_models()  # so that a wrong set-up leaves no empty thread
                log = await engine.store.open_log(THREAD, user, name, agent=self.name)
            with engine.seat(require_agent(log, self.name)) as seat:
                has_id = message_id is not None
                ticket = await turns.submit(engine, seat, message, has_id=has_id, waits=waits)
                yield engine, seat, ticket

    def _settling(self, user: str | None) -> contextlib.AbstractAsyncContextManager[None]:
        return self._blueprint.settling(inputs.checked_user(user))

    def _pick(self, model: str | Model | None) -> str:
        models = self._blueprint.models
        ids = model_ids(models)
        if model is None:
            return ""
        if model in models:
            return ids[models.index(model)]
        wanted = model.label if isinstance(model, Model) else model
        if wanted not in ids:
            raise InputError(
                f"{wanted!r} is not one of this agent's models ({', '.join(ids)}). Pick one of "
                "them, or add it to the agent's list."
            )
        return wanted


def _mount(instructions: Instructions, tools: Tools, given: Iterable[Component[Any]]) -> Mount:
    components = list(given) if isinstance(given, Iterable) else [None]
    if not all(isinstance(component, Component) for component in components):
        raise ConfigError("components must be a list of instances, as in components=[Memory()].")
    own = [component for component in components if component]
    roles = {component.role for component in own}
    defaults = [default() for default in (Output, Compaction) if default.role not in roles]
    return Mount([instructions, *own, tools, *defaults])


async def _reply(engine: Engine, seat: Seat, ticket: turns.Ticket) -> Reply[Any]:
    outcome = await turns.settled(engine, seat, ticket)
    return await reply_for(engine.store, seat.log, ticket.message_id, outcome)
