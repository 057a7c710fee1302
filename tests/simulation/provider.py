"""A hostile model service, in the place of the HTTP session. It speaks all four protocols."""

import asyncio
import contextlib
import json
import re
from functools import cache

from kit import services
from kit.rules import RULES
from kit.server import Response, refuses, sse
from kit.services import Say

from perdure import Model, Prices, Timeouts
from perdure.components.compaction.prompts import SUMMARY_PROMPT
from simulation.ledger import PRIVATE, QUESTION, WORD, require

SERVICES = {service.protocol: service for service in services.PROTOCOLS}
ODD = ("\x00", "\ud83d", "\U0001f600\u202e", "\r\n\r\ndata: [DONE]\n\n", '"\\', "</conversation>")
CHILD = "You are the child."
POISON = " hemlock"
BAD_ARGUMENTS = ('{"text": ', "[1]", '{"text": 5}', "", '{"other": NaN}', '{"text": "\\ud800"}')
REFUSALS = {
    "429": refuses(429, "slow down", headers={"retry-after": "0.1"}),
    "429 for days": refuses(429, "slow down", headers={"retry-after": "1400000"}),
    "5xx": refuses(503),
    "400": refuses(400, "something in the request is wrong"),
    "overflow": refuses(400, "the prompt is too long", "context_length_exceeded"),
}
DAMAGE = ("cut short", "dropped", "hung", "malformed", "error in a stream")
ODDITIES = (
    *("empty reply", "truncated reply", "empty call id", "reused call id", "bad arguments"),
    *("unknown tool", "odd text", "long reply"),
)
FAULTS = (*REFUSALS, *DAMAGE, *ODDITIES)
_SUMMARY = SUMMARY_PROMPT[:40].encode()
_EXTRACTION = b"New ("


@cache
def model(protocol, window):
    return Model(
        SERVICES[protocol].label,
        base_url=f"http://{protocol}.invalid/{window}",
        context_window=window,
        max_output=1100 if protocol == "anthropic" else 300,
        prices=Prices(1.0, 2.0),
        timeouts=Timeouts(first_token_s=0.3, idle_s=0.2),
    )


