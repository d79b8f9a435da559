"""The figures of a whole run."""

import re

import pytest
from matplotlib.text import Text

from cd_lightning import load
from cd_lightning.runs.pictures import details_picture
from tests.tables import facts, labelled, write_csv

pytestmark = pytest.mark.draws


def lines_of(axes):
    return {line.get_label(): list(line.get_ydata()) for line in axes.lines}


def test_the_first_figure_has_the_headline_alone_and_the_second_the_rest(fit):
    result = load(
        fit("--data.dataset", labelled([0, 0, 0, 0, 0, 0, 0, 0, 1, 2] * 10), "--data.folds=none")
    )
    (axes,) = result.plot().axes
    assert {name: each for name, each in lines_of(axes).items() if name[0] != "_"} == {
        "Concept depth": [result.concept_depth.score],
        "Balanced accuracy": result.balanced_accuracy,
        "Chance": [1 / 3] * 2,
        "Bag of words": [result.baselines.text_score] * 2,
    }
    assert ({text.get_text() for text in axes.texts}, axes.get_legend()) == (
        {"chance", "bag of words", "concept depth:\nlayer 0 (0 to 0)"},
        None,
    )
    corners = {tuple(each) for each in axes.collections[0].get_paths()[0].vertices.tolist()}
    assert corners == {(i, end) for i, ends in enumerate(result.headline.interval) for end in ends}
    rest = lines_of(details_picture(result).figure.axes[0])
    assert rest["Balanced accuracy, shuffled labels"] == result.control_score
    assert (rest["Accuracy"], rest["Macro F1"]) == (result.accuracy, result.f1)
    assert min(text.get_fontsize() for text in axes.figure.findobj(Text)) >= 7
    box = re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", (result.folder / "curve.pdf").read_bytes())
    assert 3 < float(box[1]) / 72 < 3.4


def test_a_transfers_title_names_both_datasets_and_no_path(fit, command, tmp_path):
    other = write_csv(tmp_path / "other.csv", ["text", "label", "city"], facts(200))
    result = load(command("test", "--ckpt_path", fit("--data.limit", 100), "--data.dataset", other))
    title = " ".join(result.plot().axes[0].get_title().split())
    assert title.endswith(" on other.csv (trained on geography)")
