"""The pairs of runs behind the paper's remarks 2 to 4, and their paired differences."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Literal

from cd_lightning.config.errors import InputError
from cd_lightning.data.writers import Cell
from cd_lightning.reporting.study.records import Run, Study, by_dataset, by_size, grouped
from cd_lightning.reporting.study.table import Table
from cd_lightning.runs.comparison import Difference, compare

Kind = Literal["size", "family", "variant"]
LIKE_SIZE = 1.5  # Gemma-7B has 1.3 times the parameters of Llama-2-7B.
MEASURES = {
    "concept_depth": "concept depth",
    "peak": "peak score",
    "peak_accuracy": "peak accuracy",
    "saturation": "saturation",
    "converge": "converge",
}


@dataclass(frozen=True)
class Contrast:
    """Two runs, and their `differences` by measure: with intervals if they share their rows."""

    kind: Kind
    first: Run
    second: Run
    differences: dict[str, Difference]

    @property
    def names(self) -> tuple[str, str]:
        if self.kind == "variant":
            return f"{self.first.model} {self.first.variant}", self.second.variant
        return self.first.label, self.second.label


def are_alike(first: Run, second: Run) -> bool:
    """Whether two models are of two families, and about one size."""
    low, high = sorted(run.n_parameters or 0 for run in (first, second))
    return first.family != second.family and low > 0 and high <= LIKE_SIZE * low


def like_sized(runs: Sequence[Run]) -> list[Run]:
    """The largest set of models that are all alike, with all of their runs."""
    models = [own[0] for own in grouped(runs, lambda run: run.model).values()]
    best: list[str] = []
    for seed in models:
        chosen = [seed]
        for other in sorted(
            models, key=lambda m: abs((m.n_parameters or 0) - (seed.n_parameters or 0))
        ):
            if all(are_alike(other, each) for each in chosen):
                chosen.append(other)
        best = max(best, [each.model for each in chosen], key=len)
    return [run for run in runs if run.model in best] if len(best) > 1 else []


def contrasts(study: Study) -> list[Contrast]:
    return [Contrast(kind, a, b, _differences(a, b)) for kind, a, b in _pairs(study)]


def differences_table(found: Sequence[Contrast]) -> Table:
    rows: list[list[Cell]] = []
    for each in found:
        rows.append([each.kind, *each.names, each.first.dataset])
        for change in each.differences.values():
            rows[-1] += [change.difference, *(change.interval or (None, None))]
    header = ["differ in", "first", "second", "dataset"]
    header += [title + end for title in MEASURES.values() for end in ("", " low", " high")]
    caption = (
        "The second run minus the first, with the ends of the 95% interval where both were tested "
        "on the same rows. The intervals are not corrected for their number."
    )
    return Table("differences", caption, header, rows)


def _pairs(study: Study) -> Iterator[tuple[Kind, Run, Run]]:
    """The pairs to compare. Two models must depart from the usual run in the same way."""
    alike = grouped(study.distinct, lambda run: (*run.departures, run.metric)).values()
    together = [sorted(own, key=by_size) for runs in alike for own in by_dataset(runs).values()]
    for runs in together:
        for a, b in pairwise(runs):
            if a.family == b.family and 0 < (a.n_parameters or 0) < (b.n_parameters or 0):
                yield "size", a, b
    for runs in together:
        yield from (("family", a, b) for a, b in combinations(runs, 2) if are_alike(a, b))
    for usual, *others in study.ablations:
        yield from (("variant", usual, other) for other in others if other.metric == usual.metric)


def _differences(first: Run, second: Run) -> dict[str, Difference]:
    if first.result and second.result:
        with suppress(InputError):  # They have other rows.
            paired = compare(first.result, second.result)
            known = {k: each for k, each in paired.depths.items() if k not in paired.meaningless}
            known |= {"peak": paired.peak_score, "peak_accuracy": paired.peak_accuracy}
            return {k: known.get(k, Difference(None, None, None, None, 0)) for k in MEASURES}
    found = {}
    for name in MEASURES:
        a, b = (each[0] if each else None for each in (first.measure(name), second.measure(name)))
        found[name] = Difference(a, b, None if a is None or b is None else b - a, None, 0)
    return found
