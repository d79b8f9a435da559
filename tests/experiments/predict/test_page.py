"""The page of `predict` in a real browser."""

import re
from pathlib import Path

import pytest

from tests import tiny
from tests.experiments.predict.long_rows import LONG, SHORT, ids_of, trained
from tests.first_letters import QUIET
from tests.oracles import plain_token_scores
from tests.report.fixtures import browser  # noqa: F401

PHONE = 360


@pytest.fixture
def result(llama):
    return trained(llama, l2=100)


@pytest.fixture
def shown(result, browser):  # noqa: F811
    """Predicts, and opens the page on a phone. An error or a request fails the test."""
    faults = []

    def open_page(texts, **options):
        table = result.predict(texts, layer=1, page="out/page.html", **options, **QUIET)
        context = browser.new_context(offline=True, viewport={"width": PHONE, "height": 700})
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.goto(Path("out/page.html").absolute().as_uri())
        page.on("request", lambda request: faults.append(request))
        return table.sort_values("probability", ascending=False, kind="stable"), page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not faults


def score_in(page):
    found = re.match(r"Score (\S+) at layer (\d)", page.locator("#readout").inner_text())
    return float(found[1]), int(found[2])


def test_rows_stand_from_the_highest_down_with_their_passages_and_scores(result, shown):
    table, page = shown([*LONG[:4], *SHORT[:3]])
    rows = page.locator("article")
    assert page.locator(".text").all_text_contents() == [f"<bos>{text}" for text in table.text]
    for article, row in zip(rows.all(), table.fillna("").itertuples(), strict=True):
        heading = article.locator("h2").inner_text()
        assert f"Probability {row.probability:.3f}" in heading
        assert heading.endswith(f"row {row.row}")
        assert "".join(article.locator(".passage").all_text_contents()).strip() == row.passage

    expected = plain_token_scores(tiny.model(), ids_of(table.text.iloc[0]), result)
    tokens = rows.first.locator(".text span")
    for layer in (1, 2):
        colours = tokens.evaluate_all("all => all.map(e => getComputedStyle(e).backgroundColor)")
        is_orange = [each.startswith("rgba(224") for each in colours]
        assert is_orange == (expected[layer] > 0).tolist()
        tokens.nth(layer + 2).hover()
        assert score_in(page) == (pytest.approx(expected[layer, layer + 2], abs=0.01), layer)
        page.locator("#layer").fill("2")

    rows.first.locator("summary").click()
    cells = rows.first.locator(".map div:not(.axis) i")
    cells.nth(5).click(position={"x": 3, "y": 3})
    assert cells.count() == expected.shape[1]
    assert score_in(page) == (pytest.approx(expected[0, 5], abs=0.01), 0)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE


def test_users_text_stays_text(shown):
    texts = [
        "</script><script>alert(1)</script><img src=x onerror=alert(2)><!--",
        "{{ 7 * 7 }} &amp; 日本語 🙂\n  second line " + "w" * 300,
    ]
    table, page = shown(texts)
    page.locator("article summary").first.click()
    assert page.locator(".text").all_text_contents() == [f"<bos>{text}" for text in table.text]
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE


def test_of_ten_thousand_rows_the_page_has_the_highest_and_draws_a_few_at_a_time(shown):
    table, page = shown([f"Lyon {number}" for number in range(10_000)])
    assert "the 200 highest of 10,000 rows" in page.locator("p").first.inner_text()
    assert Path("out/page.html").stat().st_size < 200_000
    assert page.locator("article").count() == 20
    page.get_by_role("button").click()
    expected = [f"<bos>{text}" for text in table.text[:40]]
    assert page.locator(".text").all_text_contents() == expected


def test_of_very_long_rows_the_page_has_as_much_as_stays_quick_and_says_so(shown, monkeypatch):
    monkeypatch.setattr("cd_lightning.experiments.predict.page.MOST_TOKENS", 40)
    monkeypatch.setattr("cd_lightning.experiments.predict.page.MOST_SCORES", 3 * 40 * 5)
    table, page = shown(LONG)
    assert "the 5 highest of 30 rows" in page.locator("p").first.inner_text()
    for text, row in zip(page.locator(".text").all(), table[:5].itertuples(), strict=True):
        omitted = re.findall(r"\[(\d+) \w+ tokens are not shown\]", text.text_content())
        assert text.locator("span").count() + sum(map(int, omitted)) == len(ids_of(row.text))
        assert "".join(text.locator(".passage").all_text_contents()).strip() == row.passage
