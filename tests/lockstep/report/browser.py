"""A headless browser, in which a page must open with no error and no request."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

FLAGS = "--disable-background-networking --disable-quic --no-first-run --disable-component-update --disable-sync"
HOSTILE = ["<script>alert(1)</script>", "=1+1", '"><img src=x onerror=alert(1)>', r"$\oops{$", "猫 قطة 🐈"]


@contextmanager
def chromium():
    """Gives a function that opens a folder's report."""
    api = pytest.importorskip("playwright.sync_api")
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=FLAGS.split())

        def visit(folder):
            address, events = Path(folder, "report.html").resolve().as_uri(), []
            page = browser.new_page(offline=True)
            for event in ("request", "console", "pageerror", "dialog"):
                page.on(event, lambda what: events.append(getattr(what, "url", str(what))))
            page.goto(address)
            assert events == [address]
            assert not page.locator("script, [onerror]").count()
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            page.set_viewport_size({"width": 400, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == 400, "too wide for a phone"
            return page

        yield visit
        browser.close()
