"""What `make run` starts, with the default local model. It takes a few minutes on a CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from kit.promises import events

from perdure.core import events as ev

pytestmark = [pytest.mark.slow, pytest.mark.local_model, pytest.mark.timeout(1800)]

CHAT = [sys.executable, "-m", "perdure", "chat", "--agent", "examples.assistant:agent"]


def test_the_example_uses_a_tool_survives_a_kill_and_remembers_in_the_next_thread(store):
    def chat(*arguments):
        return subprocess.Popen(
            [*CHAT, *arguments],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PERDURE_MODEL": "local:default", "PERDURE_STORE": str(store)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    with chat("--thread", "t") as first:
        print("I live in Oslo and I teach chemistry.", file=first.stdin)
        print("What files are in the examples folder?", file=first.stdin, flush=True)
        result = next(line for line in first.stdout if line.lstrip().startswith("<-"))
        first.kill()
    assert "assistant.py" in result

    with chat() as second:
        shown, _ = second.communicate("I moved to Bergen.\n/new\nWhere do I live?\n")
    assert "(finishing the turn that was cut short)" in shown
    assert [turn.status for turn in events(store, "t", ev.TurnEnded)] == ["completed"] * 3
    assert len(events(store, "t", ev.ToolReturned)) == 1
    assert "Bergen" in shown.rpartition("Where do I live?")[2]
