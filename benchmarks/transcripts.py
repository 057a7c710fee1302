"""Real tool-using conversations, joined into one thread, against a mock that refuses bad requests.

    python benchmarks/transcripts.py FOLDER [--tokenizer openai-community/gpt2]

FOLDER holds `airline.jsonl` and `system.txt`, from tau-bench. The mock plays the recorded replies
and the tools return the recorded results. It counts with a real tokenizer (install `tokenizers<1`),
which Perdure does not have, and a summary is the first 300 words of what it was to summarise.
"""

import argparse
import functools
import inspect
import json
import sys
import tempfile
from collections import Counter, defaultdict, deque
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from perdure import Agent
from perdure.components import Compaction

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from kit.server import Response, Server, delta, fragment, refuses, says, usage


def recorded_tool(name, parameters, results):
    def run(**_):
        return results.popleft()

    kind = inspect.Parameter.KEYWORD_ONLY
    fields = [inspect.Parameter(p, kind, default=None, annotation=Any) for p in sorted(parameters)]
    run.__name__, run.__signature__ = name, inspect.Signature(fields)
    return run


def recorded_reply(message, tokens):
    if not message.get("tool_calls"):
        return says(message["content"], tokens)
    (call,) = message["tool_calls"]
    made = fragment(0, call["id"], call["function"]["name"], call["function"]["arguments"])
    return Response([delta(content=message["content"]), made, delta("tool_calls"), usage(tokens)])


def play(messages, system, count, window):
    """With no window, compaction is off."""
    results = deque(m["content"] for m in messages if m["role"] == "tool")
    replies = deque(
        after if after["role"] == "assistant" else {"content": "Goodbye."}
        for before, after in pairwise([*messages, {"role": "user"}])
        if before["role"] != "assistant"
    )
    parameters = defaultdict(set)
    for call in (call["function"] for m in messages for call in m.get("tool_calls") or ()):
        parameters[call["name"]] |= json.loads(call["arguments"]).keys()
    totals = Counter()

    def answer(body):
        items = (*body["messages"], *body.get("tools", ()))
        tokens = sum(count(spelled(item)) + 4 for item in items)
        purpose = "main" if "tools" in body else "summary"
        if window and tokens + body["max_tokens"] > window:
            totals["oversized"] += 1
            return refuses(400, code="context_length_exceeded")
        totals.update({f"{purpose} requests": 1, f"{purpose} tokens": tokens})
        if purpose == "summary":
            return says(" ".join(body["messages"][-1]["content"].split()[:300]), tokens)
        return recorded_reply(replies.popleft(), tokens)

    server = Server(answer)
    with tempfile.TemporaryDirectory() as folder:
        agent = Agent(
            server.model(context_window=window or 10**7, max_output=1000),
            instructions=system,
            tools=[recorded_tool(name, names, results) for name, names in parameters.items()],
            components=[Compaction(enabled=bool(window))],
            store=Path(folder, "db"),
        )
        for message in messages:
            if message["role"] == "user":
                agent.run_sync(message["content"], thread="t")
    server.close()
    if replies or results:
        raise SystemExit("The run did not follow the recording.")
    main = [body for body in server.bodies if b'"tools":' in body]
    totals["extends"] = sum(after.startswith(before[:-2]) for before, after in pairwise(main))
    totals["invalid"] = len(server.rejected)
    return totals


def spelled(item):
    calls = [json.dumps(call["function"]) for call in item.get("tool_calls", ())]
    return " ".join([item.get("content") or "", *calls]) if "role" in item else json.dumps(item)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    args = parser.parse_args()
    tokenizer = Tokenizer.from_pretrained(args.tokenizer)
    count = functools.cache(lambda text: len(tokenizer.encode(text).ids))
    lines = (args.folder / "airline.jsonl").read_text(encoding="utf-8").splitlines()
    messages = [message for line in lines for message in json.loads(line)["messages"]]
    system = (args.folder / "system.txt").read_text(encoding="utf-8")
    print("window  requests  summaries  invalid  oversized  tokens sent  of no compaction  extend")
    baseline = 0
    for window in (0, 32_000, 8000):
        seen = play(messages, system, count, window)
        sent, requests = seen["main tokens"] + seen["summary tokens"], seen["main requests"]
        baseline = baseline or sent
        print(
            f"{window or 'none':>6} {requests:>9} {seen['summary requests']:>10} "
            f"{seen['invalid']:>8} {seen['oversized']:>10} {sent:>12,} {sent / baseline:>17.1%} "
            f"{seen['extends'] / (requests - 1):>7.1%}"
        )


if __name__ == "__main__":
    main()
