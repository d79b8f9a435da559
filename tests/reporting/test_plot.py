"""The picture of a whole run."""

from cd_lightning import load
from tests.tables import facts, labelled, write_csv


def drawn(result):
    (axes,) = result.plot().axes
    return axes, {line.get_label(): list(line.get_ydata()) for line in axes.lines}


def test_the_band_the_baselines_the_control_and_the_verdict_are_drawn(fit):
    result = load(fit("--data.dataset", labelled([0, 0, 0, 1, 2] * 20)))
    axes, lines = drawn(result)
    assert lines["Majority class"] == [0.6, 0.6]
    assert lines["Words alone"] == [result.baselines.text] * 2
    assert lines["Shuffled labels"] == result.statistics.control_accuracy
    assert lines["Balanced accuracy"] == result.balanced_accuracy
    assert lines["Macro F1"] == result.f1
    corners = {tuple(each) for each in axes.collections[0].get_paths()[0].vertices.tolist()}
    assert corners == {(i, end) for i, ends in enumerate(result.accuracy_interval) for end in ends}
    assert axes.figure.get_supxlabel().split() == result.verdict.sentence.split()


def test_transfer_shows_the_unseen_rows_and_no_path(fit, command, tmp_path):
    other = write_csv(tmp_path / "other.csv", ["text", "label", "city"], facts(200))
    result = load(command("test", "--ckpt_path", fit("--data.limit", 100), "--data.dataset", other))
    axes, lines = drawn(result)
    assert lines["Accuracy, unseen rows"] == result.transfer.unseen.accuracy != result.accuracy
    assert axes.get_title().endswith(" on other.csv (trained on geography)")
