"""Reads the runs, traces and anchors under some folders, and names them, as a `Study`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

from cd_lightning.analysis.by_class import ClassScores
from cd_lightning.analysis.curve import Curve
from cd_lightning.analysis.points import Points, constant_layers
from cd_lightning.config.settings import Settings
from cd_lightning.reporting.result import Result, load_result
from cd_lightning.reporting.study import naming
from cd_lightning.reporting.study.authors import read_authors
from cd_lightning.reporting.study.folders import result_files
from cd_lightning.reporting.study.paths import tails
from cd_lightning.reporting.study.records import USUAL, NamedAnchor, NamedTrace, Run, Study, grouped
from cd_lightning.reporting.study.targets import scored_targets
from cd_lightning.reporting.study.variants import as_variants
from cd_lightning.runs.anchors import ANCHOR, Concept, load_anchor
from cd_lightning.runs.cell_names import CellNames
from cd_lightning.runs.files import RESULTS
from cd_lightning.runs.record import SCORES, Baselines, RunRecord, Significance, short
from cd_lightning.runs.traces import TRACE, TraceRecord, read_trace

Named = Run | NamedTrace | NamedAnchor
Kind = TypeVar("Kind", Run, NamedTrace, NamedAnchor)
_IN_NAMES = ("llm", "revision", "dataset")


def collect(places: Sequence[str | Path]) -> Study:
    """The study of the results in some places: folders, searched to any depth, or single files."""
    found = [_read(path) for path in result_files(places)]
    found = _with_distinct_datasets(found)
    found = _with_distinct_models(found)
    runs = as_variants(_of_kind(Run, found))
    traces = _with_distinct_titles(_of_kind(NamedTrace, found))
    anchors, notes = _one_anchor_each(_of_kind(NamedAnchor, found))
    notes += [_on_lost_targets(run) for run in runs if run.n_targets > 1 and not run.targets]
    return Study(runs, anchors, notes, traces)


def _of_kind(kind: type[Kind], found: Sequence[Named]) -> list[Kind]:
    return [each for each in found if isinstance(each, kind)]


def _read(path: Path) -> Named:
    readers: dict[str, Callable[[Path], Named]] = {RESULTS: _run, TRACE: _trace, ANCHOR: _anchor}
    return readers.get(path.name, read_authors)(path)


def _run(path: Path) -> Run:
    result = _on_unseen_rows(load_result(path))
    typed = CellNames.read(path.parent)
    settings = result.settings
    name = naming.model_name(settings.llm)
    mark = " (random weights)" if settings.random_weights else ""
    return Run(
        model=(typed.model or name) + mark,
        dataset=typed.dataset or short(settings.dataset),
        variant=typed.variant or USUAL,
        departures=naming.departures(result),
        family=naming.family_of(name) + mark,
        n_parameters=result.n_parameters,
        source=Concept.of(settings, result.classes),
        metrics=result.metrics,
        metric=result.metric,
        points=result.points,
        path=path,
        # A report reads no weights and no responses, which are most of a run's size.
        result=replace(result, probes_file=b"", means_file=b"", responses_csv=b""),
        concept_depth=result.concept_depth,
        targets=scored_targets(result),
    )


def _on_lost_targets(run: Run) -> str:
    return f"{run.title} has only the mean of its targets. Each one's score needs its {SCORES}."


def _on_unseen_rows(result: Result) -> Result:
    """Restricts a `test` of format 1 or 2 to the rows that were not seen in training.

    What was computed only on all rows, such as significance and baselines, is dropped.
    """
    transfer = result.transfer
    if transfer is None or transfer.n_unseen == result.n_test:
        return result
    no_values: list[float | None] = [None] * result.n_layers
    curves = {}
    for name, of_all_rows in result.metrics.items():
        values = transfer.unseen[name] if transfer.unseen else no_values
        chance = transfer.unseen_chance if name == result.metric else of_all_rows.chance
        curves[name] = Curve(name, values, chance)
    points = Points()
    if transfer.unseen:
        plain = curves[result.task.plain_metric]
        points = result.task.points(plain, constant_layers(result.state_scale))
    return replace(
        result,
        n_test=transfer.n_unseen,
        curves=curves,
        points=points,
        concept_depth=transfer.unseen_depth,
        significance=Significance(),
        baselines=Baselines(None),
        by_class=ClassScores(),
        scores_csv=b"",
    )


def _trace(path: Path) -> NamedTrace:
    trace = read_trace(path, TraceRecord)
    settings = trace.settings
    return NamedTrace(naming.model_name(settings.llm), short(settings.dataset), trace, path)


def _anchor(path: Path) -> NamedAnchor:
    anchor = load_anchor(path.parent)
    typed = CellNames.read(path.parent)
    model = typed.model or naming.model_name(anchor.llm)
    if marks := naming.marks(anchor.settings):
        model += f" ({marks})"
    return NamedAnchor(model, typed.dataset or short(anchor.source.dataset), anchor, path)


def _with_distinct_datasets(found: list[Named]) -> list[Named]:
    """Tells apart the datasets that have one name, but other files, columns or labels."""
    records = [_record(each) for each in found]
    references = [record and record.settings.reference_column for record in records]
    kinds = [{"": "own answers" if column else ""} for column in references]
    names = naming.disambiguated([each.dataset for each in found], kinds)

    sources = [_source(each) for each in found]
    files = tails(source.dataset for source in sources if source)

    def facts(source: Concept | None, reference: object) -> dict[str, object]:
        if source is None:
            return {}
        columns = {key: value for key, value in asdict(source).items() if key != "dataset"}
        columns["classes"] = "/".join(source.classes) or None
        return {"": files[source.dataset], **columns, "reference_column": reference}

    names = naming.disambiguated(names, list(map(facts, sources, references)))
    return [replace(each, dataset=name) for each, name in zip(found, names, strict=True)]


def _source(named: Named) -> Concept | None:
    """What was probed for. None for a file of the authors' code, which does not say."""
    if isinstance(named, NamedAnchor):
        return named.anchor.source
    record = _record(named)
    return Concept.of(record.settings, record.settings.classes or []) if record else None


