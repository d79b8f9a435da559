"""The tables in a paper with two columns."""

import re
from pathlib import Path

import pytest

from cd_lightning.cli import main
from cd_lightning.experiments.paper.published import TABLE_5
from cd_lightning.report.tables import Table
from tests.report.copies import PAPERS_MODELS, store
from tests.report.typesetting import smallest_type


def test_the_measure_sees_a_table_that_is_shrunk():
    Path("half.tex").write_text(r"\scalebox{0.5}{\begin{tabular}{l}Small\end{tabular}}")
    assert smallest_type(["half.tex"]) == pytest.approx(5, abs=0.05)


def test_the_tables_of_nine_models_by_nine_datasets_have_type_of_7_points(
    without_figures, monkeypatch
):
    for llm, size in PAPERS_MODELS.items():
        for dataset in TABLE_5:
            own = {"max_tokens": 256} if dataset == "imdb" else {}
            store(llm, dataset, size=size, warnings=["special_token_in_text"], **own)
    monkeypatch.setattr("cd_lightning.stats.bootstrap.RESAMPLES", 10)
    main(["report", "logs"])
    files = sorted(Path("report").glob("*.tex"))
    assert {"depths", "points", "differences", "correlations"} < {file.stem for file in files}
    assert smallest_type(files) >= 7


def test_a_split_table_keeps_every_value_beside_its_rows_name_and_its_interval():
    header = ["name", *(f"value {n}{end}" for n in range(9) for end in ("", " low", " high"))]
    rows = [[f"row {row}", *(row + at / 100 for at in range(27))] for row in range(70)]
    text = Table("t", "Wide.", header, rows).files()["t.tex"].decode()
    found = {}
    for name, *cells in (line.split(" & ") for line in re.findall(r"^(row .*) \\\\$", text, re.M)):
        assert len(cells) in (3, 6, 9, 12)
        found.setdefault(name, [name]).extend(map(float, cells))
    assert [pytest.approx(row) for row in found.values()] == rows


def test_a_long_table_of_any_text_fits_a_paper():
    odd = "模型 _</script> $\\x$ [é] " + "W" * 40 + " wide" * 20
    rows = [[odd, odd, "R²", *[n / 7] * 12] for n in range(100)]
    table = Table("long", "Long. " * 100, [odd, *"abcdefghijklmn"], rows, n_keys=2)
    Path("long.tex").write_bytes(table.files()["long.tex"])
    assert "U+6A21" in Path("long.tex").read_text()
    assert smallest_type(["long.tex"]) >= 7
