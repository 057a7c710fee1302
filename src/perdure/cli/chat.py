"""`perdure chat`: an interactive conversation with an agent in the terminal."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, TextIO

import click

from perdure.agent.agent import Agent
from perdure.agent.hosting import finish_before_exit, open_engine, spec_of, stream_stored
from perdure.agent.thread import require_agent
from perdure.cli.options import agent_options, user_option
from perdure.cli.output import note, one_line, report
from perdure.cli.signals import handle_signals, run_command
from perdure.cli.status import status
from perdure.cli.turn_output import describe_compaction, show, show_citations, show_pending
from perdure.client.history import read_history
from perdure.client.memories import Remembered
from perdure.client.pending import Pending
from perdure.client.store import AsyncStore
from perdure.core.error_boundary import ComponentError
from perdure.core.log import THREAD
from perdure.core.text import parse_json
from perdure.errors import InputError, NotFound, PerdureError, TurnFailed
from perdure.runtime.engine import Engine
from perdure.system.clock import END_OF_TIME_MS
from perdure.system.concurrency import in_thread
from perdure.threads.inputs import checked_id, checked_user, new_message_id, new_thread_id

HELP = """\
/new      start another thread
/retry    try a failed turn again
/cancel   give up a turn that waits for a person
/attach F send the file F with your next message
/pin TEXT send a message that no compaction takes out of view
/compact  summarise the older part of this thread; guidance may follow
/memory   list what is remembered about you
/undo     take back the latest change to that
/exit     leave (or Ctrl-D). Ctrl-C stops a turn and keeps the thread."""
_APPROVE = "Run {}? y; or n, with a reason if you like; or other arguments as JSON."
_PROMPTS = {
    "approval": _APPROVE,
    "rerun": _APPROVE,
    "operator": "An operator must decide on {} with `perdure approve`. Any line looks again.",
    "outside": "Nobody needs to decide on {}. Any line looks again.",
}
SHOWN_MESSAGES = 6
FOLLOW_UP_WAIT_S = 300.0  # the longest wait for follow-up work on exit, which Ctrl-C skips


@click.command()
@click.option("--thread", metavar="ID", help="Default: one that was cut short, or else a new one.")
@agent_options
@user_option
def chat(agent: Agent[Any], out: TextIO, thread: str | None, user: str | None) -> None:
    """Talk to an agent."""

    async def talk() -> bool:
        async with finish_before_exit(agent, user), open_engine(agent) as engine:
            await engine.resolve_models()
            return await _Chat(agent, engine, checked_user(user), out).run(thread)

    if not run_command(talk()):
        raise click.exceptions.Exit(1)


class _Chat:
    """The loop that reads lines, and handles each as a command, a decision or a message."""

    def __init__(self, agent: Agent[Any], engine: Engine, user: str, out: TextIO) -> None:
        self._agent = agent
        self._engine = engine
        self._user = user
        self._out = out
        self._thread = ""
        self._known: set[str] = set()  # the ids of memories that were already announced
        self._skills = any(part.name == "skills" for part in spec_of(agent).mount.all_components)
        self._failed = False
        self._waiting: Pending | None = None  # what the next line answers
        self._attachments: list[str] = []
        self._prompt: Any = None
        if sys.stdin.isatty() and out.isatty():
            from prompt_toolkit import PromptSession
            from prompt_toolkit.output import create_output

            self._prompt = PromptSession("> ", output=create_output(out))

    async def run(self, thread: str | None) -> bool:
        """Chat until the user leaves. Return False if the last turn failed."""
        self._known = {memory.id for memory in await self._memories()}
        note(f"{spec_of(self._agent).label}. /help lists the commands.")
        await self._open(
            await self._interrupted_thread() if thread is None else checked_id(thread, "thread")
        )
        while (line := await self._read()) not in (None, "/exit", "/quit"):
            if line == "/new":
                await self._finish_follow_ups()
                await self._open(None)
            elif line == "/retry" and self._failed:
                await self._continue()
            elif line == "/memory":
                memories = await self._memories()
                note("\n".join(f"{m.id} {m.kind}: {m.text}" for m in memories) or "Nothing yet.")
            elif line == "/cancel" and self._waiting:
                await self._agent.thread(self._thread, self._user).cancel()
                self._waiting = None
            elif line == "/undo":
                await self._undo()
            elif line and line.split()[0] == "/compact":
                await self._compact(line.removeprefix("/compact").strip())
            elif line and line.startswith("/pin "):
                await self._turn(line.removeprefix("/pin ").strip(), pin=True)
            elif line and line.startswith("/attach "):
                self._attachments.append(line.removeprefix("/attach ").strip().strip("'\""))
            elif line == "/help" or (
                line and line[0] == "/" and line[1:].isalpha() and not self._skills
            ):
                note(HELP)
            elif line and self._waiting:
                await self._decide(self._waiting, line)
            elif line:
                await self._turn(line)
        await self._finish_follow_ups()
        return not self._failed

    async def _interrupted_thread(self) -> str | None:
        """Return the user's most recent thread that has an interrupted turn, if any."""
        owed = await self._engine.store.owed(self._agent.name, END_OF_TIME_MS, owner=self._user)
        left = [log for log in owed if log.status == "running" and not log.leased]
        return max(left, key=lambda log: log.updated_ms).name if left else None

    async def _open(self, thread: str | None) -> None:
        self._thread, self._failed, self._waiting = thread or new_thread_id(), False, None
        note(f"thread: {self._thread}")
        log = await self._engine.store.find_log(THREAD, self._user, self._thread)
        if log is None:
            return
        history = await read_history(self._engine.store, require_agent(log, self._agent.name))
        said = [message for message in history if message.role != "tool" and message.text]
        for message in said:
            if self._prompt and message.role == "user":
                self._prompt.history.append_string(message.text)
        for message in said[-SHOWN_MESSAGES:]:
            note(("> " if message.role == "user" else "") + one_line(message.text, 300))
        if log.status in ("running", "waiting"):
            note("(finishing the turn that was cut short)")
            await self._continue()
        elif log.status == "failed":
            self._failed = True
            note("The last turn failed. /retry tries it again.")

    async def _continue(self) -> None:
        log = await self._engine.store.find_log(THREAD, self._user, self._thread)
        unfinished = (
            (await self._engine.spec.folds.peek(self._engine.store, log.id)).unfinished()
            if log
            else {}
        )
        for message in unfinished.values():
            await self._show(
                stream_stored(self._agent, self._thread, self._user, message), message.id
            )

    async def _turn(self, text: str, *, pin: bool = False) -> None:
        files, self._attachments, message_id = self._attachments, [], new_message_id()
        events = self._agent.stream(
            text,
            thread=self._thread,
            user=self._user,
            message_id=message_id,
            attachments=files,
            pin=pin,
        )
        await self._show(events, message_id)

    async def _decide(self, pending: Pending, line: str) -> None:
        thread, word = self._agent.thread(self._thread, self._user), line.lower()
        try:
            if pending.operator or not pending.needs_person:
                pass
            elif pending.kind in ("question", "review"):
                await thread.answer(pending.id, line)
            elif word in ("y", "yes"):
                await thread.approve(pending.id)
            elif line.startswith("{"):
                await thread.approve(pending.id, arguments=parse_json(line))
            elif word.split()[0].rstrip(",:") in ("n", "no"):
                await thread.deny(pending.id, line.partition(" ")[2].strip())
        except PerdureError as error:
            report(error)
        except ValueError as error:
            note(f"That is not JSON: {error}")
        await self._continue()

    async def _compact(self, guidance: str) -> None:
        async def compact() -> None:
            with status("summarising"):
                done = await self._agent.thread(self._thread, self._user).compact(guidance)
            note(describe_compaction(done))

        try:
            await _unless_interrupted(compact())
        except NotFound:
            note("This thread has no messages yet.")
        except PerdureError as error:
            report(error)

    async def _show(self, events: AsyncGenerator[Any], message_id: str) -> None:
        thread = self._agent.thread(self._thread, self._user)
        self._failed, self._waiting = False, None

        async def follow() -> None:
            reply = await show(events, self._out, ready=True)
            show_citations(reply)
            if reply.agent != self._agent.name:
                note(f"  ({one_line(reply.agent)} has this thread)")
            for question in reply.suggestions:
                note(f"  ? {question}")
            if reply.pending:
                show_pending(reply)
                self._waiting = first = min(
                    reply.pending, key=lambda pending: (not pending.needs_person, pending.operator)
                )
                kind: str = "operator" if first.operator else first.kind
                if not first.needs_person:
                    kind = "outside"
                note(_PROMPTS.get(kind, "Your next line answers {}.").format(first.id))

        try:
            if not await _unless_interrupted(follow()):
                with contextlib.suppress(NotFound):  # it was stopped before it was stored
                    await thread.cancel(message_id)
                note("(stopped)")
        except TurnFailed as failure:
            self._failed = True
            failure.add_note("/retry tries it again.")
            report(failure)
        except (InputError, ComponentError) as refusal:  # the second is a hook that failed
            report(refusal)
        await self._announce_memories()

    async def _undo(self) -> None:
        try:
            undone = await AsyncStore(self._engine.store).undo_memory(user=self._user)
            note(f"  (now {undone.status}: {undone.text})")
        except PerdureError as error:
            report(error)

    async def _finish_follow_ups(self) -> None:
        with status("updating memory (Ctrl-C leaves it for later)"):
            await _unless_interrupted(
                self._engine.sessions.finish_follow_ups(FOLLOW_UP_WAIT_S, self._user)
            )
        await self._announce_memories()

    async def _memories(self) -> list[Remembered]:
        return await AsyncStore(self._engine.store).memories(user=self._user)

    async def _announce_memories(self) -> None:
        for memory in await self._memories():
            if memory.id not in self._known:
                self._known.add(memory.id)
                note(f"  (remembered: {memory.text})")

    async def _read(self) -> str | None:
        if self._prompt is None:
            line = await in_thread(_read_line)
            if line.strip():
                note(f"> {line.strip()}")
            return line.strip() if line else None
        try:
            return str(await self._prompt.prompt_async(handle_sigint=False)).strip()
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None


def _read_line() -> str:
    # Read unbuffered, because a thread left waiting on sys.stdin's lock would abort the interpreter
    # at exit.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as raw:
        return raw.readline().decode("utf-8-sig", "replace")


async def _unless_interrupted(work: Coroutine[Any, Any, object]) -> bool:
    """Run `work`, and return False if Ctrl-C stopped it."""
    task, pressed = asyncio.ensure_future(work), []

    def stop(number: int) -> None:
        pressed.append(number)
        task.cancel()

    try:
        with handle_signals((signal.SIGINT,), stop):
            await task
    except asyncio.CancelledError:
        if not pressed:
            raise
    return not pressed
