"""What a run prints: first an account of its rows, and at the end its curve and its answer."""

import os
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from cd_lightning.base.records import ExtractionSummary
from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import DataSettings, RecordedSettings
from cd_lightning.config.wording import counted, shown
from cd_lightning.data.row_log import RowReport
from cd_lightning.runs.conclusion import cautions, conclusion
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.score_tables import BLOCKS, curve_picture
from cd_lightning.runs.severity import gravest_first
from cd_lightning.stats.metrics import METRICS
from cd_lightning.stats.verdict import read_from

if TYPE_CHECKING:
    from cd_lightning.runs.plan import Plan

MOST_LABELS = 12
_PLAIN_SIGNS = dict(zip(BLOCKS + "²", " ___#####2", strict=True))


def show(lines: Iterable[str]) -> None:
    """Prints lines in characters that the terminal can encode, and survives a closed pipe."""
    text = "\n".join(lines)
    encoding = sys.stdout.encoding or "ascii"
    for sign, plain in _PLAIN_SIGNS.items():
        if not sign.encode(encoding, "ignore"):
            text = text.replace(sign, plain)
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # As after `| head`. The run goes on, and its files are written.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def wrapped(lines: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        80, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
    return list(map(wrapper.fill, lines))


def account(settings: RecordedSettings, rows: RowReport) -> list[str]:
    """Lines that say which columns were read, which label is positive, and what became of rows."""
    columns = []
    # An experiment's own columns go with the labels, and rows without labels do not have them.
    core = {each.name for each in fields(DataSettings)}
    further = [name for name in vars(settings) if name.endswith("_column") and name not in core]
    roles = [name.removesuffix("_column") for name in further if rows.class_counts]
    for role in ("text", *roles, "label", "group", "split", "baseline"):
        if (named := getattr(settings, f"{role}_column")) is not None:
            names = [named] if isinstance(named, str) else named
            columns += [f'{role} "{shown(name)}"' for name in names]
    if settings.text_column is None:
        columns.insert(0, "the template's fields")
    lines = [
        f"Rows: {rows.n_used:,} of the {rows.n_rows:,} in {settings.dataset}",
        f"Columns: {', '.join(columns)}",
    ]
    if rows.class_counts and (classes := settings.classes):
        pairs = zip(classes[:MOST_LABELS], rows.class_counts, strict=False)
        labels = ", ".join(f'"{shown(name)}" ({count:,})' for name, count in pairs)
        if len(classes) == 2:
            labels += f'. The positive label is "{shown(classes[1])}".'
        elif len(classes) > MOST_LABELS:
            labels += f" and {len(classes) - MOST_LABELS:,} more"
        lines.append(f"Labels: {labels}")
    if rows.left_out:
        lines.append(f"Left out: {'; '.join(map(str, rows.left_out))}")
    return lines + rows.notes


def introduction(plan: "Plan") -> list[str]:
    """What a run prints before the LLM runs: the `account`, and its first rows."""
    lines = wrapped(account(plan.settings, plan.rows))
    if plan.first_rows:
        lines += ["First rows:", *(f"  {row}" for row in plan.first_rows)]
    return lines + wrapped(plan.remarks)


def split_sizes(result: RunRecord) -> str:
    if result.transfer:
        return counted(result.n_test, "test row")
    if folds := result.settings.folds:
        return f"{counted(result.n_test, 'row')} in {folds} folds"
    return f"{counted(result.n_train, 'training row')}, {counted(result.n_test, 'test row')}"


def findings(result: RunRecord) -> list[str]:
    """What a notebook shows beside the answer, such as the baselines and the parts' findings."""
    task = result.task
    baselines = result.baselines
    plain = {task.constant_baseline: baselines["majority"], "bag of words": baselines["text"]}
    ranking = {each.heading: baselines[each.name] for each in result.baseline_kinds}
    lines = []
    point = result.concept_depth
    if point and (where := read_from(point, result.n_layers)) not in conclusion(result):
        lines.append(f"Concept depth: {where.removeprefix('from ')}")
    for metric, own in ((task.plain_metric, plain), (task.ranking_metric, ranking)):
        if scores := [f"{name} {score:z.3f}" for name, score in own.items() if score is not None]:
            lines.append(f"Baselines ({METRICS[metric].words}): {', '.join(scores)}")
    for part in result.parts.values():
        lines += part.lines(result)
    if (layer := result.predict_layer) is not None:
        lines.append(f"`predict` takes layer {layer}{_reason_for_predict_layer(result)}.")
    return lines


def _reason_for_predict_layer(result: RunRecord) -> str:
    if result.training.best_layer is not None:
        return ", which cross-validation on the training rows chose"
    if result.transfer is None and result.predict_layer == result.headline.peak:
        return f", the peak of {result.metric_words}"
    return ""


def papers_points(result: RunRecord) -> list[str]:
    """One line on the paper's jump and converge points, if the run has looked for them."""
    if not result.named_points():
        return []
    jump = result.points.jump
    converge = result.points.converge
    tested = result.points.significant_jump
    first = f"jump at layer {jump.layer}" if jump else "no jump"
    if jump and result.settings.statistics and (tested is None or tested.layer != jump.layer):
        first += " (not significant)"
    second = f"converge at layer {converge.layer}" if converge else "no converge point"
    metric = "" if result.metric == result.task.plain_metric else ", on accuracy"
    return [f"Points of Jin et al.{metric}: {first}, {second}."]


def brief(result: RunRecord) -> str:
    """A run's summary, for `repr`."""
    head = f"{result.title}: {result.n_layers} layers, {split_sizes(result)}"
    prose = wrapped([*account(result.settings, result.data), *findings(result)])
    ending = [*warnings(cautions(result)), *wrapped([conclusion(result)])]
    return "\n".join([head, *prose, *papers_points(result), *ending])


def summary(result: RunRecord, said: Collection[str] = ()) -> list[str]:
    """All that `fit` and `test` print when they finish, less the lines that were `said` before."""
    of_parts = wrapped(line for part in result.parts.values() for line in part.lines(result))
    lines = [
        work(result.extraction, len(result.provenance.ranks)),
        f"{result.title}: {split_sizes(result)}",
        *curve_picture(result),
        *papers_points(result),
        *of_parts,
        f"Saved in {result.folder}",
        *warnings(cautions(result)),
        "",
        *wrapped([conclusion(result)]),
    ]
    return [line for line in lines if line not in said]


def work(extraction: ExtractionSummary, ranks: int, noun: str = "prompts") -> str:
    """Says how many prompts, or spans of them, went through the LLM, and how fast."""
    on_ranks = f" by {ranks} processes" if ranks > 1 else ""
    text = (
        f"States: {extraction.computed:,} of {extraction.prompts:,} {noun} computed "
        f"({extraction.tokens:,} tokens){on_ranks}, in {extraction.seconds:.1f} s"
    )
    if not extraction.computed:
        text += ". All were in the cache."
    if speed := extraction.speed():
        text += f"\nSpeed: {speed}"
    return text


def warnings(notices: Sequence[Notice]) -> list[str]:
    return wrapped(f"Warning: {notice.message}" for notice in gravest_first(notices))


def iteration_bar(is_shown: bool, initial: int = 0) -> Any:
    """A progress bar that counts the iterations of training."""
    from tqdm.auto import tqdm  # Slow to import.

    form = "{desc}: iteration {n}{postfix} [{elapsed}]"
    return tqdm(desc="Probes", bar_format=form, initial=initial, leave=False, disable=not is_shown)
