"""The MCP tools that talk to the agent. A turn continues even if its caller stops waiting."""

import asyncio
import shlex
from collections.abc import Awaitable, Coroutine
from typing import Annotated, Any, Literal

from mcp.types import CallToolResult
from msgspec import Meta, to_builtins

from perdure.agent.agent import Agent
from perdure.agent.hosting import open_engine, spec_of
from perdure.agent.remembering import remember
from perdure.agent.reply import Reply
from perdure.agent.thread import Thread
from perdure.client.pending import Pending
from perdure.client.store import AsyncStore
from perdure.components.memory.component import Memory
from perdure.core import exact_json
from perdure.errors import InputError, NotFound, TurnFailed
from perdure.server.mcp.approval_form import ApprovalForm
from perdure.server.mcp.tool import McpArguments, ServedTool, as_data
from perdure.store.contract import Store
from perdure.threads.inputs import checked_id, new_thread_id

ASK = (
    "Send the agent a message, and wait for its answer. To continue a conversation, give the "
    "thread of an earlier result. A message_id that is sent again gives the same turn's answer."
)
RESUME = (
    "Wait for a thread's last turn, and give its answer. Use it after a call timed out, after "
    "someone has decided elsewhere, or to try a failed turn again."
)
APPROVE = (
    "Ask the person, in a form, whether a pending call may run, and then wait for the agent's "
    "answer. arguments replace all of the call's own."
)
DENY = "Refuse what is pending, and wait for the agent's answer. The agent is told the reason."
ANSWER = "Give the person's answer to a pending question or review, and wait for the agent's."
CANCEL = "Stop a thread's unfinished turn."
THREADS = "List the conversations with the agent, the most recently active first."
SEARCH = "Find the messages that best match a text, with their threads, in all conversations."
REMEMBER = "Extract lasting facts and rules about the user from these messages, and keep them."
PROMPT = (
    "Get what is remembered about the user, as text for a prompt. What matches query is first. "
    "With metadata, it has only the memories with each of those values."
)

Limit = Annotated[int, Meta(ge=1, le=100)]


class _AskArgs(McpArguments):
    message: str
    thread: str = ""
    message_id: str = ""


class _ThreadArgs(McpArguments):
    thread: str


class _PendingArgs(_ThreadArgs):
    id: str


class _ApproveArgs(_PendingArgs):
    arguments: dict[str, Any] | None = None


class _DenyArgs(_PendingArgs):
    reason: str = ""


class _AnswerArgs(_PendingArgs):
    text: str


class _Said(McpArguments):
    role: Literal["user", "assistant"]
    content: str
    at: str | None = None


class _RememberArgs(McpArguments):
    messages: list[_Said]
    metadata: dict[str, Any] | None = None
    timezone: str | None = None


class _PromptArgs(McpArguments):
    query: str = ""
    metadata: dict[str, Any] | None = None


class _ListArgs(McpArguments):
    limit: Limit = 20


class _SearchArgs(McpArguments):
    query: str
    limit: Limit = 10


