"""The pairs of runs that differ in size, family or variant, and their paired differences."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise, takewhile
from typing import Literal

from cd_lightning.config.errors import InputError
from cd_lightning.data.writers import Cell
from cd_lightning.report.study import RAW, Run, Study, by_dataset, by_size, grouped, score_words
from cd_lightning.report.tables import Table
from cd_lightning.runs.comparison import Comparer, Difference

PairKind = Literal["size", "family", "variant"]
LIKE_SIZE = 1.5  # Gemma-7B has 1.3 times the parameters of Llama-2-7B.
MOST_PARTNERS = 3  # All pairs of many like-sized models would grow with the square of their number.
MEASURES = ("concept_depth", "peak", "saturation", "converge")


@dataclass(frozen=True)
class Contrast:
    """Two runs, and their `differences` by measure: with intervals if they share their rows."""

    kind: PairKind
    first: Run
    second: Run
    differences: dict[str, Difference]

    @property
    def names(self) -> tuple[str, str]:
        return _name(self.first), _name(self.second)


def _name(run: Run) -> str:
    """A run's name. A sweep's name for a variant must not hide that its states are raw."""
    return f"{run.name} ({RAW})" if RAW in run.departures_beyond(run.variant) else run.name


def smallest_first(runs: Sequence[Run]) -> list[Run]:
    """The runs whose model's size is known, in its order."""
    return sorted((run for run in runs if run.n_parameters), key=lambda run: run.n_parameters or 0)


def of_like_size(smallest: Run, ascending: Sequence[Run]) -> Iterator[Run]:
    most = LIKE_SIZE * (smallest.n_parameters or 0)
    return takewhile(lambda run: (run.n_parameters or 0) <= most, ascending)


def contrasts(study: Study) -> list[Contrast]:
    found = [Contrast(*pair, {}) for pair in _pairs(study)]
    for of_dataset in grouped(found, lambda each: each.first.dataset).values():
        comparer = Comparer()  # It keeps the resamples of one dataset's runs at a time.
        for each in of_dataset:
            each.differences.update(_differences(each.first, each.second, comparer))
    return found


def differences_table(found: Sequence[Contrast]) -> Table:
    rows = []
    for each in found:
        row: list[Cell] = [each.kind, *each.names, each.first.heading, each.first.score_words]
        for change in each.differences.values():
            row += [change.difference, *(change.interval or (None, None))]
        rows.append(row)
    peak = f"peak {score_words(each.first for each in found)}"
    header = ["differ in", "first", "second", "dataset", "metric"]
    for title in ("concept depth", peak, "saturation", "converge"):
        header += [title, f"{title} low", f"{title} high"]
    caption = (
        "The second run minus the first, with a 95% interval where both were tested on the same "
        "rows. The intervals are not corrected for multiple comparisons. Concept depth, saturation "
        "and converge are depths (layer over number of layers), the last two of accuracy. "
        "Converge is often the last layer, and then differs only by the models' numbers of layers."
    )
    table = Table("differences", caption, header, rows, n_keys=4)
    return table.with_caveats([(each.first, each.second) for each in found])


def _pairs(study: Study) -> Iterator[tuple[PairKind, Run, Run]]:
    """The pairs to compare. Two models must depart from the usual run in the same way."""
    alike = grouped(study.distinct, lambda run: (*run.departures, run.metric)).values()
    together = [sorted(own, key=by_size) for runs in alike for own in by_dataset(runs).values()]
    for runs in together:
        for a, b in pairwise(runs):
            if a.family == b.family and 0 < (a.n_parameters or 0) < (b.n_parameters or 0):
                yield "size", a, b
    for runs in together:
        yield from (("family", a, b) for a, b in _across_families(runs))
    on_same_rows = grouped(study.runs, lambda run: (run.model, run.dataset, run.rows))
    for usual, *others in on_same_rows.values():
        yield from (("variant", usual, other) for other in others if other.metric == usual.metric)


def _across_families(runs: Sequence[Run]) -> Iterator[list[Run]]:
    """Pairs each run with the next few of other families that have about its model's size."""
    ascending = smallest_first(runs)
    for at, run in enumerate(ascending):
        others = (each for each in of_like_size(run, ascending[at:]) if each.family != run.family)
        for other in islice(others, MOST_PARTNERS):
            yield sorted((run, other), key=by_size)


def _differences(first: Run, second: Run, comparer: Comparer) -> dict[str, Difference]:
    if first.result and second.result:
        with suppress(InputError):  # Runs with different test rows cannot be paired.
            paired = comparer.compare(first.result, second.result)
            known = {k: each for k, each in paired.depths.items() if k not in paired.meaningless}
            known["peak"] = paired.peak_score
            return {k: known.get(k, Difference(None, None, None, None, 0)) for k in MEASURES}
    found = {}
    for name in MEASURES:
        a = first.value_of(name, None)
        b = second.value_of(name, None)
        change = None if a is None or b is None else b - a
        found[name] = Difference(a, b, change, None, 0)
    return found
