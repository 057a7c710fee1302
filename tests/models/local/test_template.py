import pytest

from perdure.models.local import serve

TOOLS = [{"type": "function", "function": {"name": "read_file", "parameters": {"type": "object"}}}]
CALL = '<tool_call>[{"name": "read_file", "arguments": {"path": "a"}}]</tool_call>'


@pytest.fixture
def smollm(tiny):
    tiny.template += "{# SmolLM #}"
    return serve(str(tiny.save()))


def test_smollm_sees_tools_calls_results_and_every_message(smollm, post):
    function = {"name": "read_file", "arguments": '{"path": "a"}'}
    call = {"id": "1", "type": "function", "function": function}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "first"},
        {"role": "user", "content": [{"type": "text", "text": "second"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "the result"},
        {"role": "user", "content": "third"},
    ]
    prompt = post(smollm, "/apply-template", {"messages": messages, "tools": TOOLS})[1]["prompt"]
    parts = ["read_file", "Be brief.", "first", "second", CALL, "the result", "third"]
    assert sorted(parts, key=prompt.index) == parts
    assert smollm.supports_tools


def test_the_results_of_parallel_calls_share_one_turn(smollm, post):
    function = {"name": "read_file", "arguments": "{}"}
    calls = [{"id": name, "type": "function", "function": function} for name in "ab"]
    messages = [
        {"role": "user", "content": "Read both."},
        {"role": "assistant", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": name * 3} for name in "ab"),
    ]
    prompt = post(smollm, "/apply-template", {"messages": messages, "tools": TOOLS})[1]["prompt"]
    assert "aaa\n\nbbb" in prompt
    assert prompt.count("<|im_start|>user") == 2


def test_without_tools_the_template_adds_no_words(smollm, post):
    _, reply = post(smollm, "/apply-template", {"messages": [{"role": "user", "content": "Hi"}]})
    assert reply["prompt"] == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_smollm3_sees_its_earlier_calls_and_does_not_think(tiny, post):
    tiny.template += "{# SmolLM /no_think tools #}"
    server = serve(str(tiny.save()))
    function = {"name": "read_file", "arguments": '{"path": "a"}'}
    calls = [{"id": name, "type": "function", "function": function} for name in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Read both."},
        {"role": "assistant", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": name * 3} for name in "ab"),
    ]
    prompt = post(server, "/apply-template", {"messages": messages, "tools": TOOLS})[1]["prompt"]
    parts = ["Be brief.", "read_file", "Read both.", '{"path": "a"}', "aaa", "bbb"]
    assert sorted(parts, key=prompt.index) == parts
    assert prompt.count("<|im_start|>user") == 2 and prompt.endswith("<think>\n\n</think>\n")
    assert server.supports_tools


def test_another_model_keeps_its_own_template(tiny, post):
    tiny.template = "OWN " + tiny.template
    server = serve(str(tiny.save()))
    _, reply = post(server, "/apply-template", {"messages": [{"role": "user", "content": "Hi"}]})
    assert reply["prompt"].startswith("OWN ")
    assert not server.supports_tools
