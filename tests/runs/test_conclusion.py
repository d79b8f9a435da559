"""A run's answer, and which warnings are printed beside it."""

from dataclasses import replace

import numpy as np
import pytest

from cd_lightning.config.errors import Notice
from cd_lightning.experiments.edits.record import Use
from cd_lightning.runs.conclusion import cautions, with_whole_answer
from cd_lightning.runs.record import ByName
from cd_lightning.runs.score_tables import curve_picture
from cd_lightning.stats.points import Place
from cd_lightning.stats.verdict import Verdict
from tests.planted import planted, probed
from tests.run_folders import results
from tests.tables import labelled


@pytest.fixture(scope="module")
def run():
    return probed(*planted([0, 0, 3, 3], rows=200))


def test_all_further_baselines_and_parts_share_the_third_sentence(run):
    scores = {"confidence": 0.9, "reference": 0.7, "column": 0.6, "column_score": 0.55}
    beats = {"reference": Place(3, 0.75), "column": Place(2, 0.5)}
    many = replace(
        run,
        settings=replace(run.settings, baseline_column="judge"),
        baselines=ByName(run.baselines | scores),
        beats=beats,
        curves=run.curves | dict.fromkeys(Use.curves, run.headline),
        parts={"causal": Use([" a", " b"], 1, 1, None, None)},
    )
    first, second, third = with_whole_answer(many).verdict.sentence.split(". ")
    assert f"{first}. {second}." == run.verdict.sentence
    assert third == (
        "The probe beats a guess from the reference answer alone (AUC 0.70) from layer 3 and "
        '"judge" (accuracy 0.55) from layer 2, but does not significantly beat the '
        "model's own confidence (AUC 0.90); no edit at the last token moves the answer halfway; "
        "the model may hold the concept at other tokens, or in another form."
    ).replace("last", str(run.settings.pooling))


@pytest.mark.parametrize(
    ("code", "changes", "is_printed"),
    [
        ("not_converged", {}, True),
        ("few_test_rows", {}, True),
        ("slow_path", {}, False),
        ("text_baseline", {"verdict": Verdict("lexical", "No better than a bag of words.")}, False),
        ("text_baseline", {"verdict": Verdict("early", "As an earlier release put it.")}, True),
        ("imbalanced", {}, True),
        ("imbalanced", {"metric": "balanced_accuracy"}, False),
        ("below_chance", {}, True),
        ("below_chance", {"verdict": Verdict("inverted", "")}, False),
    ],
)
def test_a_warning_is_printed_only_if_it_adds_to_the_answer(code, changes, is_printed, run):
    significance = replace(run.significance, verdict=changes.get("verdict", run.verdict))
    metric = changes.get("metric", run.metric)
    warned = replace(run, warnings=[Notice(code, "")], significance=significance, metric=metric)
    assert bool(cautions(warned)) == is_printed


def test_a_warning_is_printed_once_and_all_stay_in_the_results(fit, capsys):
    folder = fit("--data.dataset", labelled([0, 1] * 30 + [2] * 3 + [""]))
    printed = " ".join(capsys.readouterr().out.split())
    counts = {each["code"]: printed.count(each["message"]) for each in results(folder)["warnings"]}
    assert counts.items() >= {"rare_label": 1, "rows_left_out": 0, "imbalanced": 0}.items()


@pytest.mark.parametrize("layers", [1, 12, 30, 80, 126])
def test_the_picture_fits_a_terminal_and_marks_the_first_high_layer(layers):
    signal = np.where(np.arange(layers) >= layers // 2, 9, 0)
    _, top, *_, axis, mark = curve_picture(
        probed(*planted(signal, rows=60, width=2), statistics=False)
    )
    assert len(top) <= 80 >= len(axis)
    assert mark.index("^") == top.index("█")
