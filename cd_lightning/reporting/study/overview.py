"""The table at the top of the page: models by datasets, with each run's concept depth."""

from collections.abc import Sequence
from dataclasses import dataclass

from cd_lightning.analysis.use import edited_tokens
from cd_lightning.reporting.result import Result
from cd_lightning.reporting.study.cautions import MARKS, Caution
from cd_lightning.reporting.study.records import Run, Study, by_dataset

MOST_TARGETS = 4


@dataclass(frozen=True)
class Entry:
    """One run's cell.

    Attributes:
        remarks: The lines beneath its concept depth.
        marks: The places, among the study's cautions, of those that bear on its numbers.
    """

    run: Run
    remarks: list[str]
    marks: list[int]


def overview(study: Study, cautions: Sequence[Caution]) -> dict[str, list[Entry | None]]:
    """By each row's name, its cells in the order of the datasets."""
    marks: dict[Run, list[int]] = {run: [] for run in study.runs}
    for at, caution in enumerate(cautions):
        for run in caution.runs if caution.gravity in MARKS else ():
            marks[run].append(at)
    datasets = by_dataset(study.runs)
    rows = {}
    for name, runs in study.rows.items():
        entries = {run.dataset: Entry(run, _remarks(run, name), marks[run]) for run in runs}
        rows[name] = [entries.get(dataset) for dataset in datasets]
    return rows


def _remarks(run: Run, row: str) -> list[str]:
    point = run.concept_depth
    score = [f"{run.score_words} {point.score:z.3f}"] if point else []
    remarks = [", ".join(filter(None, [*score, run.verdict]))]
    if point:
        remarks += _targets_at(run, point.layer)
    if run.result and (use := run.result.shown_use) and use.used_from:
        claim = "used" if use.within_groups else "a swap changes the answer"
        tokens = edited_tokens(run.result.settings)
        remarks.append(f"{claim} from layer {use.used_from.layer} at {tokens}")
    if run.result and run.is_on_own_answers:
        remarks.append(_against_confidence(run.result))
    remarks.append(", ".join(run.differences_from(row)))
    return [each for each in remarks if each]


def _against_confidence(result: Result) -> str:
    if result.baselines.confidence is None or not result.settings.statistics:
        return ""
    confidence = f"its confidence (AUC {result.baselines.confidence:.3f})"
    beats = result.significance.beats_confidence
    return f"beats {confidence} from layer {beats.layer}" if beats else f"not above {confidence}"


def _targets_at(run: Run, layer: int) -> list[str]:
    scores = []
    for target in run.targets[:MOST_TARGETS]:
        value = target.metrics[run.metric].values[layer]
        scores.append(f"{target.name} {'undefined' if value is None else f'{value:z.3f}'}")
    if len(run.targets) > MOST_TARGETS:
        scores.append("the others are in the table targets")
    return scores
