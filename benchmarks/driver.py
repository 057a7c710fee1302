"""Perdure's driver for the agent-loop benchmark harness. `step_cost.py` runs it.

It uses the default components and full durability. The harness supplies the module `common`.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import common as harness

import perdure
from perdure import Agent, Model


@asynccontextmanager
async def peer() -> AsyncIterator[harness.Turn]:
    def agent_for(script: str) -> Agent:
        url = harness.URL.removesuffix("/v1") + f"/{script}/v1"
        model = Model(f"openai-chat:{harness.MODEL}", base_url=url, context_window=10_000_000)
        return Agent(model, instructions=harness.SYSTEM, tools=[harness.lookup], store=store)

    async def turn(thread: str) -> str:
        agent = agent_for(harness.SCRIPT.get())
        if harness.ARGS.resume:
            return (await agent.resume(thread)).output
        return (await agent.run(harness.PROMPT, thread=thread)).output

    async with perdure.open(harness.ARGS.db) as store:
        yield turn


harness.measure(peer)
