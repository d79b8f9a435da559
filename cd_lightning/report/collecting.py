"""Finds and reads the results under some folders, as a `Study`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cd_lightning.config.errors import InputError
from cd_lightning.report import caveats
from cd_lightning.report.chapters import FileKind, chapters
from cd_lightning.report.naming import family_of, model_name, with_distinct_names
from cd_lightning.report.study import USUAL, Concept, Run, Study, Target
from cd_lightning.report.variants import as_variants, departures
from cd_lightning.runs.cell_names import CellNames
from cd_lightning.runs.files import RESULTS
from cd_lightning.runs.migrations import on_unseen_rows
from cd_lightning.runs.record import PROJECTION, SCORES, RunRecord, short
from cd_lightning.runs.result import load_result
from cd_lightning.runs.scores import stored_scores
from cd_lightning.stats.depth import concept_depth
from cd_lightning.stats.metrics import measure_and_resample


def collect(places: Sequence[str | Path]) -> Study:
    """The study of the results in some places: folders, searched to any depth, or single files."""
    kinds = [FileKind("finished run", lambda path: path.name == RESULTS, _run)]
    kinds += [kind for chapter in chapters() for kind in chapter.kinds]
    files = {path.resolve(): (path, kind) for each in places for path, kind in _files(each, kinds)}
    found = with_distinct_names([kind.read(path) for path, kind in files.values()])
    others = [each for each in found if not isinstance(each, Run)]
    others.sort(key=lambda each: (each.dataset, each.model, each.path))
    study = Study(as_variants([each for each in found if isinstance(each, Run)]), others, [])
    for chapter in chapters():
        study = chapter.tidied(study)
    lost = [
        f"{run.title} has only the mean of its targets. Each one's score needs its {SCORES}."
        for run in study.runs
        if run.n_targets > 1 and not run.targets
    ]
    return replace(study, notes=study.notes + lost)


def _files(place: str | Path, kinds: Sequence[FileKind]) -> list[tuple[Path, FileKind]]:
    """The result files in one place, each with its kind."""
    top = Path(place).expanduser()
    if not top.exists():
        raise InputError(f"There is no folder or file {top}. Pass one such as lightning_logs.")
    if top.is_file():  # If it is of no kind, the last one's reader says what it lacks.
        return [(top, _kind_of(top, kinds) or kinds[-1])]
    found = [(path, kind) for path in _walk(top) if (kind := _kind_of(path, kinds))]
    if not found:
        lacks = [f"no {kind.words}" for kind in kinds]
        if len(lacks) > 1:
            lacks[-1] = f"and {lacks[-1]}"
        raise InputError(f"{top} holds {', '.join(lacks)}.")
    return found


def _kind_of(path: Path, kinds: Sequence[FileKind]) -> FileKind | None:
    return next((kind for kind in kinds if kind.is_one(path)), None)


def _walk(top: Path) -> Iterator[Path]:
    """The files under a folder. Hidden ones, such as a sweep's unfinished cells, are skipped."""
    seen = set()
    for folder, inner, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:  # A symbolic link has led here again.
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(names))


def _run(path: Path) -> Run:
    result = on_unseen_rows(load_result(path))
    typed = CellNames.read(path.parent)
    settings = result.settings
    name = model_name(settings.llm)
    mark = " (random weights)" if settings.random_weights else ""
    # A report reads no other files, and those are most of a run's size.
    files = {name: each for name, each in result.files.items() if name in (SCORES, PROJECTION)}
    own_labels = (part.own_labels(result) for part in result.parts.values())
    return Run(
        model=(typed.model or name) + mark,
        dataset=typed.dataset or short(settings.dataset),
        variant=typed.variant or USUAL,
        departures=departures(result),
        family=family_of(name) + mark,
        n_parameters=result.n_parameters,
        source=Concept.of(settings, result.classes),
        metrics=result.metrics,
        metric=result.metric,
        points=result.points,
        path=path,
        result=replace(result, files=files),
        warnings=caveats.of_run(result),
        own_labels=next(filter(None, own_labels), None),
        concept_depth=result.concept_depth,
        targets=_scored_targets(result),
    )


def _scored_targets(result: RunRecord) -> list[Target]:
    """Scores each of several targets alone. Empty for one target, or without test_scores.csv."""
    names = result.settings.label_columns
    if len(names) < 2:
        return []
    try:
        scores = stored_scores(result)
    except InputError:
        return []
    targets = []
    for at, name in enumerate(names):
        own = replace(scores, labels=scores.labels[:, [at]], outputs=scores.outputs[:, [at]])
        if scores.offsets is not None:
            own = replace(own, offsets=scores.offsets[:, [at]])
        curves = measure_and_resample(own, result.metrics, result.settings.seed)
        stored = {metric: curve.stored() for metric, curve in curves.items()}
        targets.append(Target(name, stored, concept_depth(curves[result.metric])))
    return targets
