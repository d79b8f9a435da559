"""How each run departs from the usual one, and from that its variant's name and its place."""

from collections.abc import Callable
from dataclasses import fields, replace

from cd_lightning.config.fields import Tag, non_default, tagged
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.catalogue import CATALOGUE
from cd_lightning.data.template import PLAIN
from cd_lightning.report.naming import disambiguated, model_name, with_folders
from cd_lightning.report.study import RAW, USUAL, Run, by_dataset, by_model, by_size, grouped
from cd_lightning.runs.figure import scaling_departure
from cd_lightning.runs.result import Result

# The settings that are part of the name of a model, a dataset or a template.
_IN_NAMES = (
    *("llm", "revision", "random_weights", "template", "special_tokens"),
    *("dataset", "subset", "text_column", "label_column", "classes"),
)


def as_variants(runs: list[Run]) -> list[Run]:
    """The runs in a report's order, each with all of its departures and its variant's name."""
    datasets = by_dataset(_with_scaling(runs)).values()
    runs = [run for own in datasets for run in _with_templates(_with_class_weights(own))]
    runs = _with_dataset_settings(runs)
    runs.sort(key=_place)
    cells = grouped(runs, lambda run: (run.model, run.dataset)).values()
    return [run for cell in cells for run in _with_variants(cell)]


def departures(result: Result) -> list[str]:
    """The ways in which a run departs from the paper's usual one, but for its template."""
    settings = result.settings
    found = [f"trained on {model_name(result.transfer.trained_on)}"] if result.transfer else []
    found += setting_departures(result, Tag.STATES | Tag.PROBES)
    if settings.special_tokens == "keep_eos":
        found.append("EOS kept")
    if result.n_truncated:
        found.append(f"cut to {settings.max_tokens} tokens")
    return found


def setting_departures(result: Result, tags: Tag) -> list[str]:
    """Words for those of a run's settings with any of `tags` that are not the usual ones."""
    words = _departure_words(result)
    usual = {each.name: each.metadata["usual"] for each in fields(result.settings)}
    usual |= non_default(result.task.with_defaults(ProbeSettings()), Tag.PROBES)
    return [
        words[name].format(name=name.replace("_", " "), value=value)
        for name, value in non_default(result.settings, tags).items()
        if name in words and value != usual[name]
    ]


def _other_settings(result: Result) -> dict[str, object]:
    """The settings that stand neither in a name nor among the departures."""
    named = {*_IN_NAMES, *_departure_words(result)}
    return {key: value for key, value in vars(result.settings).items() if key not in named}


def _departure_words(result: Result) -> dict[str, str]:
    settings = tagged(result.settings, Tag.STATES | Tag.PROBES)
    return {each.name: words for each in settings if (words := each.metadata["departure"])}


def _place(run: Run) -> tuple[object, ...]:
    """A sort key: the catalogue's published datasets first, and then by family and size."""
    source = run.source.dataset
    published = [name for name, each in CATALOGUE.items() if not callable(each.source)]
    rank = [*published, source].index(source)
    return rank, run.dataset, by_size(run), _most_usual_first(run)


def _most_usual_first(run: Run) -> tuple[object, ...]:
    """A sort key: nearest to the paper's settings first, then most test rows, then by seed.

    Dates play no part, so a copy of the runs gives the same report.
    """
    if (result := run.result) is None:
        return (len(run.departures),)
    is_named = run.variant != USUAL
    is_low_precision = result.settings.dtype != "float32"
    tie_breakers = (result.settings.seed, repr(result.settings), repr(run.curve.values), run.path)
    return len(run.departures), is_named, is_low_precision, -result.n_test, *tie_breakers


def _with_scaling(runs: list[Run]) -> list[Run]:
    """Adds a departure for raw states, if only some of the runs standardize."""
    if len({run.is_standardized for run in runs}) < 2:
        return runs

    def departure(result: Result) -> str | None:  # Some probes are raw by default.
        return scaling_departure(result.settings) if result.settings.standardize else RAW

    return _with_departure(runs, departure, without_result=RAW)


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


def _with_departure(
    runs: list[Run], departure: Callable[[Result], str | None], without_result: str | None = None
) -> list[Run]:
    """Appends to each run's departures what `departure` returns for it, unless that is None."""
    marked = []
    for run in runs:
        words = departure(run.result) if run.result else without_result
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
    marked = []
    for own in by_dataset(runs).values():
        settings = [
            each for each in _shared(own) if any(each not in of_model[run.model] for run in own)
        ]
        marked += [replace(run, of_dataset=settings) for run in own]
    return marked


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
    facts = [_other_settings(run.result) if run.result else {} for run in runs]
    names = disambiguated(names, facts)
    names = with_folders(names, [run.path.parent for run in runs])
    return [replace(run, variant=name) for run, name in zip(runs, names, strict=True)]
