"""Runs on the LLM's own answers in a report."""

from dataclasses import replace

import pytest
from matplotlib.colors import same_color

from cd_lightning import load
from cd_lightning.base import style
from cd_lightning.experiments.own_answers.record import ResponseSummary
from cd_lightning.report.assembly import make_report
from cd_lightning.report.collecting import collect
from cd_lightning.report.figures import footnote
from cd_lightning.runs.record import Significance
from tests.plain_generation import FLAGS, NEW_TOKENS, either_way, questions, write_rows
from tests.report.copies import classified, store
from tests.report.fixtures import browser, opened, without_figures  # noqa: F401
from tests.run_folders import table


def test_each_has_a_section_that_opens_with_its_sentence(fit, opened, capsys):  # noqa: F811
    write_rows("questions.csv", questions())
    folder = fit("--data.dataset", "questions.csv", *FLAGS, "--data.folds=none")
    run = load(folder)
    assert run.responses.brief(run) == [
        "50% right",
        f"confidence AUC {run.baselines.confidence:.3f}",
    ]
    store("a", "cities")
    store("a", "cities", run, warnings=["slow_path", "responses_cut_off"])
    store("b", "cities", replace(run, significance=Significance()), statistics=False)
    capsys.readouterr()
    page = opened()

    title = f"a on cities (own answers) (max new tokens {NEW_TOKENS})"
    sentence = run.verdict.sentence
    assert "confidence" in sentence
    assert f"Own answers: {title} {sentence}" in " ".join(capsys.readouterr().out.split())
    parts = page.locator("#section-answers-1 > *").all_inner_texts()
    assert parts[:3] == [title, sentence, "many responses were cut off"]
    assert "Responses: 30 of 60 are right (50%)." in parts[-1]
    assert page.inner_text("#section-answers-2 .caveat") == "not tested against baselines"

    tested = [row for row in table(folder / "responses.csv") if row["split"] == "test"]
    is_right = [row["label"] == "right" for row in tested]
    expected = either_way(is_right, [float(row["confidence"]) for row in tested])
    first, second = table("report/own-answers.csv")
    assert float(first["confidence"]) == pytest.approx(expected)
    assert (float(first["right"]), float(first["peak AUC"])) == (0.5, max(run.auc))
    assert second["beats confidence"] == "not tested"
    assert f"the model's confidence has AUC {expected:.3f}" in page.inner_text("#overview")

    study = collect(["logs"])
    report = make_report(study)
    with style.house_style():
        (panel,) = report.sections[1].draw().figure.axes
    lines = {line.get_label(): line for line in panel.lines}
    assert same_color(lines["AUC"].get_color(), report.pens.models["b"].colour)
    assert lines["Confidence"].get_ydata()[0] == pytest.approx(expected)
    assert "the labels differ by model: whether the model's response is right" in footnote(
        study.main
    )


def test_a_probe_that_leads_by_too_little_is_shown_with_its_peak(opened):  # noqa: F811
    run = classified(metric="auc")
    answers = ResponseSummary(300, 150, 0, 0, "words", 0, 0.0)
    confidence = max(run.auc) - 0.02
    baselines = run.baselines | {"confidence": confidence}
    store(run=replace(run.with_part(answers), baselines=baselines))
    assert opened().inner_text("#overview td").splitlines()[2:] == [
        f"peak {max(run.auc):.3f}",
        f"the model's confidence has AUC {confidence:.3f}",
        "not significantly above its confidence",
    ]
