"""A page that follows a thread, while the thread, the network and the reader do awkward things."""

import json

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

AGENT = """
from kit.documents import obedient
from kit.memories import extractor

@tool(approval=True)
def refund(amount: int) -> str:
    "Pay money back."
    return f"Paid {amount}."

def play(request):
    last = str(request.messages[-1]["content"])
    if "Count" in last:
        return "".join(f"{n} \\N{PENGUIN} **and** " for n in range(300))
    return Fail(400, "Refused.") if "Break" in last else obedient(request)

def side(request):
    return Fail(400, "No.") if Path("refuse").exists() else extractor(request)

clerk = Agent(ScriptedModel(obedient), name="clerk", tools=[refund])
parts = [Memory(), Delegate(clerk)]
agent = Agent(ScriptedModel(play, side=side), tools=[refund], components=parts)
"""
IN_ORDER = """
Path("a.csv").write_text("n\\n42\\n")
calls = [Call("refund", {"amount": 1}), Call("run_sql", {"sql": "FROM a"})]
agent = Agent(ScriptedModel([calls, "Done."]), tools=[refund], components=[SQL("a.csv")])
"""
REFUND = 'call refund {"amount": 5}'
SHOWN = """() => {
    const log = document.getElementById("log").cloneNode(true);
    for (const one of log.querySelectorAll("[open]")) one.open = false;
    for (const one of log.querySelectorAll("[data-load]")) one.replaceChildren();
    const { busy } = document.getElementById("content").dataset;
    const dot = document.querySelector("#threads [aria-current] .dot")?.title;
    return `${busy} ${dot} ${log.innerHTML.replace(/\\s*(<|>)\\s*/g, "$1")}`;
}"""


def say(page, text, key="Enter"):
    box = page.get_by_label("Message", exact=True)
    box.fill(text)
    box.press(key)
    expect(box).to_have_value("")


def stands(page, *statuses):
    """Wait until the turns stand so, and the page is the same as a fresh load of it."""
    for index, status in enumerate(statuses):
        expect(page.locator("#log > * > .ending").nth(index)).to_have_attribute(
            "data-status", status
        )
    expect(page.locator("#log > .exchange")).to_have_count(len(statuses))
    fresh = page.context.new_page()
    for _ in range(10):  # what follows a turn may still be on its way
        fresh.goto(page.url)
        if fresh.evaluate(SHOWN) == page.evaluate(SHOWN):
            break
    assert page.evaluate(SHOWN).split("<") == fresh.evaluate(SHOWN).split("<")
    fresh.close()


def test_a_page_that_follows_queueing_steering_and_edits_equals_a_fresh_one(served):
    served.start(AGENT)
    page = served.tab()
    say(page, REFUND)
    stands(page, "waiting")
    other = served.tab()
    other.goto(page.url)
    say(page, "Never mind.")
    stands(other, "waiting", "queued")
    page.locator(".queued").get_by_text("Cancel").click()
    stands(other, "waiting", "withdrawn")
    say(page, "Steering.", "Control+Enter")
    page.get_by_role("button", name="Approve", exact=True).click()
    stands(other, "completed", "cancelled")
    say(page, "Break.")
    stands(other, "completed", "cancelled", "failed")
    say(page, "Count.")
    stands(other, "completed", "cancelled", "closed", "completed")

    page.get_by_label("Edit this message").nth(1).click()
    page.get_by_label("Edited message").nth(1).fill("Edited.")
    page.keyboard.press("Control+Enter")
    expect(other.locator(".bubble")).to_have_text([REFUND, "Edited."])
    stands(page, "completed", "completed")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    page.get_by_label("Fork from here").first.click()
    expect(page).not_to_have_url(other.url)
    say(page, "In the fork.")
    stands(page, "completed", "completed")
    page.go_back()
    say(other, "Count.")
    stands(page, *["completed"] * 3)


