"""The anchors in a report: tables 2 and 5, and how they rank the datasets beside the probes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy import stats

from cd_lightning.config.wording import counted
from cd_lightning.data.writers import Cell
from cd_lightning.experiments.paper import published
from cd_lightning.experiments.paper.anchor.record import Anchor, load_anchor
from cd_lightning.report.caveats import from_warnings
from cd_lightning.report.naming import disambiguated, marks, model_name, tails
from cd_lightning.report.study import Named, Run, Study, by_model, grouped
from cd_lightning.report.tables import Table
from cd_lightning.runs.cell_names import CellNames
from cd_lightning.runs.record import short

PAPERS = "Jin et al. 2025"
FEWEST_DATASETS = 3
PERMUTATIONS = 9999
NEVER = 1.0  # Deeper than any layer: the depth of a point that a curve does not reach.
_MEASURES = ("peak", "concept_depth", "comprehension", "saturation", "converge")


@dataclass(frozen=True, eq=False, kw_only=True)
class NamedAnchor(Named):
    noun = "anchor"

    anchor: Anchor

    @property
    def title(self) -> str:
        return f"{self.model} as an anchor on {self.dataset}"


def read_anchor(path: Path) -> NamedAnchor:
    anchor = load_anchor(path.parent)
    typed = CellNames.read(path.parent)
    model = typed.model or model_name(anchor.llm)
    if found := marks(anchor.settings):
        model += f" ({', '.join(found)})"
    return NamedAnchor(
        model=model,
        dataset=typed.dataset or short(anchor.source.dataset),
        source=anchor.source,
        path=path,
        warnings=from_warnings(anchor.warnings, anchor.llm, anchor.source.dataset),
        anchor=anchor,
    )


def with_one_anchor_each(study: Study) -> Study:
    """Keeps one anchor per LLM and dataset, with notes on those that are left out.

    The one with most rows is kept. A tie goes to the first by path.
    """
    anchors = sorted(study.of_kind(NamedAnchor), key=lambda each: (-each.anchor.n_rows, each.path))
    llms = tails(each.anchor.llm for each in anchors)
    facts = [{"": llms[each.anchor.llm]} for each in anchors]
    models = disambiguated([each.model for each in anchors], facts)
    anchors = [replace(each, model=model) for each, model in zip(anchors, models, strict=True)]
    folders = tails(str(each.path.parent) for each in anchors)
    kept = [each for each in study.others if not isinstance(each, NamedAnchor)]
    notes = list(study.notes)
    for first, *others in grouped(anchors, lambda each: (each.model, each.dataset)).values():
        kept.append(first)
        for other in others:
            left_out, taken = (folders[str(each.path.parent)] for each in (other, first))
            notes.append(f"The anchor in {left_out} is left out, for that in {taken}.")
    return Study(study.runs, kept, notes)


def table_2(study: Study) -> Table:
    rows: list[list[Cell]] = [
        [name, mean, count, published.mean_accuracy(source)]
        for name, source, mean, count in _hardest_first(study)
    ]
    caption = (
        "The datasets from hardest to easiest, by the mean accuracy of the anchors: models that "
        "were asked each dataset's question. The column paper has that mean in Jin et al. 2025."
    )
    table = Table("table2", caption, ["dataset", "accuracy", "anchors", "paper"], rows)
    return _with_caveats(table, study)


def _with_caveats(table: Table, study: Study) -> Table:
    """Adds the anchors' caveats to a table that has a row for each dataset."""
    anchors = grouped(study.of_kind(NamedAnchor), lambda each: each.dataset)
    return table.with_caveats([anchors[str(dataset)] for dataset, *_ in table.rows])


