"""The tables in a paper with two columns."""

import re
from pathlib import Path

import pytest

from cd_lightning.cli import main
from cd_lightning.experiments.paper.published import TABLE_5
from cd_lightning.report.tables import Table
from tests.report.copies import PAPERS_MODELS, deep, store, store_large_study
from tests.report.typesetting import ACL_TEXT_HEIGHT, float_height, smallest_type
from tests.run_folders import table


def test_the_measure_sees_a_table_that_is_shrunk():
    Path("half.tex").write_text(r"\scalebox{0.5}{\begin{tabular}{l}Small\end{tabular}}")
    assert smallest_type(["half.tex"]) == pytest.approx(5, abs=0.05)


def test_the_tables_of_a_large_study_have_type_of_7_points_and_no_idle_column(
    without_figures, monkeypatch
):
    store_large_study()
    monkeypatch.setattr("cd_lightning.stats.bootstrap.RESAMPLES", 10)
    main(["report", "logs"])
    files = sorted(Path("report").glob("*.tex"))
    assert {"depths", "points", "differences", "correlations"} < {file.stem for file in files}
    assert smallest_type(files) >= 7
    for file in files:
        _, _, *rows = re.findall(r"^\| (.*) \|$", file.with_suffix(".md").read_text(), re.M)
        for column in zip(*(row.split(" | ") for row in rows), strict=True):
            assert len(set(column)) > 1, file
        assert "Caveats: (a) " in file.read_text(), file


def test_the_overview_of_nine_models_by_nine_datasets_takes_half_a_page(
    without_figures, monkeypatch
):
    for llm in PAPERS_MODELS:
        for dataset in TABLE_5:
            warnings = ["text_baseline", "few_test_rows"] if len(llm + dataset) % 3 else []
            store(llm, dataset, deep(24 + 8 * (len(llm) % 3)), warnings=warnings)
    main(["report", "logs"])
    text = Path("report/overview.tex").read_text()
    assert text.count(r"\toprule") == 1
    assert smallest_type(["report/overview.tex"]) >= 7
    assert float_height(text) < ACL_TEXT_HEIGHT / 2
    run = deep(40)
    cell = "{} ({}-{}); {:.3f}".format(
        run.concept_depth.layer, *run.concept_depth.interval, max(run.accuracy)
    )
    found = {row["probed model"]: row["stsa"] for row in table("report/overview.csv")}
    assert found["Qwen1.5-0.5B; 40 layers"] == cell


def test_a_dataset_keeps_its_column_whatever_its_name(without_figures):
    names = ["cities", "low", "model", "risk high", "warning"]
    for layers, llm in enumerate("abcde", 6):
        for dataset in names:
            store(llm, dataset, deep(layers))
    main(["report", "logs"])
    assert f"| probed model | {' | '.join(names)} |" in Path("report/overview.md").read_text()


def test_a_table_for_reading_loses_no_fact():
    header = ["model", "dataset", "layer", "low", "high", "rows", "empty", "caveats"]
    rows = [["m", "a", 3, 2, 4, 80, None, None], ["m", "b", 5, None, None, 80, None, "odd, few"]]
    read = Table("t", "Depths.", header, rows, 2, ["few", "odd"]).for_reading()
    assert read.cells() == [
        ["dataset", "caveats", "layer"],
        ["a", "", "3 (2 to 4)"],
        ["b", "b, a", "5"],
    ]
    assert read.caption == "Depths. In every row, model: m; rows: 80. Caveats: (a) few; (b) odd."
    assert read.n_keys == 2


def test_a_split_table_keeps_every_value_beside_its_rows_name_and_its_interval():
    header = ["name", *(f"value {n}{end}" for n in range(14) for end in ("", " low", " high"))]
    rows = [[f"row {row}", *(row + at / 100 for at in range(42))] for row in range(70)]
    text = Table("t", "Wide.", header, rows).files()["t.tex"].decode()
    found = {}
    for name, *cells in (line.split(" & ") for line in re.findall(r"^(row .*) \\\\", text, re.M)):
        assert len(cells) < 14
        for cell in cells:
            numbers = re.fullmatch(r"(\S+) \((\S+) to (\S+)\)", cell).groups()
            found.setdefault(name, [name]).extend(map(float, numbers))
    assert [pytest.approx(row) for row in found.values()] == rows


def test_a_line_never_breaks_after_a_minus():
    header = [f"{name}{end}" for name in "abcdefgh" for end in ("", " low", " high")]
    rows = [[-0.111 * n, -0.222, -0.333] * 8 for n in (1, 2)]
    text = Table("t", "Wide.", header, rows, 0).files()["t.tex"].decode()
    assert r"\begin{tabular}[t]" in text  # The cells are wrapped.
    assert r"-\\" not in text


def test_a_long_table_of_any_text_fits_a_paper():
    odd = "模型 _</script> $\\x$ [é] " + "W" * 40 + " wide" * 20
    rows = [[f"{n} {odd}", f"{n} {odd}", f"R² {n}", *[n / 7] * 12] for n in range(100)]
    table = Table("long", "Long. " * 100, [odd, *"abcdefghijklmn"], rows, n_keys=2)
    Path("long.tex").write_bytes(table.files()["long.tex"])
    assert "U+6A21" in Path("long.tex").read_text()
    assert smallest_type(["long.tex"]) >= 7
