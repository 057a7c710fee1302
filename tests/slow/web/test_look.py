"""Every page, wide and narrow, light and dark. SCREENSHOTS names a folder to keep pictures in."""

import os
from pathlib import Path

import pytest
from kit import tour
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

PHONE = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}
SPILLING = """() => [document.documentElement, ...document.querySelectorAll(".scroller, #bar")]
    .some((box) => box.scrollWidth > box.clientWidth)"""
NAMELESS = """() => [...document.querySelectorAll("a, button, summary, input, select, textarea")]
    .filter((e) => e.checkVisibility())
    .filter((e) => !(e.ariaLabel || e.textContent.trim() || e.querySelector("img[alt]")))
    .map((e) => e.outerHTML)"""


@pytest.mark.parametrize("shape", ["wide", "narrow"])
def test_no_page_spills_sideways_or_has_a_control_with_no_name(served, shape, tmp_path):
    served.start("from kit.tour import analyst\nagent = analyst()")
    options = PHONE | {"color_scheme": "dark"} if shape == "narrow" else {}
    page, kept = served.tab(**options), Path(os.environ.get("SCREENSHOTS", tmp_path))

    def look(name, path=None):
        if path:
            page.goto(served.url + path)
        page.screenshot(path=kept / f"{shape}-{name}.png", animations="disabled")
        assert not page.evaluate(SPILLING), name
        assert page.evaluate(NAMELESS) == [], name

    def say(text):
        page.get_by_label("Message", exact=True).fill(text)
        page.get_by_role("button", name="Send").click()

    look("new")
    for name in ("memory", "files", "stories", "approvals"):
        look(f"{name}-empty", f"/{name}")
    page.goto(served.url)
    say(tour.HEAVIEST)
    expect(page.locator(".notice")).to_contain_text("Remembered: Give weights in grams.")
    expect(page.locator("#bar h1")).to_have_text("Penguin weights by species")
    thread = page.url.removeprefix(served.url)
    look("chat")
    say(tour.REPORT)
    page.locator("summary", has_text="checker").click()
    expect(page.locator(".child")).to_contain_text("Confirmed")
    expect(page.get_by_role("button", name="Approve", exact=True)).to_be_visible()
    look("approval")
    look("approvals", "/approvals")
    page.get_by_role("button", name="Approve", exact=True).click()
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    page.goto(served.url + thread)
    page.locator('[data-status="completed"]').nth(1).get_by_label("Bad answer").click()
    expect(page.get_by_label("Comment")).to_be_visible()
    look("answer")
    done = served.folder.perdure(
        "compact", thread.split("/")[-1], "--agent=app:agent", "--user=ada"
    )
    assert done.returncode == 0, done.stderr
    expect(page.get_by_text("Earlier messages were summarised here")).to_be_visible()
    page.locator("#picker").set_input_files(
        {"name": "field notes.md", "mimeType": "text/plain", "buffer": b"# Notes\n\nWindy.\n"}
    )
    look("attaching")
    say("Break.")
    expect(page.get_by_role("button", name="Try again")).to_be_visible()
    look("failure")
    page.locator("summary", has_text="run_sql").click()
    expect(page.locator(".called table")).to_contain_text("Gentoo")
    look("folds")
    look("inspector", f"{thread}/inspect")
    look("explain", f"{thread}/inspect?request=3#explained")
    look("file-edit", "/files/field%20notes.md?edit=1")
    page.get_by_label("The file's text").fill("# Notes\n\nCalm, and cold.\n")
    page.get_by_role("button", name="Save").click()
    page.get_by_text("Compare with 2").click()
    expect(page.locator(".added")).to_have_text("+Calm, and cold.")
    look("compare")
    page.goto(f"{served.url}/stories/weights")
    for action in ("Publish", "Share"):
        page.get_by_role("button", name=action).click()
    link = page.get_by_role("link", name="the link").get_attribute("href")
    page.get_by_label("More").click()
    look("story")
    look("shared", link)
    for path in (
        "memory",
        "files",
        "stories",
        "results/r1",
        "search?q=gentoo",
        "account",
        "nowhere",
    ):
        look(path.partition("?")[0].partition("/")[0], f"/{path}")
    page.goto(f"{served.url}/account")
    if shape == "narrow":
        page.get_by_label("Menu").click()
        look("menu")
        page.keyboard.press("Escape")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    look("sign-in")
