"""What a real Chat Completions service refuses."""

import json
import re


def require(condition, problem):
    if not condition:
        raise ValueError(problem)


def check_chat(body):
    messages, seen, unanswered = body["messages"], set(), []
    require(messages and messages[-1]["role"] != "assistant", "the last message asks nothing")
    for message in messages:
        if message["role"] == "tool":
            require(unanswered[:1] == [message["tool_call_id"]], "a result answers no call")
            require(isinstance(message["content"], str), "a result is not text")
            unanswered.pop(0)
            continue
        require(not unanswered, f"calls have no result: {unanswered}")
        require(message["content"] or message.get("tool_calls"), "a message is empty")
        require(message.get("tool_calls") != [], "tool_calls is empty")
        for call in message.get("tool_calls", ()):
            require(re.fullmatch(r".{1,40}", call["id"]), "a call's id is empty or too long")
            require(call["id"] not in seen, "a call's id is used twice")
            require(re.fullmatch(r"[\w-]{1,64}", call["function"]["name"], re.A), "bad tool name")
            require(isinstance(json.loads(call["function"]["arguments"]), dict), "bad arguments")
            seen.add(call["id"])
            unanswered.append(call["id"])
    require(not unanswered, f"calls have no result: {unanswered}")
    require(body.get("tools") != [], "tools is empty")
    require("\\u0000" not in json.dumps(body).replace("\\\\", ""), "the body holds NUL")
