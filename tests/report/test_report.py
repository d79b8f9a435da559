"""A real sweep of tiny models, its report, and its page in a real browser."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from matplotlib.image import imread
from sklearn.decomposition import PCA

from cd_lightning import compare, load
from cd_lightning.base import style
from cd_lightning.cli import main
from cd_lightning.experiments.paper.figures import figure_7
from cd_lightning.report.collecting import collect
from cd_lightning.report.contrasts import contrasts
from cd_lightning.report.figures import Pens
from cd_lightning.runs.scores import Projection
from tests import tiny
from tests.report.fixtures import assert_needs_no_program
from tests.report.typesetting import smallest_type
from tests.run_folders import scores, table
from tests.tables import facts, write_csv

ODD = "<b>x</b> & 50%"
SCRIPT = "_</script><img src=x onerror=alert(1)> $\\x$"
LOGS = Path("lightning_logs/s")


def make_study():
    files = [write_csv(f"{n}.csv", ["text", "label", "city"], facts(60, 60 * n)) for n in range(3)]
    datasets = [{"name": ODD, "data.dataset": files[0]}, *files[1:]]
    small = tiny.save("one-1m")
    other = {"name": SCRIPT, "data.llm": tiny.save("two", "mistral")}
    grids = [
        {"models": [small, other], "datasets": datasets},
        {"models": [tiny.save("one-2m", num_hidden_layers=7)]},
        {"models": [small], "anchors": [small], "variants": {"aaa": {"data.noise": True}}},
    ]
    flags = {"trainer.accelerator": "cpu", "trainer.enable_progress_bar": False}
    flags["data.group_column"] = "city"
    content = {"flags": flags, "datasets": datasets[:1], "grids": grids}
    Path("s.yaml").write_text(yaml.safe_dump(content))
    main(["sweep", "--config", "s.yaml"])
    Path("lightning_logs/cities_gemma-2b.json").write_text(json.dumps({"Acc": [0.5, 0.9, 0.8]}))


def test_from_a_sweep_to_the_page(tmp_path, request):
    """One test, since each worker would make the study anew."""
    make_study()
    for folder in ("one-1m", "one-2m", "two", "cache"):
        shutil.rmtree(folder)
    code = "import sys, cd_lightning.cli as c; c.main(['report'])"
    code += "; print('transformers' in sys.modules)"
    done = subprocess.run([sys.executable, "-Werror", "-c", code], capture_output=True, text=True)
    assert done.stdout.endswith("Open report/index.html\nFalse\n"), done.stderr
    run = load(LOGS / "one-1m/_b_x__b____50_/default")
    check_files(run)
    check_figure(run)
    assert smallest_type(Path("report").glob("*.tex")) >= 7
    shutil.move("report/index.html", "alone.html")
    check_page(request.getfixturevalue("browser"), tmp_path / "alone.html", run)


def check_files(run):
    for name in (*(f"figure{number}" for number in (1, 3, 4, 5, 6, 7)), "heatmap"):
        assert imread(f"report/{name}.png").shape[1] == round(style.WIDTH * style.DPI)
        assert b"/Type3" not in Path(f"report/{name}.pdf").read_bytes()
    for name in ("table2", "table3", "table5"):
        assert table(f"report/{name}.csv")[0]["dataset"]
        assert r"\textless{}b\textgreater{}x" in Path(f"report/{name}.tex").read_text()
        assert r"\<b\>x\</b\> \& 50%" in Path(f"report/{name}.md").read_text()
    rows = [list(row.values()) for row in table("report/table3.csv")]
    (row,) = (row for row in rows if row[:4] == [ODD, "one-1m", "default", "AUC"])
    assert list(map(float, row[4:10])) == [run.auc[int(layer)] for layer in row[10].split()]
    pairs = {(row["differ in"], row["second"]): row for row in table("report/differences.csv")}
    assert {kind for kind, _ in pairs} == {"size", "family", "variant"}
    expected = compare(run, run.folder.with_name("aaa")).peak_accuracy
    row = pairs["variant", "one-1m, aaa"]
    found = [float(row[f"peak accuracy{end}"]) for end in ("", " low", " high")]
    assert found == [expected.difference, *expected.interval]


def test_runs_with_other_prompts_or_states_are_named_and_never_stand_in(fit):
    ways = [[], ["--data.pooling=mean"], ["--data.site=residual"], ["--data.template=So {text}"]]
    plain, *_ = (fit("--data.limit", 60, *flags) for flags in ways)
    other = fit(
        "--data.limit", 60, "--data.pooling=mean", llm=tiny.save("llama-9m", num_hidden_layers=5)
    )
    study = collect(["lightning_logs"])
    names = ["default", "mean pooling", "site residual", 'template "So {text}"']
    assert {run.variant for run in study.runs} == set(names)
    assert {run.path.parent.name for run in study.main} == {plain.name, other.name}
    assert all(
        each.kind == "variant"
        or each.first.departures == each.second.departures == ["mean pooling"]
        for each in contrasts(study)
    )


def check_figure(run):
    study = collect([LOGS])
    with style.house_style():
        (panel,) = next(figure_7(study, Pens(study))).figure.axes
    assert panel.get_title() == f"one-1m on {ODD}"
    assert panel.lines[0].get_xydata().tolist() == [
        [layer / run.n_layers, value] for layer, value in enumerate(run.accuracy)
    ]


def check_page(browser, path, run):
    page = browser.new_context(offline=True, has_touch=True).new_page()
    events = []
    for event in ("pageerror", "console", "dialog", "request"):
        page.on(event, lambda what: events.append(getattr(what, "url", what)))
    page.goto(path.as_uri())
    titles = page.locator("#charts h3")
    curves = page.locator("#charts .curve")
    assert page.locator("h2").all_inner_texts() == ["Curves", "Warnings", "Downloads"]
    assert ODD in page.locator("#probed dt").all_inner_texts()
    assert f"{run.peak.accuracy:.3f}" in page.inner_text("#overview")
    assert_needs_no_program(page)
    assert page.locator("#overview").bounding_box()["y"] < 150
    for name in ("figure3.pdf", "figure3.png", "table3.tex", "overview.tex"):
        with page.expect_download() as download:
            page.locator(f"[download='{name}']").first.click()
        assert download.value.path().read_bytes() == Path("report", name).read_bytes()
    page.check("#bands")
    page.uncheck("#variants")
    assert titles.all_inner_texts() == [f"{n} Accuracy" for n in ("cities", "1.csv", "2.csv", ODD)]
    assert curves.count() == 8
    assert "x" not in page.locator("b").all_inner_texts()
    assert page.evaluate("[...document.images].map(each => each.naturalWidth > 0)") == [True] * 7

    page.locator("#datasets").get_by_text("None").click()
    assert "No run has" in page.inner_text("#charts")
    page.locator("#datasets").get_by_label(ODD).check()
    assert (titles.all_inner_texts(), curves.count()) == ([f"{ODD} Accuracy"], 3)
    assert SCRIPT in page.inner_text("#charts")
    for model in (SCRIPT, "one-2m"):
        page.locator("#models").get_by_label(model).uncheck()
    assert (curves.count(), page.locator(".band").count()) == (1, 1)
    page.select_option("#metric", "auc")
    page.locator("#charts [role=img]").press("ArrowRight")
    low, high = run.statistics.auc_interval[1]
    assert f"layer 1: {run.auc[1]:.3f} ({low:.3f} to {high:.3f})" in page.inner_text("#reading")
    page.locator("#charts [role=img]").tap(position={"x": 5, "y": 50})
    assert f"layer 0: {run.auc[0]:.3f}" in page.inner_text("#reading")
    assert page.locator("#charts .chance").count() == 1
    page.check("#variants")
    page.uncheck("#bands")
    assert (curves.count(), page.locator(".band").count()) == (2, 0)
    assert events == [path.as_uri()]


def test_a_run_keeps_its_states_principal_components_and_its_models_size(fit, llama_truth):
    states, labels = llama_truth
    run = load(fit("--data.test_size", 0.5, "--model.statistics", False))
    found = Projection.from_csv(run.files["projection.csv"], run.n_layers)
    assert len(set(found.ids) & set(scores(run.folder)[0])) == 300
    assert found.labels == [labels[row] for row in found.ids]
    for layer, points in enumerate(found.points):
        expected = PCA(2, svd_solver="full").fit_transform(states[found.ids, layer].double()).T
        signs = np.sign((expected * points).sum(1, keepdims=True))
        assert points == pytest.approx(signs * expected, abs=1e-3 * abs(expected).max())
    assert run.n_parameters == sum(each.numel() for each in tiny.model().model.parameters())
