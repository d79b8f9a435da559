"""The page in a real browser."""

import base64
import re
from pathlib import Path

import numpy as np
import pytest

from cd_lightning.cli import main
from cd_lightning.config.errors import Notice
from cd_lightning.experiments.paper.anchor.record import Anchor, write_anchor
from cd_lightning.report.naming import tails, without_folders
from cd_lightning.report.study import Concept
from tests.experiments.trace.test_report import store_trace
from tests.report.copies import classified, store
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


def test_a_mark_on_an_unsafe_cell_leads_to_its_warning_and_the_gravest_is_first(opened):
    store("a", warnings=["slow_path"])
    store("b", warnings=["slow_path", "few_test_rows", "truncated"])
    store("c", warnings=["few_test_rows", "text_baseline", "below_chance"])
    page = opened()
    codes = ["below_chance", "truncated", "text_baseline", *["few_test_rows"] * 2, "slow_path"]
    assert page.locator("#warnings p").all_inner_texts() == [f"About {code}." for code in codes]
    assert page.locator("#warnings small").last.inner_text() == "a on cities; b on cities"
    cells = page.locator("#overview td")
    assert [cell.locator("a").all_inner_texts() for cell in cells.all()] == [[], *[["!", "?"]] * 2]
    cells.nth(1).locator("a").first.click()
    target = page.locator(":target")
    assert target.locator("*").all_inner_texts() == ["b on cities", "About truncated."]
    assert 0 <= target.bounding_box()["y"] < 650
    gravest = [row["warning"] for row in table("report/depths.csv")]
    assert gravest == ["", "truncated", "below_chance"]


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
    assert page.locator("#findings dt").all_inner_texts() == [
        *names,
        *("m, int8 against m", "m, aaa against m"),
    ]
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
            reading = page.inner_text("#charts li span")
            assert f"layer {layer}: {curve.values[layer]:.3f} ({low:.3f} to {high:.3f})" in reading
            assert ("peak" in reading) == (layer == np.argmax(curve.values))
            assert ("peak" in reading) == (f"peak {words}" in reading)
        page.select_option("#metric", "accuracy")


def test_on_a_phone_every_value_is_in_view_beneath_its_heading(opened):
    for llm in ("Llama-2-7b-chat-hf", "a_name_that_has_no_place_to_break" * 2):
        for dataset in ("cities", "common_claim", "strategyqa"):
            store(llm, dataset, warnings=["special_token_in_text"])
    page = opened(width=360)
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    cells = page.locator("td:not(:empty)").evaluate_all(
        """cells => cells.map(cell => ({
            right: cell.getBoundingClientRect().right,
            cut: cell.scrollWidth > cell.clientWidth,
            size: parseFloat(getComputedStyle(cell).fontSize),
            shown: JSON.parse(getComputedStyle(cell, "::before").content),
            heading: cell.closest("table").rows[0].cells[cell.cellIndex].textContent,
        }))"""
    )
    assert len(cells) > 300
    for cell in cells:
        assert cell["right"] <= 360
        assert not cell["cut"]
        assert cell["size"] >= 12
        assert cell["shown"] == cell["heading"]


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
