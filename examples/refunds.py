"""A refund agent inside a FastAPI app. A refund waits for an operator, across restarts.

    pip install fastapi uvicorn
    uvicorn --factory examples.refunds:app

    curl localhost:8000/threads/t1/messages -H 'X-Customer: ann' \\
        --json '{"id": "m1", "text": "Order A1 came broken. Please refund it."}'
    curl localhost:8000/approvals -H 'X-Operator: olga'
    curl localhost:8000/approvals/ann/t1/ID -H 'X-Operator: olga' --json '{"approve": true}'

The two headers stand in for your own authentication.
"""

import contextlib
import sqlite3
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Header, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel

import perdure
from examples.models import choose_model
from perdure import Agent, Model, Reply, ToolContext, ToolError, tool

INSTRUCTIONS = "You handle refunds for a shop. Look the order up before you refund it. Be brief."
ORDERS = {("ann", "A1"): 4200, ("bob", "B7"): 1500}  # cents paid, by customer and order
STORE = ".perdure/perdure.db"


@dataclass(frozen=True)
class Payments:
    """Stands in for a payment provider, which makes one refund for each idempotency key."""

    file: Path

    def refund(self, key: str, customer: str, order: str, cents: int) -> bool:
        """False if that would refund more than was paid."""
        self._run(
            "INSERT OR IGNORE INTO refunds SELECT ?1, ?2, ?3, ?4 WHERE ?5 - ?4 >= "
            "(SELECT total(cents) FROM refunds WHERE customer = ?2 AND item = ?3)",
            *(key, customer, order, cents, ORDERS[customer, order]),
        )
        return bool(self._run("SELECT 1 FROM refunds WHERE key = ?", key))

    def refunds(self) -> list[tuple[str, str, int]]:
        return self._run("SELECT customer, item, cents FROM refunds")

    def _run(self, query: str, *values: object) -> list[Any]:
        with contextlib.closing(sqlite3.connect(self.file)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS refunds (key UNIQUE, customer, item, cents)")
            return db.execute(query, values).fetchall()


@dataclass(frozen=True)
class Account:
    """One request's dependencies. The model never sees whose they are, so it cannot change that."""

    customer: str
    payments: Payments

    def paid(self, order: str) -> int:
        if (self.customer, order) not in ORDERS:
            raise ToolError(f"This customer has no order {order}.")
        return ORDERS[self.customer, order]


@tool(read_only=True)
def look_up(order: str, call: ToolContext) -> str:
    """Say what the customer paid for an order."""
    return f"{call.deps.paid(order)} cents"


# The key is the same on a rerun, so a crash in here needs no second approval.
@tool(approval="operator", on_crash="rerun")
def refund(order: str, cents: int, call: ToolContext) -> str:
    """Refund all or part of an order."""
    account: Account = call.deps
    if not 0 < cents <= account.paid(order):
        raise ToolError("A refund is at least 1 cent, and at most what was paid.")
    if not account.payments.refund(call.idempotency_key, account.customer, order, cents):
        raise ToolError("With earlier refunds, that is more than was paid.")
    return f"Refunded {cents} cents."


def build(model: str | Model, folder: Path = Path(), instructions: str = INSTRUCTIONS) -> Agent:
    # The context is stored with the turn, so whichever process goes on can make these again.
    def account(context: dict[str, str]) -> Account:
        return Account(context["customer"], Payments(folder / "payments.db"))

    return Agent(
        model,
        name="refunds",
        instructions=instructions,
        tools=[look_up, refund],
        deps=account,
        store=folder / STORE,
    )


class Message(BaseModel):
    id: str
    text: str


class Decision(BaseModel):
    approve: bool
    reason: str = ""


def app(model: str | Model | None = None, folder: Path = Path()) -> FastAPI:
    agent = build(model or choose_model(), folder)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with agent:  # finishes whatever an earlier process left
            yield

    api = FastAPI(lifespan=lifespan)

    @api.post("/threads/{thread}/messages")
    async def send(thread: str, message: Message, x_customer: Annotated[str, Header()]) -> Any:
        turn = {"thread": thread, "user": x_customer, "message_id": message.id}
        return shown(await agent.run(message.text, context={"customer": x_customer}, **turn))

    @api.get("/approvals")
    async def approvals(x_operator: Annotated[str, Header()]) -> Any:
        async with perdure.open(folder / STORE) as store:
            return await store.pending(everyone=True)

    @api.post("/approvals/{user}/{thread}/{id}")
    async def decide(
        user: str, thread: str, id: str, decision: Decision, x_operator: Annotated[str, Header()]
    ) -> Any:
        if decision.approve:
            await agent.thread(thread, user).approve(id, by=x_operator)
        else:
            await agent.thread(thread, user).deny(id, decision.reason, by=x_operator)
        return shown(await agent.resume(thread, user=user))

    @api.exception_handler(perdure.PerdureError)
    async def refused(_: Request, error: perdure.PerdureError) -> JSONResponse:
        status = {perdure.InputError: 400, perdure.NotFound: 404}.get(type(error), 503)
        return JSONResponse({"detail": str(error)}, status)

    return api


def shown(reply: Reply[str]) -> dict[str, str | None]:
    return {"status": reply.status, "text": reply.output if reply.status == "completed" else None}
