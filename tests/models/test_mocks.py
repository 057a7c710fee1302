"""The strict services refuse what the real ones do, so that their acceptance means something."""

import json

import pytest
from kit.services import (
    Anthropic,
    BudgetedAnthropic,
    Chat,
    DeepSeek,
    Google,
    Mistral,
    Responses,
    call,
)

GONE = object()
# A place in a valid request, what is put there, and the refusal.
FAULTS = [
    (Chat, "messages.3", {"role": "user", "content": "Hi."}, "no result"),
    (Chat, "messages.2.tool_calls.0.function.arguments", "[]", "bad arguments"),
    (Chat, "messages.2.thinking", "Hm.", "SDK"),
    (Mistral, "messages.2.tool_calls.0.id", "call_12345", "nine characters"),
    (DeepSeek, "messages.2.reasoning_content", GONE, "passed back"),
    (Responses, "input.1.encrypted_content", GONE, "bare id"),
    (Responses, "input.1.encrypted_content", "forged", "not be verified"),
    (Responses, "input.1", GONE, "lacks its reasoning"),
    (Responses, "input.3.call_id", "other", "answers no call"),
    (Responses, "tools.0.strict", GONE, "SDK"),
    (Anthropic, "system.0.text", "Edited.", "invalid signature"),
    (Anthropic, "messages.1.content.0.thinking", "Edited.", "invalid signature"),
    (Anthropic, "messages.2.content.0.tool_use_id", "other", "answers no call"),
    (Anthropic, "messages.1.content.1.input", "{}", "SDK"),
    (BudgetedAnthropic, "messages.1.content.0", GONE, "begin with thinking"),
    (BudgetedAnthropic, "thinking", GONE, "thinking, which is off"),
    (Google, "contents.1.parts.0.thoughtSignature", GONE, "no signature"),
    (Google, "contents.1.parts.0.thoughtSignature", "Zm9yZ2Vk", "corrupted"),
    (Google, "contents.2.parts.0.functionResponse.name", "other", "do not match"),
    (Google, "generationConfig.thinking", {}, "Extra inputs"),
]


def look() -> str:
    return "found"


@pytest.mark.parametrize(("kind", "place", "value", "refusal"), FAULTS)
def test_one_fault_in_a_valid_request_is_refused(make, serve, kind, place, value, refusal):
    service = kind(serve, [call("look"), "Done."])
    make(service.model(), tools=[look], instructions="Be brief.").run_sync("Go.")
    body = holder = json.loads(service.server.bodies[1])
    *path, last = (int(step) if step.isdigit() else step for step in place.split("."))
    for step in path:
        holder = holder[step]
    if value is GONE:
        del holder[last]
    else:
        holder[last] = value
    with pytest.raises(ValueError, match=refusal):
        service.check(body)
