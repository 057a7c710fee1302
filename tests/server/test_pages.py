"""What the web app's server does, with no browser. tests/slow/web has the rest."""

import re
import threading
from http.cookies import SimpleCookie

import pytest
from kit import server
from kit.furnished import WORD, features, furnish

from perdure.server import Identity
from perdure.server.pages import chat, inspector

HTML = {"accept": "text/html"}


def cookie_of(answer):
    (morsel,) = SimpleCookie(answer.headers["set-cookie"]).values()
    return morsel, {"cookie": f"{morsel.key}={morsel.value}"}


async def test_the_link_signs_a_browser_in_until_it_signs_out(host):
    site = await host([])
    link = f"/sign-in?code={site.app._sign_in_code(Identity('ada', operator=True))}"
    morsel, cookie = cookie_of(await site.nobody.ask("GET", link))
    assert (morsel["httponly"], morsel["samesite"], morsel["secure"]) == (True, "lax", "")
    assert await site.nobody.ok("GET", "/api/me", headers=cookie) == {
        "user": "ada",
        "operator": True,
    }
    assert "set-cookie" not in (await site.nobody.ask("GET", link, headers=cookie)).headers
    await site.nobody.ask("POST", "/sign-out", headers=cookie | {"origin": site.url})
    assert (await site.nobody.ask("GET", "/api/me", headers=cookie)).status == 401
    stale = await site.nobody.ask("GET", "/sign-in?code=old")
    assert (stale.status, "earlier start" in stale.text) == (401, True)


async def test_signing_out_leaves_a_pasted_token_in_force(host):
    site = await host([])
    ada, proxied = await site.user("ada"), {"x-forwarded-proto": "https"}
    signed = await site.nobody.ask("POST", "/sign-in", data={"token": ada.token}, headers=proxied)
    morsel, cookie = cookie_of(signed)
    assert morsel["secure"]
    out = await site.nobody.ask("POST", "/sign-out", headers=cookie | {"origin": site.url})
    assert cookie_of(out)[0].value == ""
    assert (await ada.ok("GET", "/api/me"))["user"] == "ada"


@pytest.mark.parametrize(
    ("onward", "goes"),
    [
        ("/files/a%20b?edit=1", "/files/a%20b?edit=1"),
        *((other, "/") for other in ("//b.test", "/\\b.test", "/\t/b.test", "https://b.test", "")),
    ],
)
async def test_signing_in_leads_only_to_a_page_of_this_server(host, onward, goes):
    site = await host([])
    form = {"token": (await site.user("ada")).token, "next": onward}
    assert (await site.nobody.ask("POST", "/sign-in", data=form)).headers["location"] == goes


async def test_every_link_opens_before_and_after_an_erasure(host, tmp_path):
    site = await host(**features(tmp_path))
    ids = await furnish(ada := await site.user("ada"))

    async def crawl():
        seen, links = {}, ["/", f"/search?q={WORD}"]
        while links:
            if (link := links.pop()) not in seen:
                seen[link] = page = await ada.ask("GET", link, headers=HTML)
                assert page.status == 200, link
                html = page.text if "text/html" in page.headers["content-type"] else ""
                found = re.findall(r'(?:href|src|data-load)="(/[^"#]*)', html)
                links += [one.replace("&amp;", "&") for one in found]
        return seen

    seen = await crawl()
    assert {"/threads/chat/inspect?request=1", "/results/r1", f"/shared/ada/{ids['link']}"} < {
        *seen
    }
    assert "Remember this? Has zqword." in seen["/threads/chat"].text
    await ada.ok("POST", "/api/forget", {"memory": ids["proposal"]})
    await ada.ok("POST", "/api/forget", {"path": "plan.md"})
    assert not any(b"Has zqword" in page.body for page in (await crawl()).values())


async def test_an_open_page_is_sent_only_the_lines_of_a_reply_that_have_changed(host, serve):
    gate = threading.Event()
    start = [server.delta(content="Settled.\n\nGrow"), lambda _: gate.wait(60)]
    site = await host(serve([server.Response([*start, *server.says("ing.").chunks])]).model())
    ada, sent = await site.user("ada"), []
    await ada.ok("POST", "/api/threads/t/messages", {"text": "Go."})
    async with ada.events("/threads/t/live?after=1") as frames:
        async for frame in frames:
            sent += [line for patch in frame.data["patches"] for line in patch["lines"]]
            if "<p>Grow</p>" in sent:
                gate.set()
            if not frame.data["busy"]:
                break
    assert (sent.count("<p>Settled.</p>"), sent.count("<p>Growing.</p>")) == (1, 1)
    assert not any("Go." in line for line in sent)


async def test_a_long_thread_is_shown_in_windows_and_plotted_in_runs(host, monkeypatch):
    monkeypatch.setattr(chat, "EXCHANGES", 2)
    monkeypatch.setattr(chat, "MOST_EXCHANGES", 3)
    monkeypatch.setattr(inspector, "BARS", 3)
    ada = await (await host(lambda _: "ok")).user("ada")
    for n in range(6):
        await ada.say("t", f"number {n}", message_id=f"m{n}")

    async def shown(query):
        html = (await ada.ask("GET", f"/threads/t{query}")).text
        return re.findall(r'"bubble"[^>]*>number (\d)', html), "Later messages" in html

    assert await shown("") == (["4", "5"], False)
    assert await shown("?message=m1") == (["1", "2", "3"], True)
    plot = (await ada.ask("GET", "/threads/t/inspect")).text
    assert re.findall(r"<title>Request (\d)", plot) == ["2", "4", "6"]
