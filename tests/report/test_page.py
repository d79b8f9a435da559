"""The page in a real browser."""

import base64
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cd_lightning.cli import main
from cd_lightning.config.errors import Notice
from cd_lightning.experiments.paper.anchor.record import Anchor, write_anchor
from cd_lightning.report.caveats import without_folders
from cd_lightning.report.naming import tails
from cd_lightning.report.study import Concept
from cd_lightning.runs.severity import Severity, warning_kinds
from tests.conftest import ROOT
from tests.experiments.trace.test_report import store_trace
from tests.planted import planted, probed
from tests.report.copies import classified, deep, store, store_large_study
from tests.report.fixtures import assert_needs_no_program
from tests.report.test_figures import TWO_PEAKS
from tests.run_folders import table


def test_a_dataset_with_its_own_setting_leaves_each_model_one_row(opened):
    for llm in "ab":
        store(llm, "cities")
        store(llm, "imdb", max_tokens=64)
    page = opened()
    headings = ["cities", "imdb (cut to 64 tokens)"]
    assert page.locator("#overview th").all_inner_texts()[1:] == [*headings, "a", "b"]
    assert page.locator("#overview td b").count() == 4
    assert page.locator("#charts button").all_inner_texts() == ["a", "b"] * 2
    others = [row["other settings"] for row in table("report/depths.csv")]
    assert others == ["", "", "cut to 64 tokens", "cut to 64 tokens"]


def test_an_unsafe_cell_names_its_caveats_which_lead_to_their_warnings(opened):
    store("a", warnings=["slow_path"])
    store("b", warnings=["slow_path", "few_test_rows", "truncated"])
    store("c", warnings=["few_test_rows", "text_baseline", "below_chance"])
    page = opened()
    expected = [
        [],
        ["some texts were truncated", "too few test rows"],
        [
            "below chance at some layers",
            "does not clearly beat a bag of words",
            "too few test rows",
        ],
    ]
    cells = page.locator("#overview td")
    assert [cell.locator("a").all_inner_texts() for cell in cells.all()] == expected
    cells.nth(1).locator("a").last.click()
    target = page.locator(":target")
    assert target.locator("p").all_inner_texts() == [
        "b on cities; c on cities. About few_test_rows."
    ]
    assert 0 <= target.locator("p").bounding_box()["y"] < 650
    assert page.locator("#warnings summary").last.inner_text() == "the run used a slower method"
    gravest = [row["warning"] for row in table("report/depths.csv")]
    assert gravest == ["", "truncated", "below_chance"]
    for name in ("depths", "points", "table3", "classes"):
        found = {row["model"]: row["caveats"] for row in table(f"report/{name}.csv")}
        assert [set(each.split(", ")) - {""} for each in found.values()] == list(map(set, expected))


def test_a_caveat_that_the_answer_gives_is_in_the_cell_though_it_is_no_warning(opened):
    run = classified()
    later = replace(run.concept_depth, layer=run.concept_depth.layer + 2)
    store("a", run=replace(run, beats=run.beats | {"text": later}))
    store("b", run=probed(*planted((0, 0.5, 0.5), rows=1500)))
    store("c", run=classified(metric="auc"), warnings=["imbalanced"])
    store("d", warnings=["imbalanced"])
    assert [
        cell.locator("a").all_inner_texts() for cell in opened().locator("#overview td").all()
    ] == [
        ["beats a bag of words only after the concept depth"],
        ["the peak is only a little above chance"],
        [],
        ["the labels are imbalanced"],
    ]


def test_only_a_tested_curve_is_said_to_be_at_chance(opened):
    store("a", run=classified((0, 0, 0)))
    store("b", run=replace(classified(), concept_depth=None))
    cells = opened().locator("#overview td").all_inner_texts()
    assert [cell.splitlines()[0] for cell in cells] == [
        "not significantly above chance",
        "no concept depth",
    ]


def test_each_dataset_has_a_line_on_what_was_probed(opened):
    run = classified()
    prints = replace(run.provenance.fingerprints, tokenizer="t")
    run = replace(run, provenance=replace(run.provenance, fingerprints=prints))
    flags = {"classes": ["no", "<b>yes"], "label_column": "mood", "template": "So {text}?"}
    store("a", "moods.csv", run, site="mlp_input", pooling="last", **flags)
    store("a", "moods.csv", run, site="residual", pooling="mean", span="text", **flags)
    usual, other = opened().locator("#probed dd div").all_inner_texts()
    assert usual == (
        'Labels in "mood": "no", "<b>yes". Prompt: "So {text}?". Probed: the MLP '
        "block's input, at the last token. Data: 300 rows in 5 folds."
    )
    assert other.endswith('the residual stream, at all tokens of "text", averaged.')
    assert "Labels" not in other