class Provider:
    def __init__(self, world):
        self._world, self._random = world, world.random
        self._last = ""
        self._down_until = 0
        self._services = {name: made(lambda *_, **__: None, []) for name, made in SERVICES.items()}
        for service in self._services.values():
            service.secret = 0

    @contextlib.asynccontextmanager
    async def post(self, url, *, data, **_):
        world, protocol = self._world, url.host.partition(".")[0]
        body, services.INPUT_TOKENS = json.loads(data), len(data) // 5
        with world.checking():
            world.ledger.sent(data)
            RULES[protocol](body)
            require(len(data) < 8 * int(url.parts[1]), "P3", "a request is twice the window")
        # Faults come in runs, or retries and fallbacks would hardly ever be used up.
        fault = self._last or self._random.choice(FAULTS)
        fault = fault if world.strikes("model", f"model: {fault}", 3 if self._last else 1) else ""
        self._last = fault if self._random.random() < 0.6 else ""
        if world.strikes("outage", "model: outage", 8):  # it outlasts every retry
            self._down_until = world.now + self._random.uniform(0.3, 2)
        if world.now < self._down_until and not world.calm:
            fault = "5xx"
        if POISON.encode() in data and not (_SUMMARY in data or _EXTRACTION in data):
            world.counts["fault: model: a text that is always refused"] += 1
            fault = "400"
        if not (response := REFUSALS.get(fault)):
            said = self._spoil(self._say(data), fault, protocol)
            self._plant(said, data)
            response = Response(self._damage(self._services[protocol].stream(said, body), fault))
        await asyncio.sleep(self._random.random() ** 2 / 25)
        yield _Stream(response, fault, self._random)

    def _plant(self, said, data):
        """Add a word for hooks to take out, to a reply in a conversation."""
        is_report = CHILD.encode() in data and not (said.calls or said.cut)
        if is_report or re.search(rb"You are (default|billing)\.", data):
            planted = self._world.planted("r" if is_report else "h")
            said.text = WORD.sub(rf"\g<0>{planted}", said.text, count=1)

    def _say(self, data):
        world, random = self._world, self._random
        if PRIVATE.encode() in data or QUESTION.encode() in data:
            return Say("Yes.")
        if _SUMMARY in data:
            words = dict.fromkeys(WORD.findall(data.decode()))
            return Say(" ".join(["Goal:", *random.sample([*words], min(len(words), 8))]))
        if _EXTRACTION in data:
            return Say(json.dumps({"verdicts": [*self._proposals(data.decode())]}))
        tools = [name for name in world.tools if f'"name":"{name}"'.encode() in data]
        if world.calm or not tools or random.random() < 0.5:
            typed = world.calm or random.random() < 0.8
            return Say(json.dumps({"word": world.text()}) if typed else world.text())
        names = random.choices(tools, k=random.choice((1, 1, 2, 3)))
        return Say(world.text(), [(name, self._arguments(name, data)) for name in names])

    def _arguments(self, tool, data):
        world, random = self._world, self._random
        if tool == "recall":
            return random.choice(({"handle": random.randint(1, 40)}, {"query": "tea"}))
        if tool == "update_plan":
            return {"items": [{"text": world.word()} for _ in range(random.randint(0, 2))]}
        if tool == "memory_search":
            return {"query": "tea"}
        if tool == "memory_save":
            word = [world.word(), *re.findall(r"note (zq\w+)\.", data.decode())][-1]
            return {"quote": f"note {word}.", "text": f"Has {word} {world.word()}."}
        return {{"child": "task", "ask_user": "question"}.get(tool, "text"): world.text()}

    def _proposals(self, text):
        world, (known, new) = self._world, text.rsplit(_EXTRACTION.decode(), 1)
        ids = re.findall(r"\\n(m[0-9a-f]{8}) ", known)
        for number, sentence in re.findall(r'\\n(\d+)\. \\"(.*?)\\"', new):
            for word in re.findall(r"note (zq\w+)\.", sentence):
                changes = ("fact", "change", "change", "forget")
                verdict = self._random.choice(changes) if ids else "fact"
                yield {
                    "sentence": int(number),
                    "verdict": verdict,
                    "id": "" if verdict == "fact" else self._random.choice(ids),
                    "text": f"Has {word} {world.word()}.",
                    "reason": "They said so.",
                }
        if world.strikes("model", "model: invented memory"):
            yield {"sentence": 99, "verdict": "fact", "text": f"Has {world.word()}."}

    def _spoil(self, said, fault, protocol):
        random = self._random
        name, arguments = said.calls[0] if said.calls else ("fetch", {"text": self._world.word()})
        match fault:
            case "empty reply":
                return Say(random.choice(("", " ")))
            case "truncated reply":
                said.cut = True
            case "empty call id":
                said.calls = [(name, arguments, ""), *said.calls[1:]]
            case "reused call id":
                said.calls = [(*call, "call_0_1") for call in said.calls or [(name, arguments)]]
            case "bad arguments":  # Google's are sent parsed
                bad = "{}" if protocol == "google" else random.choice(BAD_ARGUMENTS)
                # The ledger knows a call by its key, which an exact repeat may rightly share.
                said.calls = [(name, bad.replace("ud800", f"ud800 {self._world.steps}"))]
            case "unknown tool":
                said.calls = [(random.choice(("no such tool", "", "x" * 99)), {}), *said.calls]
            case "odd text":
                said.text += random.choice(ODD)
            case "long reply":
                said.text += " more" * random.choice((500, 3000))
        return said

    def _damage(self, chunks, fault):
        random, data = self._random, b"".join(chunks)
        if fault in ("cut short", "dropped", "hung"):
            data = data[: random.randrange(len(data))]
        elif fault in DAMAGE:
            junk = (b'data: {"type": \xff\n\n', b"data: [1]\n\n", b"data: null\n\n")
            error = sse({"type": "error", "error": {"type": "overloaded_error", "message": "busy"}})
            chunks.insert(
                random.randrange(len(chunks)),
                random.choice(junk) if fault == "malformed" else error,
            )
            data = b"".join(chunks)
        cuts = sorted({0, len(data), *(random.randint(0, len(data)) for _ in range(2))})
        return [data[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007


class _Stream:
    """As much of a response and its content as an endpoint reads."""

    def __init__(self, response, fault, random):
        self.status, self.headers, self.content = response.status, response.headers, self
        self._chunks, self._fault, self._random = response.chunks[::-1], fault, random

    def at_eof(self):
        return not self._chunks and self._fault not in ("dropped", "hung")

    async def readany(self):
        if self._chunks:
            if self._random.random() < 0.3:
                await asyncio.sleep(0.005)
            return self._chunks.pop()
        if self._fault == "dropped":
            raise ConnectionResetError
        if self._fault == "hung":
            await asyncio.Event().wait()
        return b""
