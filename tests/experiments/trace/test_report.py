"""Traces in a report."""

import html
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cd_lightning.cli import main
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.experiments.trace.record import Trace, TracedSpan, write_trace
from cd_lightning.experiments.trace.route import TwinRows
from cd_lightning.experiments.trace.sentence import route_in_words
from cd_lightning.report.assembly import make_report
from cd_lightning.report.collecting import collect
from cd_lightning.stats.curve import Curve
from tests.report.examples import RESULT
from tests.report.test_collecting import store
from tests.run_folders import table

# The planted effects. The name hands over to the last token, through two heads and against one.
BY_SPAN = np.array([[0, 0, 0, 0], [1, 0.9, 0, -0.3], [0, 0, 0.8, 1]])
BY_HEAD = np.array([[0, 0, 0.5, 0], [0, 0.3, 0, -0.2]])
WARNINGS = [Notice("slow_path", "It was slow."), Notice("truncated", "<b>Cut</b> texts.")]


def store_trace(folder, gap=4.0, weights="w", **settings):
    random = np.random.default_rng(0)
    rows = TwinRows(gap + random.normal(0, 0.1, 40), np.arange(40) // 2, seed=0)
    route = rows.route(random.normal(size=(40, 4)))
    if route.lack is None:
        shifts = [gap * own + random.normal(0, 0.1, (40, *own.shape)) for own in (BY_SPAN, BY_HEAD)]
        route = rows.with_effects(
            route, *shifts, {"attention": 0 * shifts[0], "mlp": shifts[0] / 2}
        )
        route = replace(route, together=rows.effect("together", 0.7 * rows.gaps[:, None]))
    score = Curve("accuracy", [0.5, 0.6, 0.7, 0.8], 0.5)
    names = ('"When"', "<i>name", "prompt")
    prints = replace(RESULT.provenance.fingerprints, weights=weights)
    trace = Trace(
        settings=replace(RESULT.settings, **{"llm": "a/m", **settings}),
        data=RESULT.data,
        n_layers=4,
        n_train=160,
        n_test=40,
        n_patched=40,
        n_units=20,
        pairing="groups",
        metric="accuracy",
        spans=[TracedSpan(name, "a", "b", name == "prompt", 40, score) for name in names],
        extraction=RESULT.extraction,
        warnings=WARNINGS,
        provenance=replace(RESULT.provenance, fingerprints=prints),
        route=route,
        sentence=route_in_words(route, names, [False, False, True], twins_are_drawn=False),
    )
    write_trace(Path("logs", folder), trace, {})
    return trace


def test_traces_alone_make_a_report_in_which_each_opens_with_its_sentence(capsys):
    traces = [store_trace("a"), store_trace("b", gap=0, dataset="stsa")]
    main(["report", "logs"])
    printed = " ".join(capsys.readouterr().out.split())
    assert (
        f"Traces: m on cities {traces[0].sentence} Caveats: some texts were truncated." in printed
    )
    assert f"Traces: m on stsa {traces[1].sentence}" in printed
    assert "from 2 traces." in printed

    page = Path("report/index.html").read_text()
    sections = re.findall(r"<article.*?</article>", page, re.S)
    for section, trace in zip(sections, traces, strict=True):
        assert html.unescape(re.search(r"</h3>\s*<p.*?>(.*?)</p>", section)[1]) == trace.sentence
    places = [sections[0].index(each) for each in ("were truncated", "<img", "<table")]
    assert places == sorted(places)
    assert "<i>name" not in page
    assert "&lt;b&gt;Cut&lt;/b&gt; texts." in page
    assert Path("report/trace-2.pdf").exists()
    assert "<table" not in sections[1]

    spans = table("report/trace-1-spans.csv")
    assert [(row["span"], row["clear at"], row["largest at layer"]) for row in spans] == [
        ("<i>name", "layers 0-1", "0"),
        ("<i>name", "layer 3", "3"),
        ("last token", "layers 2-3", "3"),
    ]
    parts = table("report/trace-1-parts.csv")
    assert {row["part"] for row in parts} == {"MLP block"}
    assert [float(row["effect"]) for row in parts] == pytest.approx([0.5, -0.15, 0.5], abs=0.02)
    heads = table("report/trace-1-heads.csv")
    assert [row["name"] for row in heads] == ["L2H0", "L1H1", "those together", "L3H1"]
    assert {row["caveats"] for row in spans + parts + heads} == {"some texts were truncated"}
    effects = [float(row["effect"]) for row in spans + heads]
    assert effects == pytest.approx([1, -0.3, 1, 0.5, 0.3, 0.7, -0.2], abs=0.02)
    stored = table("logs/a/heads.csv")[4]  # Layer 2, head 0.
    assert (heads[0]["low"], heads[0]["high"]) == (stored["effect_low"], stored["effect_high"])


def test_traces_and_runs_share_their_models_names_and_no_two_traces_share_a_title():
    store("1", revision="aaa")
    store_trace("a", weights="2", revision="bbb")
    store_trace("b", weights="1", revision="aaa", seed=1)
    store_trace("c", weights="1", revision="aaa")
    store_trace("d", weights="1", revision="aaa")
    study = collect(["logs"])
    assert [run.model for run in study.runs] == ["m (revision aaa)"]
    assert [each.source.title for each in make_report(study).sections] == [
        "m (revision aaa) on cities (seed 1)",
        "m (revision aaa) on cities (seed 0) [c]",
        "m (revision aaa) on cities (seed 0) [d]",
        "m (revision bbb) on cities",
    ]


def test_a_damaged_trace_is_an_error_and_not_a_gap():
    store_trace("a")
    Path("logs/a/trace.json").write_text("{")
    with pytest.raises(InputError, match=r"trace.json is not"):
        collect(["logs"])
