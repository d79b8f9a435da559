"""What a report's figures and tables say of unlike runs."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib.text import Text
from sklearn.metrics import r2_score

from cd_lightning import compare, load
from cd_lightning.base import style
from cd_lightning.cli import main
from cd_lightning.report.assembly import make_report, pictures
from cd_lightning.report.collecting import collect
from cd_lightning.report.contrasts import contrasts
from tests.experiments.trace.test_report import store_trace
from tests.report.copies import PAPERS_MODELS, classified, deep, regressed, store
from tests.report.test_collecting import theirs
from tests.run_folders import table

DATASETS = ("cities", "stsa", "imdb")
# Accuracy peaks at another layer than AUC does.
TWO_PEAKS = (0, 2.2, 2.2, 2.2, 2.2, 2.2)


def figures():
    with style.house_style():
        return {each.name: each.figure for each in pictures(make_report(collect(["logs"])))}


def legend(figure):
    (own,) = figure.legends
    return {text.get_text(): line for text, line in zip(own.texts, own.get_lines(), strict=True)}


def words(figure):
    return " ".join(" ".join(each.get_text() for each in figure.findobj(Text)).split())


def curves(panel):
    return [line for line in panel.lines if len(line.get_xdata()) == 6]


def test_a_model_keeps_its_name_and_colour_where_a_dataset_has_its_own_settings():
    own = {"cities": {}, "stsa": {"site": "residual"}, "imdb": {"max_tokens": 64}}
    for llm in ("a-1b", "b-1b"):
        for dataset in DATASETS:
            store(llm, dataset, size=1e9, **own[dataset])
    store("b-1b", size=1e9, noise=True)
    assert {name: len(runs) for name, runs in collect(["logs"]).rows.items()} == {
        "a-1b": 3,
        "b-1b": 3,
        "b-1b, noise": 1,
    }
    drawn = figures()
    colours = {name: line.get_color() for name, line in legend(drawn["figure3"]).items()}
    assert len(set(colours.values())) == len(colours) == 2
    for name in ("figure3", "figure4", "figure5", "figure6"):
        assert {key: line.get_color() for key, line in legend(drawn[name]).items()} == colours
        assert "imdb (cut to 64 tokens)" in words(drawn[name])
        assert "stsa (site residual)" in words(drawn[name])
    for panel in drawn["figure3"].axes:
        assert [line.get_color() for line in curves(panel)] == list(colours.values())
    variants = curves(drawn["figure7"].axes[0])
    assert [line.get_color() for line in variants] == [colours["b-1b"]] * 2
    assert [line.is_dashed() for line in variants] == [False, True]
    assert [panel.get_title("left") for panel in drawn["heatmap"].axes[:-1]] == list(colours)


def test_a_setting_of_one_cell_is_said_and_does_not_split_its_model():
    for dataset in DATASETS:
        store("a", dataset, **({"site": "residual"} if dataset == "stsa" else {}))
        store("b", dataset, quantization="int8")
    drawn = figures()
    for name in ("figure3", "figure4", "figure6"):
        assert list(legend(drawn[name])) == ["a", "b"]
    for name in ("figure3", "figure4", "figure6", "heatmap"):
        assert "Int8: b." in words(drawn[name])
        assert "Site residual: a on stsa." in words(drawn[name])


def test_a_run_in_several_pairs_differs_from_each_as_compare_says():
    signals = [(0, 0, 0, 3, 3, 3), (0, 2, 2, 2, 2, 2), (0, 0, 1, 2, 3, 4)]
    for number, signal in enumerate(signals):
        # The last one's seed draws other resamples.
        store(f"family{number}", run=classified(signal), size=1e9, seed=number // 2)
    store("family2", run=classified(), size=1e9, seed=1, noise=True)
    found = contrasts(collect(["logs"]))
    assert len(found) == 4
    for each in found:
        expected = compare(each.first.path, each.second.path)
        assert each.differences["peak"] == expected.peak_score
        assert each.differences["concept_depth"] == expected.depths["concept_depth"]


def test_a_figure_of_several_metrics_says_which_is_whose():
    for dataset in DATASETS:
        store("a", dataset, classified(TWO_PEAKS, metric="auc") if dataset == "stsa" else None)
    for name, figure in figures().items():
        assert name == "figure1" or "The score is accuracy, but AUC for stsa." in words(figure)


def test_the_papers_nine_models_have_nine_colours_and_any_variants_their_own_dashes():
    assert len({style.LineStyle(number).colour for number in range(9)}) == 9
    assert len({style.LineStyle(0, pattern).dashes for pattern in range(20)}) == 20


def test_at_16_cm_all_type_has_7_points_and_is_inside_and_all_lines_differ_in_grey():
    for number, (llm, size) in enumerate(PAPERS_MODELS.items()):
        for dataset in DATASETS:
            own = ["text_baseline"] if dataset == "stsa" else []
            store(llm, dataset, deep((24, 32, 40)[number % 3]), size=size, warnings=own)
    store(llm, "stsa", deep(40), size=size, site="residual", warnings=["text_baseline"])
    store_trace("trace")
    report = make_report(collect(["logs"]))
    with style.house_style():
        drawn = [*pictures(report), *(section.draw() for section in report.sections)]
        assert {"figure4", "figure5", "figure6", "figure7", "trace"} < {p.name for p in drawn}
        for picture in drawn:
            figure = picture.figure
            figure.draw_without_rendering()
            scale = min(1, 16 / 2.54 / figure.get_figwidth())
            assert min(text.get_size() for text in figure.findobj(Text)) * scale >= 7, picture.name
            ink = figure.get_tightbbox()
            assert ink.x0 >= 0, picture.name
            assert ink.x1 <= figure.get_figwidth(), picture.name
            if figure.legends:  # Only the colour is lost in grey.
                lines = legend(figure).values()
                looks = {repr((line._unscaled_dash_pattern, line.get_marker())) for line in lines}
                assert len(looks) == len(lines), picture.name
            if picture.name not in ("figure1", "trace"):
                assert "does not clearly beat a bag of words" in words(figure), picture.name
                assert words(figure).count("†") > 1, picture.name
    assert len({style.LineStyle(number).dashes for number in range(12)}) == 12


def test_a_runs_dot_is_at_one_depth_in_every_figure():
    run = deep(24)
    store("a", run=run)
    store("b", run=run)
    drawn = figures()
    depth = run.concept_depth.layer / 24
    for name in ("figure3", "heatmap"):
        dot, *_ = (line for line in drawn[name].axes[0].lines if line.get_marker() == "o")
        assert dot.get_xdata() == pytest.approx([depth])
    edges = drawn["heatmap"].axes[0].collections[0].get_coordinates()[0, :, 0]
    assert edges[run.concept_depth.layer :][:2].mean() == pytest.approx(depth)


@pytest.mark.parametrize("raw", ["by a flag", "by its probe", "of the authors"])
def test_raw_and_standardized_probes_are_never_compared_without_saying_so(raw, without_figures):
    store("a-1b", size=1e9, variant="mine")
    if raw == "of the authors":
        theirs("cities_b-1b")
    else:
        probe = "mlp" if raw == "by its probe" else "logistic"
        store("b-1b", size=1e9, variant="mine", standardize=False, probe=probe)
        store("a-1b", size=1e9, variant="other", standardize=False, probe=probe)
    study = collect(["logs"])
    for name, figure in figures().items():
        assert name == "figure1" or "raw states" in words(figure).lower(), name
    for each in contrasts(study):
        assert each.kind == "variant" or each.first.is_standardized == each.second.is_standardized
    main(["report", "logs"])
    for name in ("depths", "points", "table3"):
        for row in table(f"report/{name}.csv"):
            is_raw = row["model"] != "a-1b" or row["variant"].startswith("other")
            assert ("raw states" in " ".join(row.values())) == is_raw
    if raw != "of the authors":
        assert "a-1b, other (raw states)" in [
            row["second"] for row in table("report/differences.csv")
        ]


def test_a_ranking_of_datasets_over_raw_and_standardized_runs_says_so(without_figures, capsys):
    for dataset in DATASETS:
        store("a", dataset, standardize=dataset != "stsa")
    main(["report", "logs"])
    assert (
        "a is ranked over runs with raw and standard" in Path("report/correlations.md").read_text()
    )
    assert "stsa (raw states)" in " ".join(capsys.readouterr().out.split())


def test_a_run_that_is_not_ranked_casts_no_doubt_on_a_ranking(without_figures):
    for dataset in (*DATASETS, "mine.csv"):
        store("a", dataset, standardize=dataset in DATASETS)
    main(["report", "logs"])
    assert "is ranked over" not in Path("report/correlations.md").read_text()


def test_no_line_joins_two_sizes_that_were_probed_differently():
    for size, pooling in ((1, "last"), (2, "last"), (3, "mean")):
        store(f"a-{size}b", size=size * 1e9, pooling=pooling)
    joins = [line for line in figures()["figure4"].axes[0].lines if line.get_color() == "#888888"]
    assert sorted(len(line.get_xdata()) for line in joins) == [1, 2]


def test_the_peak_and_its_label_follow_the_metric(capsys, monkeypatch):
    run = classified(TWO_PEAKS, metric="auc")
    layer = int(np.argmax(run.auc))
    assert layer != np.argmax(run.accuracy)
    store("a-1b", run=run, size=1e9)
    store("a-2b", run=run, size=2e9)
    peaks = figures()["figure4"].axes[-1]
    assert peaks.get_ylabel() == "Peak AUC"
    assert peaks.lines[-1].get_ydata().tolist() == [max(run.auc)]
    monkeypatch.setattr("cd_lightning.report.assembly.pictures", lambda *_: ())
    main(["report", "logs"])
    row = table("report/points.csv")[0]
    assert (float(row["peak AUC"]), float(row["peak depth"])) == (max(run.auc), layer / 6)
    assert [key for key in table("report/differences.csv")[0] if "peak" in key] == [
        *("peak AUC", "peak AUC low", "peak AUC high")
    ]
    printed = " ".join(capsys.readouterr().out.split())
    assert f"AUC {run.concept_depth.score:.3f} there, peak {max(run.auc):.3f}" in printed
    assert "accuracy" not in printed


def test_a_regression_of_two_targets_gives_each_ones_score(monkeypatch):
    folder = store(run=regressed())
    rows = table(folder / "test_scores.csv")
    truth = [[float(row[f"label_target_{at}"]) for at in range(2)] for row in rows]
    expected = np.transpose(
        [
            r2_score(
                truth,
                [[float(row[f"layer_{layer}_target_{at}"]) for at in range(2)] for row in rows],
                multioutput="raw_values",
            )
            for layer in range(5)
        ]
    )
    drawn = figures()
    for panel, name, own in zip(drawn["targets"].axes, ("north", "east"), expected, strict=True):
        assert panel.get_title() == f"cities: {name}"
        assert panel.lines[0].get_ydata() == pytest.approx(own)
    assert "Mean R² of 2 targets" in words(drawn["curve"])
    monkeypatch.setattr("cd_lightning.report.assembly.pictures", lambda *_: ())
    main(["report", "logs"])
    found = table("report/targets.csv")
    assert [(row["target"], row["layer"]) for row in found] == [("north", "1"), ("east", "3")]
    assert [float(row["peak"]) for row in found] == pytest.approx(expected.max(1))
    for name in ("depths", "table3"):
        assert table(f"report/{name}.csv")[0]["mean of"] == "2 targets"
    at_depth = expected[:, load(folder).concept_depth.layer]
    assert f"east {at_depth[1]:z.3f} there<" in Path("report/index.html").read_text()

    (folder / "test_scores.csv").unlink()
    assert "only the mean of its targets" in collect(["logs"]).notes[0]


def test_one_runs_figures_call_its_model_what_its_page_does():
    store("owner/m", "/data/rows.csv")
    for name, figure in figures().items():
        assert "m on rows.csv" in words(figure), name
        assert "owner" not in words(figure)
