"""What it costs to open a long, compacted thread in a new agent and take a turn.

    python benchmarks/opening.py [--events 100000] [--runs 15]

It compares a thread of that many events with one of a tenth, in CPU time, taking turns. A turn is
taken between runs, so the runs fall at different distances from the last snapshot.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from perdure import Agent
from perdure.testing import Call, ScriptedModel

STEPS = 25  # in a turn
EVENTS_PER_TURN = 4 * STEPS + 5


def lookup(key: str) -> str:
    return f"The record {key} holds this text. " * 8


def agent_for(store: Path, steps: int) -> Agent:
    asked = iter(range(1, 10**9))

    def script(_: object) -> Call | str:
        return Call("lookup", {"key": f"k{n}"}) if (n := next(asked)) % (steps + 1) else "Done."

    return Agent(ScriptedModel(script, context_window=16_000), tools=[lookup], store=store)


async def grow(store: Path, turns: int) -> None:
    async with agent_for(store, STEPS) as agent:
        for _ in range(turns):
            await agent.run("Look these up.", thread="t")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=15)
    args = parser.parse_args()
    costs: dict[int, list[float]] = {args.events // 10: [], args.events: []}
    with tempfile.TemporaryDirectory() as folder:
        for events in costs:
            await grow(Path(folder, str(events)), events // EVENTS_PER_TURN + 1)
        for _ in range(args.runs):
            for events, spent in costs.items():
                agent = agent_for(store := Path(folder, str(events)), 0)
                start = time.process_time()
                await agent.run("Hello.", thread="t")
                spent.append(1000 * (time.process_time() - start))
                await grow(store, 1)
    small, large = map(statistics.median, costs.values())
    for events, spent in costs.items():
        print(f"{events:>9,} events  {statistics.median(spent):.1f} ms (at most {max(spent):.1f})")
    print(f"ratio {large / small:.2f}")


if __name__ == "__main__":
    asyncio.run(main())
