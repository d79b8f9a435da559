"""The concept depth of whole runs, the classes' scores, and repeated splits."""

import numpy as np
import pytest
from sklearn import metrics

from cd_lightning import compare, load
from tests.first_letters import TEXTS, THREE, file_flags, words
from tests.planted import planted, probed
from tests.run_folders import results, scores, table
from tests.tables import write_csv


def test_with_one_label_in_ten_guessing_is_not_understanding(fit, capsys):
    rows = [(text, int(at % 10 == 0)) for at, text in enumerate(TEXTS)]
    run = load(
        folder := fit(
            "--data.dataset", write_csv("a.csv", ["text", "label"], rows), "--data.folds=none"
        )
    )
    assert (run.metric, run.metric_chance, run.concept_depth) == ("balanced_accuracy", 0.5, None)
    assert run.verdict.type in ("hard", "undecided")
    assert "comprehension" in results(folder)["meaningless"]
    assert "comprehension" in table(folder / "layers.csv")[run.comprehension.layer]["meaningless"]
    shown = capsys.readouterr().out
    assert "comprehension" not in shown
    assert "comprehension (meaningless)" in run._repr_html_()
    assert "comprehension *" in repr(compare(run, run))
    assert shown.split("\n\n")[-1].startswith(
        ("The labels cannot be read", "The test rows are too few")
    )


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "auc"])
def test_the_headline_reads_the_metric(metric, fit):
    rows = [(f"{text} {'yes' if at % 3 else 'no'}", at % 3 > 0) for at, text in enumerate(TEXTS)]
    file = write_csv("a.csv", ["text", "label"], rows)
    run = results(fit("--data.dataset", file, "--model.metric", metric))
    assert (run["metric"], run["metric_chance"]) == (metric, 2 / 3 if metric == "accuracy" else 0.5)
    assert run["concept_depth"] == {
        "layer": 0,
        "depth": 0,
        "score": 1,
        "interval": [0, 0],
        "share": 1,
    }
    assert "layer 0 of 3 (95% interval 0 to 0)" in run["verdict"]["sentence"]


@pytest.mark.parametrize("classes", [2, 3])
def test_the_classes_scores_equal_scikit_learns(classes, fit):
    rows = zip(TEXTS, THREE.clip(max=classes - 1), strict=True)
    run = load(fit("--data.dataset", write_csv("a.csv", ["text", "label"], rows), "--data.folds=2"))
    _, labels, logits = scores(run.folder)
    for layer, own in enumerate(logits.reshape(3, -1, len(labels))):
        guesses = own.argmax(0) if classes > 2 else own[0] > 0
        precision, recall, *_ = metrics.precision_recall_fscore_support(labels, guesses)
        assert (run.precision[layer], run.recall[layer]) == (list(precision), list(recall))
        if layer == run.confusion_layer:
            assert run.confusion_matrix == metrics.confusion_matrix(labels, guesses).tolist()


@pytest.mark.parametrize("negatives", [29, 99, 100, 250])
def test_a_recall_at_1_percent_false_positives_takes_100_negative_rows(negatives):
    states, labels = planted([1, 2], rows=900)
    rows = np.concatenate([np.flatnonzero(labels == 0)[:negatives], np.flatnonzero(labels)[:120]])
    run = probed(states[rows], labels[rows], statistics=False, root_dir=".")
    _, labels, logits = scores(run.folder)
    for layer, own in enumerate(logits):
        false, true, _ = metrics.roc_curve(labels, own, drop_intermediate=False)
        recall = run.recall_at_1_percent_fpr[layer]
        threshold = run.threshold_at_1_percent_fpr[layer]
        if negatives < 100:
            assert recall is threshold is None
        else:
            assert recall == true[false <= 0.01].max() == np.mean(own[labels == 1] > threshold)


@pytest.mark.parametrize("flags", [[], ["--model.l2=[0.1,10]", "--model.standardize=true"]])
def test_each_repeat_is_the_run_of_its_seed(flags, fit, command):
    flags = [*words(file_flags()), *flags]
    run = load(fit(*flags, "--data.repeats", 3))
    singles = [load(fit(*flags, "--data.seed", seed)) for seed in range(3)]
    assert run.repeats.seeds == [0, 1, 2]
    assert run.repeats.concept_depth == [getattr(s.concept_depth, "layer", None) for s in singles]
    compared = slice(1 if len(flags) > 2 else 3)  # Inner folds are drawn by the run's own seed.
    assert run.repeats.scores[compared] == [each.headline.values for each in singles][compared]
    assert run.training.objective == pytest.approx(singles[0].training.objective)
    assert (run.n_train, run.selectivity) == (singles[0].n_train, singles[0].selectivity)
    assert np.allclose(run.weight, singles[0].weight, atol=2e-3)
    assert load(command("test", "--ckpt_path", run.folder)).auc == run.auc


def test_a_csv_logger_gets_the_curves(fit, tmp_path):
    logger = "{class_path: CSVLogger, init_args: {save_dir: logs}}"
    fit("--data.limit", 60, "--trainer.logger", logger)
    folder = tmp_path / "logs/lightning_logs/version_0"
    rows = [row for row in table(folder / "metrics.csv") if row["by_layer/auc"]]
    found = {int(row["step"]): float(row["by_layer/auc"]) for row in rows}
    assert found == dict(enumerate(results(folder)["auc"]))
