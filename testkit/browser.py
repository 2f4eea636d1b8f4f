"""Fixtures that open the product's pages in Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("needs Chromium on PATH: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def browser_page(browser):
    """An offline page, which must request no other resource and log no error."""
    page = browser.new_page(offline=True)
    problems = []

    def record_request(request):
        if not request.url.startswith("data:") and not request.is_navigation_request():
            problems.append(request.url)

    page.on("request", record_request)
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda message: problems.append(message.text))
    yield page
    page.close()
    assert problems == []
