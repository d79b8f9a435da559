"""The anchors' tables 2 and 5, and how their ranking of the datasets agrees with the probes'."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from scipy import stats

from cd_lightning.config.wording import counted
from cd_lightning.data.writers import Cell
from cd_lightning.reporting.study import paper
from cd_lightning.reporting.study.records import Run, Study, by_model, grouped
from cd_lightning.reporting.study.table import Table

PAPERS = "the paper's table 5"
FEWEST_DATASETS = 3
PERMUTATIONS = 9999
NEVER = 1.0  # Deeper than any layer: the depth of a point that a curve does not reach.
_MEASURES = ("peak", "concept_depth", "comprehension", "saturation", "converge")


def table_2(study: Study) -> Table:
    rows: list[list[Cell]] = [
        [name, mean, count, paper.mean_accuracy(source)]
        for name, source, mean, count in _ranked(study)
    ]
    caption = (
        "The anchors' mean accuracy, from the hardest dataset on, beside that in Jin et al. 2025."
    )
    return Table("table2", caption, ["dataset", "accuracy", "anchors", "paper"], rows)


def table_5(study: Study) -> Table:
    found = {(each.model, each.dataset): each.anchor for each in study.anchors}
    models = sorted({model for model, _ in found})
    rows: list[list[Cell]] = []
    for name, source, *_ in _ranked(study):
        rows.append([name])
        for own in (found.get((model, name)) for model in models):
            rows[-1] += [own.accuracy, own.auc, own.n_rows, own.n_unreadable] if own else [None] * 4
        rows[-1] += paper.TABLE_5.get(source, [None] * len(paper.ANCHORS))
    header = ["dataset"]
    for number, model in enumerate(models, 1):
        mark = f" ({number})" if len(models) > 1 else ""
        header += [f"{model} accuracy{mark}", f"AUC{mark}", f"rows{mark}", f"unreadable{mark}"]
    caption = (
        "Each anchor's accuracy, beside those in Jin et al. 2025. An unreadable reply counts as "
        "not right."
    )
    return Table("table5", caption, [*header, *(f"paper: {each}" for each in paper.ANCHORS)], rows)


def correlations(study: Study) -> Table:
    rankings = {
        model: {each.dataset: each.anchor.accuracy for each in own}
        for model, own in grouped(study.anchors, lambda each: each.model).items()
    }
    theirs = {run.dataset: paper.mean_accuracy(run.source.dataset) for run in study.main}
    rankings[PAPERS] = {name: value for name, value in theirs.items() if value is not None}
    rows: list[list[Cell]] = []
    for anchor, accuracies in rankings.items():
        for model, runs in by_model(study.main).items():
            if len(both := [run for run in runs if run.dataset in accuracies]) >= FEWEST_DATASETS:
                rows.append([anchor, model, len(both)])
                for name in _MEASURES:
                    own = [_value(run, name) for run in both]
                    rows[-1] += spearman([accuracies[run.dataset] for run in both], own)
    header, names = ["anchor", "probed model", "datasets"], (n.replace("_", " ") for n in _MEASURES)
    header += [each for name in names for each in (name, f"p ({name})")]
    caption = (
        "Spearman's rank correlation, over the datasets, of an anchor's accuracy with the probes' "
        "peak score and with four depths, each with its two-sided p. A depth that is never "
        f"reached counts as the deepest. It takes {FEWEST_DATASETS} datasets."
    )
    doubts = (f" {model} {words}" for model, words in one_sided(study))
    return Table("correlations", caption + "".join(doubts), header, rows)


def one_sided(study: Study) -> list[tuple[str, str]]:
    """Anchors that hardly vary their answer. Their accuracy only ranks the labels' shares."""
    found = []
    for model, own in grouped(study.anchors, lambda each: each.model).items():
        codes = [warning.code for each in own for warning in each.anchor.warnings]
        if count := codes.count("one_answer"):
            words = f"gives nearly always one answer on {count} of {counted(len(own), 'dataset')}"
            found.append((model, f"{words}, so its ranking says little."))
    return found


def spearman(first: Sequence[float], second: Sequence[float]) -> list[float | None]:
    """The correlation and its p, by permutation, since the usual formula needs many datasets."""
    x, y = (stats.rankdata(each) - (len(each) + 1) / 2 for each in (first, second))
    if not (scale := np.linalg.norm(x) * np.linalg.norm(y)):
        return [None, None]
    test = stats.permutation_test(
        (x,),
        lambda ranks, axis: np.abs(np.moveaxis(ranks, axis, -1) @ y),
        permutation_type="pairings",
        alternative="greater",
        n_resamples=PERMUTATIONS,
        random_state=0,
    )
    return [float(x @ y / scale), float(test.pvalue)]


def _value(run: Run, name: str) -> float:
    return found[0] if (found := run.measure(name)) else NEVER


def _ranked(study: Study) -> list[tuple[str, str, float, int]]:
    """Each dataset's name and source, its anchors' mean accuracy, and their number."""
    found = [
        (name, own[0].anchor.source.dataset, fmean(each.anchor.accuracy for each in own), len(own))
        for name, own in grouped(study.anchors, lambda each: each.dataset).items()
    ]
    return sorted(found, key=lambda row: (row[2], row[0]))
