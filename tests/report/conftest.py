import shutil
from pathlib import Path

import pytest

VIEWPORT_WIDTH = 360


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("requires chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": VIEWPORT_WIDTH, "height": 700})


@pytest.fixture
def open_report(page):
    """Return a report's text, after asserting that it fits a phone and has no scripts or external resources."""

    def open_file(file):
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(Path(file).absolute().as_uri())
        assert len([url for url in urls if not url.startswith("data:")]) == 1
        assert page.evaluate("document.documentElement.scrollWidth") <= VIEWPORT_WIDTH
        assert not page.locator("script").count()
        return page.inner_text("body")

    return open_file


@pytest.fixture
def run_copy(classification_run):
    return Path(shutil.copytree(classification_run, "run"))
