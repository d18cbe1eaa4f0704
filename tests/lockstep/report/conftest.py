import shutil
from pathlib import Path

import pytest

FLAGS = "--disable-background-networking --disable-quic --no-first-run --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=FLAGS.split())


@pytest.fixture
def visit(browser):
    """Opens a folder's page, which must cause no error and no request, and fit a phone."""
    context = browser.new_context(offline=True, viewport={"width": 400, "height": 800})

    def opened(folder):
        page, address, events = context.new_page(), Path(folder, "report.html").resolve().as_uri(), []
        for event in ("request", "console", "pageerror", "dialog"):
            page.on(event, lambda what: events.append(getattr(what, "url", str(what))))
        page.goto(address)
        assert events == [address]
        assert not page.locator("script, [onerror]").count()
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") == 400
        return page

    yield opened
    context.close()