class TurnTools:
    """The MCP tools that send messages, decide on pending calls and list one user's threads."""

    def __init__(self, agent: Agent[Any], user: str, store: Store) -> None:
        self._agent, self._user = agent, user
        self._user_store = AsyncStore(store, only=user)  # it reaches no other user's data
        self._running: set[asyncio.Task[Reply[Any]]] = set()

    def tools(self) -> list[ServedTool]:
        """Return the tools. Only `approve` can make a call run, so only it shows a form."""
        return [
            ServedTool("ask", ASK, _AskArgs, self._ask, effect="acts"),
            ServedTool("resume", RESUME, _ThreadArgs, self._resume, effect="acts"),
            ServedTool(
                "approve", APPROVE, _ApproveArgs, self._approve, effect="acts", takes_form=True
            ),
            ServedTool("deny", DENY, _DenyArgs, self._deny_or_answer, effect="acts"),
            ServedTool("answer", ANSWER, _AnswerArgs, self._deny_or_answer, effect="acts"),
            ServedTool("cancel", CANCEL, _ThreadArgs, self._cancel, effect="acts"),
            ServedTool("list_threads", THREADS, _ListArgs, self._list),
            ServedTool("search_threads", SEARCH, _SearchArgs, self._search),
            *(
                [
                    ServedTool("remember", REMEMBER, _RememberArgs, self._remember, effect="adds"),
                    ServedTool("memory_prompt", PROMPT, _PromptArgs, self._memory_prompt),
                ]
                if any(isinstance(part, Memory) for part in spec_of(self._agent).mount.components)
                else []
            ),
        ]

    async def aclose(self) -> None:
        """Stop the running turns. They stay unfinished in the log, and can be resumed."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _ask(self, given: _AskArgs) -> CallToolResult:
        thread, id = given.thread or new_thread_id(), given.message_id or None
        turn = self._agent.run(given.message, thread=thread, user=self._user, message_id=id)
        return await self._run_turn(turn)

    async def _resume(self, given: _ThreadArgs) -> CallToolResult:
        return await self._run_turn(self._agent.resume(given.thread, user=self._user))

    async def _approve(self, given: _ApproveArgs, form: ApprovalForm) -> CallToolResult:
        thread = self._agent.thread(given.thread, self._user)
        pending = await self._own_pending(thread, given.id)
        if pending is None:
            raise NotFound(f"{given.id} is not pending. Use resume to see where the turn stands.")
        if pending.kind in ("question", "review"):
            raise InputError(f"{given.id} is of the kind {pending.kind!r}. Use answer or deny.")
        decision = await form.ask(pending, given.arguments)
        if decision is None:
            raise InputError(_where_to_decide(pending, form))
        if decision.verdict == "deny":
            return await self._decide_and_resume(thread, thread.deny(given.id, decision.reason))
        return await self._decide_and_resume(
            thread, thread.approve(given.id, arguments=given.arguments)
        )

    async def _deny_or_answer(self, given: _DenyArgs | _AnswerArgs) -> CallToolResult:
        thread = self._agent.thread(given.thread, self._user)
        await self._own_pending(thread, given.id)  # raises if this user may not decide it
        if isinstance(given, _DenyArgs):
            return await self._decide_and_resume(
                thread, thread.deny(given.id, given.reason.strip())
            )
        return await self._decide_and_resume(thread, thread.answer(given.id, given.text))

    async def _own_pending(self, thread: Thread[Any], id: str) -> Pending | None:
        """Return what waits under `id`. Raises InputError if it is not this user's to decide."""
        checked_id(id, "The id")
        async with thread._open_own_log():  # so that nothing is decided for another agent's turn
            found = next((pending for pending in await thread.pending() if pending.id == id), None)
        if found and not found.needs_person:
            raise InputError(f"{id} is nobody's to decide. {_advice(found)}")
        if found and found.operator:
            raise InputError(
                f"{id} is for an operator to decide, and not the thread's own user. Use resume "
                "once one has, or cancel the turn."
            )
        return found

    async def _decide_and_resume(
        self, thread: Thread[Any], recording: Awaitable[None]
    ) -> CallToolResult:
        """Record a decision and resume the turn, also if the client stops waiting."""

        async def decide_and_resume() -> Reply[Any]:
            await recording
            return await self._agent.resume(thread.id, user=self._user)

        return await self._run_turn(decide_and_resume())

    async def _cancel(self, given: _ThreadArgs) -> CallToolResult:
        return as_data({"cancelled": await self._user_store.thread(given.thread).cancel()})

    async def _list(self, given: _ListArgs) -> CallToolResult:
        found = await self._user_store.threads()
        # Leave out children and other agents' threads. `agent` is "" if none is recorded yet.
        usable = [t for t in found if not t.parent and t.agent in (self._agent.name, "")]
        rows = [
            {"thread": t.id, "title": await self._user_store.thread(t.id).title()}
            | {"status": t.status, "updated": t.updated}
            for t in usable[: given.limit]
        ]
        return as_data({"threads": rows})

    async def _search(self, given: _SearchArgs) -> CallToolResult:
        return as_data({"hits": await self._user_store.search(given.query, limit=given.limit)})

    async def _remember(self, given: _RememberArgs) -> CallToolResult:
        async with open_engine(self._agent) as engine:
            changed = await remember(engine, self._user, context="null", **to_builtins(given))
        return as_data({"memories": changed})

    async def _memory_prompt(self, given: _PromptArgs) -> CallToolResult:
        text = await self._user_store.memory_prompt(given.query, metadata=given.metadata)
        return as_data({"text": text})

    async def _run_turn(self, turn: Coroutine[Any, Any, Reply[Any]]) -> CallToolResult:
        """Run `turn` in a task that outlives this call, and return its reply or its failure."""
        task = asyncio.create_task(turn)
        self._running.add(task)
        task.add_done_callback(self._forget_task)
        await asyncio.wait([task])  # unlike awaiting the task, this leaves it running if cancelled
        try:
            reply = task.result()
        except TurnFailed as failure:
            failed = {"status": "failed", "thread": failure.thread, "cause": failure.cause}
            advice = {"detail": str(failure), "next": "resume tries the turn again."}
            return as_data(failed | advice, error=True)
        specialist = {} if reply.agent == self._agent.name else {"agent": reply.agent}
        return as_data(_reply_fields(reply) | specialist)

    def _forget_task(self, task: asyncio.Task[Reply[Any]]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            # mark it as retrieved: the caller may be gone, and the log has the failure
            task.exception()


def _reply_fields(reply: Reply[Any]) -> dict[str, Any]:
    fields = {"status": reply.status, "thread": reply.thread, "message_id": reply.message_id}
    if reply.status == "waiting":
        return fields | {"pending": reply.pending, "next": " ".join(map(_advice, reply.pending))}
    if reply.status == "cancelled":
        return fields | {"partial": reply.partial}
    extras = {
        "truncated": reply.truncated,
        "citations": reply.citations,
        "cited_pages": reply.cited_pages,
    }
    output = exact_json.loads(reply._json) if reply._json else reply.output
    return fields | {"output": output} | {name: value for name, value in extras.items() if value}


def _advice(pending: Pending) -> str:
    if not pending.needs_person:
        return f"{pending.describe()} Use resume later."
    if pending.operator:
        return f"{pending.id} waits for an operator. Use resume once one has decided."
    if pending.kind in ("question", "review"):
        return f"Put {pending.id} to the person, then use answer or deny."
    again = " It was cut short, and may have taken effect." if pending.kind == "rerun" else ""
    return f"Use approve to ask the person whether {pending.id} may run, or use deny.{again}"


def _where_to_decide(pending: Pending, form: ApprovalForm) -> str:
    why = "The person gave no decision" if form.available else "This client cannot show a form"
    command = shlex.join(
        ["perdure", "approve", "--user", pending.user, "--", pending.thread, pending.id]
    )
    return (
        f"{why}, so {pending.id} still waits, and nothing ran. Only the person can approve it. "
        f"Tell them to do so in the agent's web app, or to run `{command}` on this server's store. "
        "Do not do that for them. Then use resume."
    )
