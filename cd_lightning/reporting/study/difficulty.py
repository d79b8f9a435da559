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
        for name, source, mean, count in _hardest_first(study)
    ]
    caption = (
        "The anchors' mean accuracy, from the hardest dataset on, beside that in Jin et al. 2025."
    )
    return Table("table2", caption, ["dataset", "accuracy", "anchors", "paper"], rows)


def table_5(study: Study) -> Table:
    found = {(each.model, each.dataset): each.anchor for each in study.anchors}
    models = sorted({model for model, _ in found})
    rows: list[list[Cell]] = []
    for name, source, *_ in _hardest_first(study):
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
    probed = [run for run in study.main if not run.is_on_own_answers]
    theirs = {run.dataset: paper.mean_accuracy(run.source.dataset) for run in probed}
    rankings[PAPERS] = {name: value for name, value in theirs.items() if value is not None}
    rows: list[list[Cell]] = []
    models = by_model(probed)
    for anchor, accuracies in rankings.items():
        for model, runs in models.items():
            shared = [run for run in runs if run.dataset in accuracies]
            if len(shared) < FEWEST_DATASETS:
                continue
            row: list[Cell] = [anchor, model, len(shared)]
            of_anchor = [accuracies[run.dataset] for run in shared]
            for name in _MEASURES:
                row += spearman(of_anchor, [_value_or_never(run, name) for run in shared])
            rows.append(row)
    header = ["anchor", "probed model", "datasets"]
    for name in _MEASURES:
        title = name.replace("_", " ")
        header += [title, f"p ({title})"]
    caption = (
        "Spearman's rank correlation, over the datasets, of an anchor's accuracy with the probes' "
        "peak score and with four depths, each with its two-sided p. A depth that is never "
        f"reached counts as the deepest. It takes {FEWEST_DATASETS} datasets."
    )
    doubts = (f" {model} {words}" for model, words in (*one_sided(study), *mixed_runs(study, rows)))
    return Table("correlations", caption + "".join(doubts), header, rows, n_keys=2)


def mixed_runs(study: Study, rows: Sequence[Sequence[Cell]]) -> list[tuple[str, str]]:
    """The models in the `rows` of `correlations` whose runs are unlike, each with a warning."""
    ranked = {model for _, model, *_ in rows}
    found = []
    probed = (run for run in study.main if run.model in ranked and not run.is_on_own_answers)
    for model, runs in by_model(probed).items():
        mixed = []
        if len({run.is_standardized for run in runs}) > 1:
            mixed.append("raw and standardized states")
        if len({run.metric for run in runs}) > 1:
            mixed.append("several metrics")
        if mixed:
            found.append((model, f"is ranked over runs with {', and '.join(mixed)}."))
    return found


def one_sided(study: Study) -> list[tuple[str, str]]:
    """The anchor models that nearly always give one answer, each with a warning.

    Their accuracy reflects only how common that label is in each dataset.
    """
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


def _value_or_never(run: Run, name: str) -> float:
    value = run.value_of(name)
    return NEVER if value is None else value


def _hardest_first(study: Study) -> list[tuple[str, str, float, int]]:
    """Each dataset's name and source, its anchors' mean accuracy, and their number."""
    found = [
        (name, own[0].anchor.source.dataset, fmean(each.anchor.accuracy for each in own), len(own))
        for name, own in grouped(study.anchors, lambda each: each.dataset).items()
    ]
    return sorted(found, key=lambda row: (row[2], row[0]))
