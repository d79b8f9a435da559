"""Finds the results in any folders, and puts them in order under their names."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from cd_lightning.analysis.points import Points, constant_layers, depth_points
from cd_lightning.base.records import ClassScores, Curves
from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import shown
from cd_lightning.data.catalogue import CATALOGUE
from cd_lightning.data.template import PLAIN
from cd_lightning.reporting.plot import scaling_departure
from cd_lightning.reporting.result import Result, load
from cd_lightning.reporting.study import naming
from cd_lightning.reporting.study.authors import is_authors_file, read_authors
from cd_lightning.reporting.study.paper import TABLE_5
from cd_lightning.reporting.study.records import (
    USUAL,
    NamedAnchor,
    Run,
    Study,
    by_dataset,
    by_size,
    grouped,
)
from cd_lightning.runs.anchors import ANCHOR, Concept, load_anchor
from cd_lightning.runs.cell_names import CellNames
from cd_lightning.runs.files import RESULTS
from cd_lightning.runs.record import Baselines, Statistics, short


def collect(places: Sequence[str | Path]) -> Study:
    """The study of the results in some places: folders, searched to any depth, or single files."""
    files = list({path.resolve(): path for place in places for path in _files(place)}.values())
    runs = [_run(path) for path in files if path.name != ANCHOR]
    anchors = {path: _anchor(path) for path in files if path.name == ANCHOR}

    sources = [run.source if run.result else None for run in runs]
    sources += [each.anchor.source for each in anchors.values()]
    names = [run.dataset for run in runs] + [each.dataset for each in anchors.values()]
    datasets = naming.disambiguated(names, list(map(_facts, sources)))
    models = naming.disambiguated([run.model for run in runs], list(map(_weights, runs)), True)
    runs = [replace(r, model=m, dataset=d) for r, m, d in zip(runs, models, datasets, strict=False)]
    for path, dataset in zip(anchors, datasets[len(runs) :], strict=True):
        anchors[path] = replace(anchors[path], dataset=dataset)

    runs = _with_scaling(runs)
    for name_departures in (_with_class_weights, _with_templates):
        runs = [run for own in by_dataset(runs).values() for run in name_departures(own)]
    runs.sort(
        key=lambda run: (
            _rank(run.source),
            run.dataset,
            by_size(run)[:2],
            run.model,
            _usualness(run),
        )
    )
    cells = grouped(runs, lambda run: (run.model, run.dataset)).values()
    return Study([run for cell in cells for run in _with_variants(cell)], *_one_each(anchors))


def _files(place: str | Path) -> list[Path]:
    path = Path(place).expanduser()
    if not path.exists():
        raise InputError(f"There is no folder or file {path}. Pass one such as lightning_logs.")
    if found := [path] if path.is_file() else list(_walk(path)):
        return found
    raise InputError(f"{path} holds no finished run, no anchor, and no file of the authors' code.")


def _walk(top: Path) -> Iterator[Path]:
    """The results under a folder. Hidden ones, such as a sweep's unfinished cells, are skipped."""
    seen = set()
    for folder, inner, names in os.walk(top, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        inner[:] = sorted(name for name in inner if is_new and not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(names) if is_new):
            if path.name in (RESULTS, ANCHOR) or (path.suffix == ".json" and is_authors_file(path)):
                yield path


def _run(path: Path) -> Run:
    if path.name != RESULTS:
        return read_authors(path)
    result = _on_unseen_rows(load(path))
    typed = CellNames.read(path.parent)
    settings = result.settings
    name = naming.model_name(result.settings.llm)
    mark = " (random weights)" if settings.random_weights else ""
    return Run(
        model=(typed.model or name) + mark,
        dataset=typed.dataset or short(settings.dataset),
        variant=typed.variant or USUAL,
        departures=naming.departures(result),
        family=naming.family_of(name) + mark,
        n_parameters=result.n_parameters,
        source=Concept.of(settings, result.classes),
        metrics=dict(result.curves),
        metric=result.metric,
        points=result.points,
        path=path,
        result=result,
    )


def _on_unseen_rows(result: Result) -> Result:
    """A transfer of format 1 or 2 as its unseen rows alone give it, less what is of all rows."""
    if (met := result.transfer) is None or met.n_unseen == result.n_test:
        return result
    curves = met.unseen or Curves({name: [None] * result.n_layers for name in result.curves})
    points = Points(None, None, None, None, None)
    if met.unseen and result.classes:
        points = depth_points(
            curves.accuracy, constant_layers(result.state_scale), len(result.classes)
        )
    return replace(
        result,
        n_test=met.n_unseen,
        curves=curves,
        points=points,
        concept_depth=met.unseen_depth,
        metric_chance=met.unseen_chance,
        statistics=Statistics(),
        baselines=Baselines(None),
        by_class=ClassScores(),
        scored=b"",
    )


def _anchor(path: Path) -> NamedAnchor:
    anchor = load_anchor(path.parent)
    typed = CellNames.read(path.parent)
    model = typed.model or naming.model_name(anchor.llm)
    marks = [anchor.settings.get("noise") and "noise", anchor.settings.get("quantization")]
    model += f" ({', '.join(filter(None, marks))})" if any(marks) else ""
    return NamedAnchor(model, typed.dataset or short(anchor.source.dataset), anchor)


def _facts(source: Concept | None) -> dict[str, object]:
    if source is None:
        return {}
    return {"" if key == "dataset" else key: value for key, value in asdict(source).items()}


def _weights(run: Run) -> dict[str, object]:
    if run.result is None or run.result.settings.random_weights:
        return {}
    settings, weights = run.result.settings, run.result.provenance.fingerprints.weights
    return {"": settings.llm, "revision": str(settings.revision)[:8], "weights": weights[-8:]}


def _rank(source: Concept) -> int:
    """A dataset's place in a report: the paper's come first, in its order."""
    return [*TABLE_5, source.dataset].index(source.dataset)


def _usualness(run: Run) -> tuple[object, ...]:
    """Lowest for the run nearest to the paper's settings, then with most rows, then by seed.

    Dates play no part, so a copy of the runs gives the same report.
    """
    if (result := run.result) is None:
        return (len(run.departures),)
    named, coarse = run.variant != USUAL, result.settings.dtype != "float32"
    last = (result.settings.seed, repr(result.settings), repr(run.scores), run.path)
    return len(run.departures), named, coarse, -result.n_test, *last


def _with_scaling(runs: list[Run]) -> list[Run]:
    """Where some runs standardize and others do not, those that depart from the default say so."""
    if len({run.result.settings.standardize for run in runs if run.result}) < 2:
        return runs
    return _departing(runs, lambda result: scaling_departure(result.settings))


def _with_class_weights(runs: list[Run]) -> list[Run]:
    """One dataset's runs. Where their class weights differ, any but the default are a departure."""
    if len({repr(run.result.settings.class_weight) for run in runs if run.result}) < 2:
        return runs

    def departure(result: Result) -> str | None:
        weights = result.settings.class_weight
        if weights == ("balanced" if result.is_imbalanced else None):
            return None
        return "no class weights" if weights is None else f"class weight {weights}"

    return _departing(runs, departure)


def _departing(runs: list[Run], departure: Callable[[Result], str | None]) -> list[Run]:
    """The runs, each with the words that `departure` has for it, if any."""
    marked = []
    for run in runs:
        words = departure(run.result) if run.result else None
        marked.append(replace(run, departures=[*run.departures, words]) if words else run)
    return marked


def _with_templates(runs: list[Run]) -> list[Run]:
    """One dataset's runs. Where their templates differ, any but its own is a departure."""
    templates = sorted({str(run.result.settings.template) for run in runs if run.result})
    known = CATALOGUE.get(runs[0].source.dataset)
    names = {each: f'template "{shown(each, 30)}"' for each in templates}
    if len(set(names.values())) < len(names):
        names = {each: f'template {n} "{shown(each, 30)}"' for n, each in enumerate(templates, 1)}
    names.pop(known.template if known else PLAIN, None)
    return [
        replace(run, departures=[*run.departures, names[template]])
        if len(templates) > 1
        and run.result
        and (template := str(run.result.settings.template)) in names
        else run
        for run in runs
    ]


def _with_variants(runs: list[Run]) -> list[Run]:
    """One model's runs on one dataset, each named by its sweep or by what sets it apart."""
    names = [(r.variant == USUAL and ", ".join(r.departures)) or r.variant for r in runs]
    facts = [naming.other_settings(run.result) if run.result else {} for run in runs]
    names = naming.disambiguated(names, facts)
    for length in (1, 0):  # Repeats of one run, by their folders.
        counts = Counter(names)
        names = [
            f"{name} [{Path(*run.path.parent.parts[-length:])}]" if counts[name] > 1 else name
            for name, run in zip(names, runs, strict=True)
        ]
    return [replace(run, variant=name) for run, name in zip(runs, names, strict=True)]


def _one_each(anchors: dict[Path, NamedAnchor]) -> tuple[list[NamedAnchor], list[str]]:
    """For each LLM and dataset, the one with most rows, and of equals the first by its folder."""
    paths = sorted(anchors, key=lambda path: (-anchors[path].anchor.n_rows, path))
    facts = [{"": each.anchor.llm} for each in map(anchors.__getitem__, paths)]
    models = dict(
        zip(paths, naming.disambiguated([anchors[p].model for p in paths], facts), strict=True)
    )
    groups = grouped(paths, lambda path: (models[path], anchors[path].dataset)).values()
    notes = [
        f"The anchor in {other.parent} is left out, for that in {first.parent}."
        for first, *others in groups
        for other in others
    ]
    return [replace(anchors[first], model=models[first]) for first, *_ in groups], notes
