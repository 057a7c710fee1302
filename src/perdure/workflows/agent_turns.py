"""The step in which a workflow takes an agent's turn."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import msgspec

from perdure.agent.agent import Agent, TurnOptions
from perdure.agent.children import BorrowedEngine, ChildRunner
from perdure.agent.hosting import reply_to, spec_of
from perdure.agent.reply import Reply
from perdure.core import events as ev
from perdure.core.component import Runtime
from perdure.core.event import Event, LogBound, Record, Source
from perdure.core.events import workflows as wf
from perdure.core.log import THREAD
from perdure.core.workflow import Command, StepProgress
from perdure.errors import ConfigError, InputError, NotFound, TurnFailed
from perdure.runtime.awaiting import await_turn
from perdure.runtime.engine import Engines
from perdure.runtime.outcomes import TurnRef
from perdure.store.contract import Store
from perdure.threads import submit
from perdure.workflows.values import digest_of, encode_error


class EngineOnStore(BorrowedEngine):
    """The engine of an agent or a workflow that a run awaits. A served one is used as it is."""

    def __init__(self, engines: Engines, store: Store) -> None:
        own, spec = engines.current(), engines.spec
        if not (own and own.serving and own.store.identity == store.identity):
            engines = Engines(dataclasses.replace(spec, store=store), ChildRunner)
        super().__init__(spec, engines)

    async def aclose(self) -> None:
        async with self._cleanup:
            if self._kept:
                await self._kept.sessions.finish_follow_ups(self._original.limits.follow_up_s)


def engine_on_store(engines: Engines, runtime: Runtime) -> EngineOnStore:
    """Return the one `EngineOnStore` that the caller's engine has for these `engines`."""
    return runtime.shared(engines, lambda: EngineOnStore(engines, cast(Store, runtime.logs)))


def agent_command(
    agent: Agent[Any], args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Command, Callable[[str], Reply[Any]]]:
    """Return the step for `flow.run(agent, *args, **options)`, and what reads its result."""
    if len(args) != 1 or not isinstance(args[0], str):
        raise ConfigError("flow.run(agent, ...) takes one message, as text.")
    if wrong := sorted(options.keys() - (TurnOptions.__annotations__.keys() - {"user"})):
        raise ConfigError(
            f"flow.run(agent, ...) takes no {wrong[0]!r}. The turn is the run's user's."
        )
    compared = {name: options.get(name) for name in ("thread", "message_id", "context")}
    run = partial(_take_turn, agent, args[0], options)
    command = Command(0, "agent", agent.name, digest_of([args[0], compared]), run=run)
    return command, partial(_read_reply, agent, options)


async def _take_turn(
    original: Agent[Any],
    text: str,
    options: dict[str, Any],
    step: int,
    progress: StepProgress,
    runtime: Runtime,
) -> Sequence[Event]:
    on_store, run = engine_on_store(original._engines, runtime), runtime.log
    agent = copy.copy(original)
    agent._engines, agent._spec = on_store.engines, on_store.engines.spec
    name = options.get("thread") or f"{run.name[:200]}-{run.id[:6]}-{step}"
    message_id = options.get("message_id") or f"{run.id}-{step}"
    async with on_store.open() as engine:
        store = engine.store
        try:
            removed = NotFound(f"The thread {name!r} was removed while this run awaited it.")
            log = await store.find_log(THREAD, run.owner, name)
            if progress.awaits is None:  # this is recorded first, so that a cancel finds the turn
                log = log or await store.open_log(
                    THREAD, run.owner, name, agent=agent.name, beside=run.id
                )
                await runtime.record(wf.StepAwaits(step, log.id, message_id))
            elif log is None or log.id != progress.awaits.log:
                raise removed
            message = await store.find(log.id, ev.message_key(message_id))
            if message is None:
                await agent.send(
                    text, **{**options, "thread": name, "message_id": message_id, "user": run.owner}
                )
                message = await store.find(log.id, ev.message_key(message_id))
            elif progress.is_retried:
                await submit.reopen(store, log, message.seq, message_id)
            if message is None:
                raise removed
            if not progress.ask:
                source = Source(message.seq, message.seq, log.id)
                await runtime.record(LogBound(True, sources=(source,)))
            outcome = await await_turn(engine, log, message.seq, run.id, wf.step_prefix(step))
            if not isinstance(outcome, Record):
                return outcome
            with engine.session(log) as session:
                reply = await reply_to(agent, session, TurnRef(message.seq, message_id), outcome)
        except (InputError, NotFound, TurnFailed) as error:
            return [wf.StepEnded(step, "error", value=encode_error(error))]
    answer = cast(ev.TurnEnded, outcome.event).answer
    read = [LogBound(True, sources=(Source(answer, answer, log.id),))] if answer else []
    # A typed answer is stored as the model wrote it, and is parsed again in each replay.
    stored = dataclasses.replace(reply, _output=None if reply._json else reply._output, extras={})
    return [
        *read,
        wf.StepEnded(step, value=msgspec.json.encode(stored).decode(), usage=reply.usage),
    ]


def _read_reply(agent: Agent[Any], options: dict[str, Any], text: str) -> Reply[Any]:
    reply = msgspec.json.decode(text, type=Reply[Any])
    if not reply._json:
        return reply
    expected = agent._expected_output(options)
    output = spec_of(agent).mount.output.read_answer(reply._json, expected.contract, expected)
    return dataclasses.replace(reply, _output=output)