@pytest.mark.parametrize("others", [[], ["n"]])
def test_all_variants_are_shown_each_with_its_own_line_and_one_name(opened, others):
    store(variant="default")
    store(variant="aaa", noise=True)
    store(quantization="int8")
    for llm in others:
        store(llm)
    page = opened()
    names = ["m", "m, int8", "m, aaa", *others]
    assert page.locator("#charts button").all_inner_texts() == names
    assert page.locator("#overview tbody th").all_inner_texts() == names
    assert [row["variant"] for row in table("report/depths.csv")][:3] == ["default", "int8", "aaa"]
    lines = page.locator("#charts .curve").all()[:3]
    assert len({line.get_attribute("stroke-dasharray") for line in lines}) == 3
    assert len({line.get_attribute("stroke") for line in lines}) == (1 if others else 3)


def test_one_runs_page_reads_out_a_layers_values_and_the_peak_of_the_shown_metric(opened):
    run = classified(TWO_PEAKS, metric="auc")
    store(run=run)
    page = opened()
    for metric, words in (("auc", "AUC"), ("accuracy", "accuracy")):
        curve = run.curves[metric]
        for layer in range(1, run.n_layers):
            page.locator("#charts [role=img]").press("ArrowRight")
            low, high = curve.interval[layer]
            reading = page.inner_text("#reading")
            assert f"layer {layer}: {curve.values[layer]:.3f} ({low:.3f} to {high:.3f})" in reading
            assert ("peak" in reading) == (layer == np.argmax(curve.values))
            assert ("peak" in reading) == (f"peak {words}" in reading)
        page.select_option("#metric", "accuracy")


def test_a_tie_is_rounded_alike_in_the_overview_the_chart_and_the_tables(opened):
    run = classified()
    tied = replace(run.headline, values=[0.5, 0.5, 0.8125, 0.5, 0.5, 0.5])
    store(run=replace(run, curves=run.curves | {"accuracy": tied}))
    page = opened()
    for _ in range(2):
        page.locator("#charts [role=img]").press("ArrowRight")
    assert "layer 2: 0.812" in page.inner_text("#reading")
    assert "peak 0.812" in page.inner_text("#overview")
    assert "0.812" in Path("report/depths.tex").read_text()


def test_the_axis_counts_layers_while_one_model_is_shown(opened):
    store("a", run=deep(24))
    store("b", run=deep(40))
    page = opened()
    assert page.locator("#charts .tick").all_text_contents() == ["0", "0.25", "0.5", "0.75", "1"]
    page.locator("#models").get_by_label("b").uncheck()
    assert page.locator("#charts .tick").all_text_contents() == ["0", "5", "10", "15", "20"]
    tick = page.locator("#charts .tick").nth(3)
    tick.hover(force=True)
    assert "layer 15:" in page.inner_text("#reading")


def test_one_tap_on_another_chart_shows_its_values(opened, browser):
    store("a", "cities", deep(24))
    store("a", "stsa", deep(40))
    url = opened().url
    page = browser.new_context(has_touch=True, viewport={"width": 844, "height": 1400}).new_page()
    page.goto(url)
    for chart, last in zip(page.locator("#charts [role=img]").all(), (23, 39), strict=True):
        chart.tap(position={"x": chart.bounding_box()["width"] - 2, "y": 50})
        assert page.locator("#reading").is_visible()
        assert f"layer {last}:" in page.inner_text("#reading")
        assert page.locator(".cursor[visibility=visible]").count() == 1


_CELLS = """cells => cells.map(cell => {
    cell.scrollIntoView({block: "center"});
    const inView = (each) => {
        const box = each.getBoundingClientRect();
        return box.width > 0 && box.left >= 0 && box.right <= innerWidth && box.top >= -1;
    };
    const sizeOf = (each) => parseFloat(getComputedStyle(each).fontSize);
    const heading = cell.closest("table").rows[0].cells[cell.cellIndex];
    const label = getComputedStyle(cell, "::before").content;
    return {
        inView: inView(cell) && cell.scrollWidth <= cell.clientWidth,
        hasHeading: inView(heading) || label === JSON.stringify(heading.textContent),
        hasName: inView(cell.parentElement.cells[0]),
        size: Math.min(...[cell, ...cell.children].map(sizeOf)),
    };
})"""
_BOXES = "charts => charts.map(each => each.getBoundingClientRect().top + scrollY)"


