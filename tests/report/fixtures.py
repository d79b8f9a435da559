"""Fixtures for the tests of a report, wherever they are."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from cd_lightning.cli import main
from cd_lightning.runs.severity import warning_kinds


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("the page needs chromium on the PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as it,
    ):
        yield it


@pytest.fixture
def without_figures(monkeypatch):
    """Drawing is most of a report's time."""
    monkeypatch.setattr("cd_lightning.report.assembly.pictures", lambda *_: ())


@pytest.fixture
def opened(browser, without_figures):
    """Reports the folder logs, and opens its page. An error in its script fails the test."""
    errors = []

    def open_page(width=1280):
        main(["report", "logs"])
        context = browser.new_context(offline=True, viewport={"width": width, "height": 700})
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(Path("report/index.html").absolute().as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not errors


def assert_needs_no_program(page):
    """No text of a page, folded or not, has a backtick, a flag or a warning's code."""
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    text = page.inner_text("body")
    codes = "|".join(code for code in warning_kinds() if "_" in code)
    assert re.findall(rf".*(?:`|--\w|{codes}).*", text) == []
