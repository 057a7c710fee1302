import pytest

from examples import mcp_client
from perdure.testing import Call, ScriptedModel, crash_everywhere

STEPS = [Call("notes_add", {"text": "Buy tea"}), Call("notes_find"), "Noted."]


def script(request):
    return STEPS[sum(message["role"] == "assistant" for message in request.messages)]


@pytest.mark.slow
async def test_no_crash_saves_a_note_twice_or_loses_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notes = tmp_path / "notes.txt"

    async def ask(agent):
        return (await agent.run("go", thread="t", message_id="m")).output

    survived = await crash_everywhere(
        lambda folder: mcp_client.build(ScriptedModel(script), folder / "perdure.db"),
        ask,
        observe=lambda _: notes.read_text() if notes.exists() else "",
        reset=lambda: notes.unlink(missing_ok=True),
    )
    assert notes.read_text() == "Buy tea\n"
    assert any("before ToolReturned 1" in crash for crash in survived.crashes)
    assert not survived.missed