def _record(named: Named) -> RunRecord | TraceRecord | None:
    if isinstance(named, NamedAnchor):
        return None
    return named.result if isinstance(named, Run) else named.trace


def _with_distinct_models(found: list[Named]) -> list[Named]:
    """Tells apart the probed models that have one name, but other weights."""
    records = [_record(each) for each in found]
    llms = tails(record.settings.llm for record in records if record)

    def facts(record: RunRecord | TraceRecord | None) -> dict[str, object]:
        if record is None or record.settings.random_weights:
            return {}
        return {
            "": llms[record.settings.llm],
            "revision": str(record.settings.revision)[:8],
            "weights": record.provenance.fingerprints.weights[-8:],
        }

    given = [each.model for each in found]
    names = naming.disambiguated(given, list(map(facts, records)), only_first=True)
    return [replace(each, model=name) for each, name in zip(found, names, strict=True)]


def _with_distinct_titles(traces: list[NamedTrace]) -> list[NamedTrace]:
    """Sorts the traces, and names those of one model and dataset by how they differ."""
    traces = sorted(traces, key=lambda each: (each.dataset, each.model, each.path))
    titles = []
    for each in traces:
        marks = naming.marks(vars(each.trace.settings))
        titles.append(f"{each.model} on {each.dataset}" + (f", {marks}" if marks else ""))
    titles = naming.disambiguated(titles, [_trace_facts(each.trace.settings) for each in traces])
    titles = naming.with_folders(titles, [each.path.parent for each in traces])
    return [replace(each, title=title) for each, title in zip(traces, titles, strict=True)]


def _trace_facts(settings: Settings) -> dict[str, object]:
    """The settings that a trace's model and dataset do not stand for."""
    return {key: value for key, value in vars(settings).items() if key not in _IN_NAMES}


def _one_anchor_each(anchors: list[NamedAnchor]) -> tuple[list[NamedAnchor], list[str]]:
    """Keeps one anchor per LLM and dataset, and returns notes on those that are left out.

    The one with most rows is kept. A tie goes to the first by path.
    """
    anchors = sorted(anchors, key=lambda each: (-each.anchor.n_rows, each.path))
    llms = tails(each.anchor.llm for each in anchors)
    facts = [{"": llms[each.anchor.llm]} for each in anchors]
    models = naming.disambiguated([each.model for each in anchors], facts)
    anchors = [replace(each, model=model) for each, model in zip(anchors, models, strict=True)]
    folders = tails(str(each.path.parent) for each in anchors)
    kept = []
    notes = []
    for first, *others in grouped(anchors, lambda each: (each.model, each.dataset)).values():
        kept.append(first)
        for other in others:
            left_out, taken = (folders[str(each.path.parent)] for each in (other, first))
            notes.append(f"The anchor in {left_out} is left out, for that in {taken}.")
    return kept, notes
