"""Files on the wire, in each protocol and within each provider's limits."""

import base64
import io
import re

import pytest
from kit.media import PDF, picture
from kit.services import PROTOCOLS, Anthropic, Chat, Google, Mistral, Responses, Say
from PIL import Image

from perdure import Attachment, InputError

WAV = b"RIFF\x24\0\0\0WAVEfmt " + bytes(32)


def holds(service, data):
    return base64.b64encode(data) in service.server.bodies[-1]


def images(service):
    found = re.findall(rb"iVBORw0KGgo[\w+/=]+", service.server.bodies[-1])  # PNG, in base64
    return [base64.b64decode(data) for data in found]


@pytest.mark.parametrize("kind", PROTOCOLS)
def test_files_from_a_message_and_from_tools_reach_the_model(make, serve, kind):
    given, made, paper = picture(seed=1), picture(seed=2), PDF + b"% another\n"

    def fetch(pdf: bool) -> Attachment:
        return Attachment(paper if pdf else made)

    calls = Say(calls=[("fetch", {"pdf": pdf}) for pdf in (False, True)])
    service = kind(serve, [calls, "Seen."])
    make(service.model(), tools=[fetch]).run_sync("", attachments=[given, PDF, b"Some notes."])
    assert images(service) == [given, made]
    assert holds(service, PDF) and holds(service, paper)
    assert b"Some notes." in service.server.bodies[-1]


@pytest.mark.parametrize("kind", PROTOCOLS)
def test_a_very_tall_image_is_scaled_and_later_turns_work(make, serve, kind):
    service = kind(serve, ["Seen.", "Still fine."])
    agent = make(service.model())
    Image.new("RGB", (100, 9000)).save(tall := io.BytesIO(), "PNG")
    agent.run_sync("Look.", thread="t", attachments=[tall.getvalue()])
    assert agent.run_sync("And now?", thread="t").output == "Still fine."
    assert [Image.open(io.BytesIO(data)).size for data in images(service)] == [(22, 2000)]


@pytest.mark.parametrize(("kind", "most"), [(Anthropic, 100), (Mistral, 8)])
def test_the_oldest_images_give_way_at_the_providers_limit(make, serve, kind, most):
    pictures = [picture(2, 2, seed=n) for n in range(most + 2)]
    service = kind(serve, ["One.", "Two."])
    agent = make(service.model())
    for batch in (pictures[:4], pictures[4:]):
        agent.run_sync("Look.", thread="t", attachments=batch)
    assert images(service) == pictures[2:]


def test_audio_goes_to_models_that_take_it_and_is_named_to_the_rest(make, serve):
    google, chat, claude = (kind(serve, ["Heard."]) for kind in (Google, Chat, Anthropic))
    sound = Attachment(WAV, name="note.wav")
    with pytest.raises(InputError, match="audio/wav"):
        make(Responses(serve, []).model()).run_sync("Listen.", attachments=[sound])
    make(google.model()).run_sync("Listen.", thread="t", attachments=[sound])
    make(chat.model(accepts=["*/*"])).run_sync("Again.", thread="t")
    make(claude.model()).run_sync("Again.", thread="t")
    assert [holds(service, WAV) for service in (google, chat, claude)] == [True, True, False]
    assert chat.requests[0]["messages"][0]["content"][1]["input_audio"]["format"] == "wav"
    assert b"'note.wav' is not shown" in claude.server.bodies[0]