def test_a_large_study_can_be_read_on_any_screen(opened, monkeypatch):
    """One test, since the study takes a while to report."""
    store_large_study()
    store_trace("trace", dataset="a_name_that_has_no_place_to_break" * 2)
    monkeypatch.setattr("cd_lightning.stats.bootstrap.RESAMPLES", 10)
    page = opened()
    assert page.locator("h2").all_inner_texts() == ["Curves", "Traces", "Warnings", "Downloads"]
    assert page.locator("table:visible").count() == 1
    grave = {each.label for each in warning_kinds().values() if each.severity != Severity.HARMLESS}
    assert set(page.locator("#overview td a").all_inner_texts()) == grave
    assert re.fullmatch(r"layer \d+ of 24", page.locator("#overview td b").first.inner_text())
    assert_needs_no_program(page)
    assert "Something is amiss." in page.inner_text("#warnings")
    assert "Or do not" not in page.inner_text("#warnings")
    for width, height in ((360, 700), (844, 390), (1024, 700), (1280, 700), (1920, 900)):
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        cells = page.locator("td:not(:empty)").evaluate_all(_CELLS)
        assert len(cells) > 100
        for cell in cells:
            assert cell.pop("size") >= 12
            assert all(cell.values()), (width, cell)
        check_readings(page, width, height)


def check_readings(page, width, height):
    """Pointing at a chart, at the screen's top or bottom, shows all values and moves nothing."""
    charts = page.locator("#charts [role=img]")
    before = charts.evaluate_all(_BOXES)
    for chart, edge in ((charts.first, "end"), (charts.first, "start"), (charts.nth(2), "center")):
        chart.evaluate(f"chart => chart.scrollIntoView({{block: '{edge}'}})")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        plot = chart.bounding_box()
        page.mouse.move(plot["x"] + plot["width"] / 3, plot["y"] + plot["height"] / 2)
        box = page.locator("#reading").bounding_box()
        assert page.locator("#reading div").count() >= 9
        assert 0 <= box["x"] <= width - box["width"]
        assert 0 <= box["y"] <= height - box["height"]
        assert charts.evaluate_all(_BOXES) == before


def test_the_page_of_what_every_release_stored_needs_no_program(opened):
    shutil.copytree(ROOT / "tests/released", "logs", ignore=shutil.ignore_patterns("cache", "llm"))
    page = opened()
    assert page.locator("#warnings details").count() > 3
    assert page.locator("article").count() > 2
    assert_needs_no_program(page)


def test_no_path_of_the_authors_machine_is_in_a_report(without_figures, tmp_path):
    home = "/home/private person/work"
    for part in "ab":
        rows = f"{home}/{part}/rows.csv"
        said = Notice("encoding", f"{rows} is unlike /mnt/private/old.csv, by 3/4.")
        store(f"{home}/{part}/llm", rows, warnings=[said])
        Path("logs", part).mkdir()
        store().rename(f"logs/{part}/version_0")
        counts = (10, 0, 1, [], 0.5, [0, 1], 0.5, 0.8)
        anchor = Anchor(f"{home}/llm", Concept("stsa"), "", [], *counts, {}, [])
        write_anchor(Path("logs", part, "anchor"), anchor, b"")
        store_trace(f"{part}/trace", llm=f"{home}/traced", dataset=f"{home}/twins.csv")
    main(["report", str(tmp_path / "logs")])
    page = Path("report/index.html").read_text()
    embedded = map(base64.b64decode, re.findall(r"base64,([^\"]*)", page))
    for content in (page.encode(), *embedded):
        assert b"private" not in content
        assert tmp_path.name.encode() not in content
    for kept in ("llm (a/llm)", "rows.csv (b/rows.csv)", "[a/version_0]", "in b/anchor is left"):
        assert kept in page
    assert "rows.csv is unlike old.csv, by 3/4." in page


def test_paths_of_any_system_lose_their_folders_and_nothing_else():
    kept = "See https://example.org/a/b, owner/name and </s>, or --data.x a/b/c."
    assert without_folders(kept) == kept
    assert without_folders(r'In "C:\Users\me\x.csv" (/a/b)') == 'In "x.csv" (b)'
    expected = {"/x": "x", "/a/x": "a/x", r"D:\me\b\x": "b/x", "y/z": "z"}
    assert tails(expected) == expected
