"""An agent with every feature that the server shows, and a user who has used them all."""

import json

from kit.documents import obedient
from kit.memories import extractor
from kit.tables import SALES
from perdure import ask_user, tool
from perdure.components import SQL, Files, Memory, Stories, Titles
from perdure.testing import ScriptedModel

WORD = "zqword"  # is in all that the user has written, and in none of their ids
TABLE = '```table\n{"result": "r1"}\n```'


@tool(approval=lambda amount: "operator" if amount > 100 else True)
def refund(amount: int, why: str = "") -> str:
    """Pay money back."""
    return f"Paid {amount}."


def call(tool, **arguments):
    """The message that has `obedient` make this call."""
    return f"call {tool} {json.dumps(arguments)}"


def side(request):
    return f"On {WORD}" if request.purpose == "title" else extractor(request)


def features(folder):
    """The arguments of `host` or of `make`."""
    (sales := folder / "sales.csv").write_text(SALES)
    return {
        "model": ScriptedModel(obedient, side=side),
        "tools": [refund, ask_user],
        "components": [Memory(review=True), Files(), SQL(sales), Stories(), Titles()],
    }


async def furnish(user):
    """Returns the ids that the server chose. No work is owed by then."""
    note = {"name": "note.txt", "data": "enF3b3Jk"}
    said = f"Please note {WORD}."
    await user.say("chat", said, "renamed", message_id="m1", attachments=[note])
    await user.until("chat", "memories_changed")
    await user.say(
        "sums", call("run_sql", sql=f"SELECT sum(units) AS {WORD} FROM sales"), "renamed"
    )
    asked = {}
    for thread, amount in (("small", 5), ("large", 500)):
        events = await user.say(thread, call("refund", amount=amount, why=WORD), "waiting")
        (asked[thread],) = [e.data["pending"]["id"] for e in events if e.name == "asked"]
    await user.ok(
        "PUT", "/api/threads/chat/messages/m1/feedback", {"rating": "up", "comment": WORD}
    )
    await user.ok("PUT", "/api/files/plan.md", {"text": WORD})
    await user.ok("PUT", "/api/stories/q3", {"text": f"# {WORD}\n\n{TABLE}"})
    await user.ok("POST", "/api/stories/q3/publish", {"version": 1})
    story = await user.ok("PUT", "/api/stories/q3/sharing", {"shared": True})
    (proposal,) = (await user.ok("GET", "/api/memories?which=pending"))["items"]
    memory = await user.ok("POST", "/api/memories", {"text": f"Likes {WORD} tea."})
    return asked | {"link": story["link"], "memory": memory["id"], "proposal": proposal["id"]}