def table_5(study: Study) -> Table:
    found = {(each.model, each.dataset): each.anchor for each in study.of_kind(NamedAnchor)}
    models = sorted({model for model, _ in found})
    rows: list[list[Cell]] = []
    for name, source, *_ in _hardest_first(study):
        row: list[Cell] = [name]
        for own in (found.get((model, name)) for model in models):
            row += [own.accuracy, own.auc, own.n_rows, own.n_unreadable] if own else [None] * 4
        row += published.TABLE_5.get(source, [None] * len(published.ANCHORS))
        rows.append(row)
    header = ["dataset"]
    for number, model in enumerate(models, 1):
        mark = f" ({number})" if len(models) > 1 else ""
        header += [f"{model} accuracy{mark}", f"AUC{mark}", f"rows{mark}", f"unreadable{mark}"]
    caption = (
        "The accuracy of each anchor, a model that was asked each dataset's question, beside those "
        "in Jin et al. 2025. A reply that is no clear answer (unreadable) counts as wrong."
    )
    header += [f"paper: {each}" for each in published.ANCHORS]
    return _with_caveats(Table("table5", caption, header, rows), study)


def correlations(study: Study) -> Table:
    rankings = {
        model: {each.dataset: each.anchor.accuracy for each in own}
        for model, own in grouped(study.of_kind(NamedAnchor), lambda each: each.model).items()
    }
    probed = [run for run in study.main if not run.own_labels]
    theirs = {run.dataset: published.mean_accuracy(run.source.dataset) for run in probed}
    rankings[PAPERS] = {name: value for name, value in theirs.items() if value is not None}
    rows: list[list[Cell]] = []
    sources = []
    models = by_model(probed)
    for anchor, accuracies in rankings.items():
        for model, runs in models.items():
            shared = [run for run in runs if run.dataset in accuracies]
            if len(shared) < FEWEST_DATASETS:
                continue
            row: list[Cell] = [anchor, model, len(shared)]
            of_anchor = [accuracies[run.dataset] for run in shared]
            for name in _MEASURES:
                row += spearman(of_anchor, [run.value_of(name, NEVER) for run in shared])
            rows.append(row)
            sources.append(shared)
    header = ["anchor", "probed model", "datasets"]
    for name in _MEASURES:
        title = name.replace("_", " ")
        header += [title, f"p ({title})"]
    caption = (
        "Are easier datasets read better, or earlier? Spearman's correlation, over the datasets, "
        "of ease with the probes' peak score and with four depths. Ease is the accuracy of a model "
        "(the anchor) that is asked the question, or the mean of those in Jin et al. 2025. p is "
        "two-sided. A depth that is never reached counts as the deepest."
    )
    doubts = (f" {model} {words}" for model, words in (*_one_sided(study), *_mixed_runs(sources)))
    table = Table("correlations", caption + "".join(doubts), header, rows, n_keys=2)
    return table.with_caveats(sources)


def _mixed_runs(ranked: Sequence[Sequence[Run]]) -> list[tuple[str, str]]:
    """The models whose `ranked` runs are unlike, each with a warning."""
    found = []
    for runs in ranked:
        mixed = []
        if len({run.is_standardized for run in runs}) > 1:
            mixed.append("raw and standardized states")
        if len({run.metric for run in runs}) > 1:
            mixed.append("several metrics")
        if mixed:
            found.append((runs[0].model, f"is ranked over runs with {', and '.join(mixed)}."))
    return list(dict.fromkeys(found))


def _one_sided(study: Study) -> list[tuple[str, str]]:
    """The anchor models that nearly always give one answer, each with a warning.

    Their accuracy reflects only how common that label is in each dataset.
    """
    found = []
    for model, own in grouped(study.of_kind(NamedAnchor), lambda each: each.model).items():
        codes = [warning.code for each in own for warning in each.warnings]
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


def _hardest_first(study: Study) -> list[tuple[str, str, float, int]]:
    """Each dataset's name and source, its anchors' mean accuracy, and their number."""
    found = [
        (name, own[0].source.dataset, fmean(each.anchor.accuracy for each in own), len(own))
        for name, own in grouped(study.of_kind(NamedAnchor), lambda each: each.dataset).items()
    ]
    return sorted(found, key=lambda row: (row[2], row[0]))
