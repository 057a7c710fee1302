"""Chromium, found on PATH or named by CHROMIUM, on a real `perdure serve`."""

import os
import shutil
from pathlib import Path

import pytest
from kit import web
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
NAMES = ("chromium", "chromium-browser", "google-chrome")
WIDE = {"width": 1280, "height": 860}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    assert path, "Install Chromium, or name it in CHROMIUM."
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=path, args=QUIET))
        browser.close()


class Served:
    def __init__(self, folder, browser):
        self.folder, self.browser = folder, browser
        self.contexts, self.complaints = [], []

    def start(self, source=None, port=0):
        """Serve `agent` of a module's source, or of the last one again."""
        if source:
            self.folder.write(f"sys.path.append({str(Path(web.__file__).parents[1])!r})\n{source}")
        self.process, self.url, self.link = web.start(self.folder, "--user", "ada", port=port)

    def restart(self):
        self.start(port=self.url.rpartition(":")[2])

    def tab(self, url=None, **options):
        """In a browser of its own. By default it follows the sign-in link."""
        self.contexts.append(self.browser.new_context(**{"viewport": WIDE} | options))
        page = self.contexts[-1].new_page()
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.on("console", self._note)
        page.on("dialog", lambda dialog: (self.complaints.append(dialog.message), dialog.accept()))
        page.on("request", self._check)
        page.on("response", lambda got: got.status == 500 and self.complaints.append(got.url))
        page.goto(url or self.link)
        return page

    def _note(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.complaints.append(message.text)

    def _check(self, request):
        if not request.url.startswith(self.url):
            self.complaints.append(f"a request for {request.url}")


@pytest.fixture
def served(folder, browser):
    """No page may fail, raise, break its content security policy, or call another host."""
    yield (served := Served(folder, browser))
    for context in served.contexts:
        context.close()
    assert served.complaints == []
