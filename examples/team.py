"""A lead that puts a question to three specialists at once, each in a thread of its own.

    python -m examples.team "Should we open a shop in Lisbon?"

Kill it at any point and run the same line again: no specialist repeats finished work.
"""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path

from examples.models import choose_model
from perdure import Agent, Model, tool
from perdure.components import Budget, Delegate

INSTRUCTIONS = (
    "You lead three specialists. Put the question to all three in one step, then weigh their "
    "reports in three sentences."
)
NOTES = {  # made up for the example
    "market": "Lisbon has two rival shops, and demand grew 12% last year.",
    "finance": "Opening costs 180,000 euros, and we have 250,000 in reserve.",
    "legal": "A retail licence in Lisbon takes about 90 days.",
}


def notes_of(field: str) -> Callable[[], str]:
    @tool(read_only=True)
    def read_notes() -> str:
        """Read your department's notes."""
        return NOTES[field]

    return read_notes


def build(model: str | Model, folder: Path = Path(), instructions: str = INSTRUCTIONS) -> Agent:
    specialists = [
        Agent(
            model,
            name=field,
            instructions=f"You are the {field} specialist. Read your notes, then report briefly.",
            tools=[notes_of(field)],
        )
        for field in NOTES
    ]
    return Agent(
        model,
        name="lead",
        instructions=instructions,
        components=[Budget(steps=20), *map(Delegate, specialists)],  # children count against it
        store=folder / ".perdure" / "perdure.db",
    )


if __name__ == "__main__":
    question = " ".join(sys.argv[1:]) or "Should we open a shop in Lisbon?"
    thread = f"team-{hashlib.sha256(question.encode()).hexdigest()[:8]}"
    print(build(choose_model()).run_sync(question, thread=thread, message_id="question").output)