def test_a_page_that_follows_compaction_and_erasure_equals_a_fresh_one(served):
    served.start(AGENT)
    page = served.tab()
    for text in ("Please note zqcats.", "Count.", "Count."):
        say(page, text)
    stands(page, *["completed"] * 3)
    thread = page.url.rpartition("/")[2]
    compact = ("compact", thread, "--agent=app:agent", "--user=ada")
    (refuse := served.folder.path / "refuse").touch()
    served.folder.perdure(*compact)
    refuse.unlink()
    page.reload()
    expect(page.locator(".working")).to_have_count(0)
    served.folder.perdure(*compact)
    stands(page, *["completed"] * 3, "imported")

    def forget(**what):
        url, headers = f"{served.url}/api/forget", {"origin": served.url}
        assert page.request.post(url, data=what, headers=headers).ok

    forget(memory=page.request.get(f"{served.url}/api/memories").json()["items"][0]["id"])
    expect(page.locator("#log")).not_to_contain_text("Has zqcats")
    stands(page, *["completed"] * 3, "imported")
    forget(thread=thread)
    expect(page.get_by_role("heading", name="Not found")).to_be_visible()


def test_a_child_asks_in_its_parents_page_and_its_own_page_follows(served):
    served.start(AGENT)
    page = served.tab()
    say(page, f"call clerk {json.dumps({'task': REFUND})}")
    stands(page, "waiting")
    page.locator("summary", has_text="clerk").click()
    child = served.tab()
    child.goto(served.url + page.get_by_text("Open its thread").get_attribute("href"))
    expect(child.get_by_text("Waiting for a decision")).to_be_visible()
    page.get_by_role("button", name="Approve", exact=True).press("Enter")
    expect(page.locator(".child .prose")).to_have_text("Paid 5.")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    stands(page, "completed")
    stands(child, "completed")


def test_a_typed_answer_that_fails_its_checks_is_reviewed_in_the_page(served):
    script = """ScriptedModel(['["x"]', "[1]"])"""
    served.start(f"agent = Agent({script}, output=list[int], components=[Output('delegated')])")
    page = served.tab()
    say(page, "Numbers.")
    stands(page, "waiting")
    page.get_by_label("Your answer").press_sequentially("Use digits.\n")
    stands(page, "completed")
    expect(page.locator(".aside")).to_have_text(
        "An answer failed its checks. Answered: Use digits."
    )


def test_a_fold_that_is_opened_early_is_filled_once_its_call_has_run(served):
    served.start(f"{AGENT}\n{IN_ORDER}")
    page = served.tab()
    say(page, "Go.")
    page.locator("summary", has_text="run_sql").click()
    page.get_by_role("button", name="Approve", exact=True).click()
    expect(page.locator(".called td")).to_have_text("42")


def test_what_is_typed_while_a_message_is_on_its_way_is_kept_and_sent_in_order(served):
    served.start(AGENT)
    page, held = served.tab(), []
    page.route("**/messages", lambda route: held.append(route), times=1)
    with page.expect_request("**/messages"):
        page.get_by_label("Message", exact=True).press_sequentially("One\n\nTwo\nThree\nFo")
    held[0].continue_()
    expect(page.locator(".bubble")).to_have_text(["One", "Two", "Three"])
    page.keyboard.type("ur")
    page.reload()
    expect(page.get_by_label("Message", exact=True)).to_have_value("Four")


def test_a_message_whose_receipt_was_lost_is_not_doubled_by_sending_it_again(served):
    served.start(AGENT)
    page = served.tab()
    page.route("**/messages", lambda route: (route.fetch(), route.abort()), times=1)
    page.get_by_label("Message", exact=True).press_sequentially("Once\n")
    expect(page.locator("#toast")).to_contain_text("out of reach")
    page.keyboard.press("Enter")
    stands(page, "completed")


def test_a_page_outlasts_a_proxy_that_finds_no_server(served):
    served.start(AGENT)
    page = served.tab()
    say(page, "One.")
    stands(page, "completed")
    page.route("**/threads/**", lambda route: route.fulfill(status=502, body="Bad gateway"))
    served.process.kill()
    served.process.wait()
    for _ in range(2):
        with page.expect_response(page.url):
            pass
    served.restart()
    page.unroute("**/threads/**")
    say(page, "Two.")
    stands(page, "completed", "completed")
    expect(page.get_by_text("Reconnecting")).to_be_hidden()
