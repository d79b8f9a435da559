"""How each run departs from the usual one, and from that its variant's name and its place."""

from collections.abc import Callable
from dataclasses import replace

from cd_lightning.config.wording import shown
from cd_lightning.data.catalogue import CATALOGUE
from cd_lightning.data.template import PLAIN
from cd_lightning.reporting.plot import scaling_departure
from cd_lightning.reporting.result import Result
from cd_lightning.reporting.study import naming
from cd_lightning.reporting.study.paper import TABLE_5
from cd_lightning.reporting.study.records import (
    RAW,
    USUAL,
    Run,
    by_dataset,
    by_model,
    by_size,
    grouped,
)


def as_variants(runs: list[Run]) -> list[Run]:
    """The runs in a report's order, each with all of its departures and its variant's name."""
    runs = _with_scaling(runs)
    runs = _for_each_dataset(_with_class_weights, runs)
    runs = _for_each_dataset(_with_templates, runs)
    runs = _with_dataset_settings(runs)
    runs.sort(key=_place)
    cells = grouped(runs, lambda run: (run.model, run.dataset)).values()
    return [run for cell in cells for run in _with_variants(cell)]


def _for_each_dataset(change: Callable[[list[Run]], list[Run]], runs: list[Run]) -> list[Run]:
    return [run for own in by_dataset(runs).values() for run in change(own)]


def _place(run: Run) -> tuple[object, ...]:
    """A sort key: the paper's datasets first, in its order, and then by family and size."""
    source = run.source.dataset
    rank = [*TABLE_5, source].index(source)
    return rank, run.dataset, by_size(run)[:2], run.model, _most_usual_first(run)


def _most_usual_first(run: Run) -> tuple[object, ...]:
    """A sort key: nearest to the paper's settings first, then most test rows, then by seed.

    Dates play no part, so a copy of the runs gives the same report.
    """
    if (result := run.result) is None:
        return (len(run.departures),)
    is_named = run.variant != USUAL
    is_low_precision = result.settings.dtype != "float32"
    tie_breakers = (result.settings.seed, repr(result.settings), repr(run.scores), run.path)
    return len(run.departures), is_named, is_low_precision, -result.n_test, *tie_breakers


def _with_scaling(runs: list[Run]) -> list[Run]:
    """Adds a departure for raw states, if only some of the runs standardize."""
    if len({run.is_standardized for run in runs}) < 2:
        return runs
    marked = []
    for run in runs:
        words: str | None = RAW
        if run.result and run.is_standardized:
            words = scaling_departure(run.result.settings)  # Some probes are raw by default.
        marked.append(replace(run, departures=[*run.departures, words]) if words else run)
    return marked


def _with_class_weights(runs: list[Run]) -> list[Run]:
    """Adds a departure for non-default class weights, if one dataset's runs differ in them."""
    if len({repr(run.result.settings.class_weight) for run in runs if run.result}) < 2:
        return runs

    def departure(result: Result) -> str | None:
        weights = result.settings.class_weight
        if weights == ("balanced" if result.is_imbalanced else None):
            return None
        return "no class weights" if weights is None else f"class weight {weights}"

    return _with_departure(runs, departure)


def _with_departure(runs: list[Run], departure: Callable[[Result], str | None]) -> list[Run]:
    """Appends to each run's departures what `departure` returns for it, unless that is None."""
    marked = []
    for run in runs:
        words = departure(run.result) if run.result else None
        marked.append(replace(run, departures=[*run.departures, words]) if words else run)
    return marked


def _with_templates(runs: list[Run]) -> list[Run]:
    """Adds a departure for a non-default template, if one dataset's runs differ in theirs."""
    templates = sorted({str(run.result.settings.template) for run in runs if run.result})
    if len(templates) < 2:
        return runs
    known = CATALOGUE.get(runs[0].source.dataset)
    names = {each: f'template "{shown(each, 30)}"' for each in templates}
    if len(set(names.values())) < len(names):
        names = {each: f'template {n} "{shown(each, 30)}"' for n, each in enumerate(templates, 1)}
    names.pop(known.template if known else PLAIN, None)
    return _with_departure(runs, lambda result: names.get(str(result.settings.template)))


def _with_dataset_settings(runs: list[Run]) -> list[Run]:
    """Marks as a dataset's own what all of its runs depart in, unless their models always do."""
    of_model = {model: _shared(own) for model, own in by_model(runs).items()}

    def marked(own: list[Run]) -> list[Run]:
        shared = _shared(own)
        settings = [each for each in shared if any(each not in of_model[run.model] for run in own)]
        return [replace(run, of_dataset=settings) for run in own]

    return _for_each_dataset(marked, runs)


def _shared(runs: list[Run]) -> list[str]:
    return [each for each in runs[0].departures if all(each in run.departures for run in runs)]


def _variant(run: Run) -> str:
    """The name that a sweep gave, or else the run's departures."""
    if run.variant != USUAL:
        return run.variant
    return ", ".join(run.departures_beyond("")) or USUAL


def _with_variants(runs: list[Run]) -> list[Run]:
    """Names the variants of one model on one dataset, so that no two have one name."""
    names = list(map(_variant, runs))
    facts = [naming.other_settings(run.result) if run.result else {} for run in runs]
    names = naming.disambiguated(names, facts)
    names = naming.with_folders(names, [run.path.parent for run in runs])
    return [replace(run, variant=name) for run, name in zip(runs, names, strict=True)]
