"""What a run prints: first the account of its rows, and at the end its layers and its headline."""

import math
import os
import sys
import textwrap
from collections.abc import Iterable, Sequence

from cd_lightning.analysis.points import Point, ScorePoint, highest
from cd_lightning.analysis.use import use_in_words
from cd_lightning.base.records import METRIC_WORDS, ExtractionSummary
from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import RecordedSettings
from cd_lightning.config.wording import counted, shown
from cd_lightning.data.columns import COLUMN_ROLES
from cd_lightning.data.row_log import RowReport
from cd_lightning.reporting.gravity import gravest_first
from cd_lightning.reporting.score_tables import MOST_LABELS, class_table, layer_table
from cd_lightning.runs.record import RunRecord

SATURATED_LOGIT = 20  # Beyond it, a probability has too few digits left to serve as a threshold.


def show(lines: Iterable[str]) -> None:
    text = "\n".join(lines)
    encoding = sys.stdout.encoding or "ascii"
    for sign, plain in {"█": "#", "²": "2"}.items():
        text = text if sign.encode(encoding, "ignore") else text.replace(sign, plain)
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # As after `| head`. The run goes on, and its files are written.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def wrapped(lines: Iterable[str]) -> list[str]:
    options = {"break_on_hyphens": False, "break_long_words": False}
    return [textwrap.fill(line, 80, subsequent_indent="  ", **options) for line in lines]  # type: ignore[arg-type]


def account(settings: RecordedSettings, rows: RowReport) -> list[str]:
    """Which columns were taken, which label is positive, and what became of every row."""
    columns = [
        f'{role} "{shown(column)}"'
        for role in COLUMN_ROLES
        if (named := getattr(settings, f"{role}_column")) is not None
        for column in ([named] if isinstance(named, str) else named)
    ]
    if settings.text_column is None:
        columns.insert(0, "those of the template")
    lines = [
        f"Rows: {rows.n_used:,} of the {rows.n_rows:,} in {settings.dataset}",
        f"Columns: {', '.join(columns)}",
    ]
    if rows.class_counts and (classes := settings.classes):
        pairs = zip(classes[:MOST_LABELS], rows.class_counts, strict=False)
        labels = ", ".join(f'"{shown(name)}" ({count:,})' for name, count in pairs)
        if len(classes) == 2:
            labels += f'. The positive one is "{shown(classes[1])}".'
        elif len(classes) > MOST_LABELS:
            labels += f" and {len(classes) - MOST_LABELS:,} more"
        lines.append(f"Labels: {labels}")
    if rows.left_out:
        lines.append(f"Left out: {'; '.join(map(str, rows.left_out))}")
    return lines + rows.notes


def sizes(result: RunRecord) -> str:
    if folds := result.settings.folds:
        return f"{counted(result.n_test, 'row')} in {folds} folds"
    return f"{counted(result.n_train, 'training row')}, {counted(result.n_test, 'test row')}"


def findings(result: RunRecord) -> list[str]:
    """The baselines, the LLM's own answers, and the layer that `predict` takes."""
    is_regression = result.settings.is_regression
    lines = []
    known = {"training mean" if is_regression else "majority class": result.baselines.majority}
    known["words alone"] = result.baselines.text
    scores = ", ".join(f"{name} {each:z.3f}" for name, each in known.items() if each is not None)
    if scores:
        lines.append(f"Baselines ({'R²' if is_regression else 'accuracy'}): {scores}")
    if (causal := result.shown_effects) and causal.gap is not None:
        within = " within groups" if causal.within_groups else ""
        lines.append(
            f"Without edits, the LLM gives the label's answer on {causal.own_accuracy:.0%} of the "
            f"test rows, and the labels' log-odds lie {causal.gap:.2f} apart{within}."
        )
    if (layer := result.predict_layer) is not None:
        lines.append(f"`predict` takes layer {layer}{_why_it_predicts(result)}.")
        lines += _cautious_recall(result, layer)
    return lines


def _why_it_predicts(result: RunRecord) -> str:
    if result.training.best_layer is not None:
        return ", which cross-validation on the training rows chose"
    if result.transfer is None and result.predict_layer == highest(result.metric_curve):
        return f", the peak of {METRIC_WORDS[result.metric]}"
    return ""


def _cautious_recall(result: RunRecord, layer: int) -> list[str]:
    recalls = result.by_class.recall_at_1_percent_fpr
    thresholds = result.by_class.threshold_at_1_percent_fpr
    if not (recalls and thresholds) or (logit := thresholds[layer]) is None:
        return []
    threshold = f"a logit above {logit:.6g}"
    if abs(logit) < SATURATED_LOGIT:
        digits = 6 + int(max(0, logit) / math.log(10))  # Near 1, the first digits are all nines.
        threshold = f"a probability above {1 / (1 + math.exp(-logit)):.{digits}g}"
    return [
        f"Recall at 1% false positives: {recalls[layer]:.3f} at layer {layer} "
        f"(threshold: {threshold})."
    ]


def answer(result: RunRecord) -> list[str]:
    """The headline: the concept depth, how it moves with the split, and the verdict."""
    word, point = METRIC_WORDS[result.metric], result.concept_depth
    lines = [f"Concept depth: none, since {word} is not significantly above chance at its peak."]
    if point is not None:
        lines = [f"Concept depth: layer {point.layer} of {result.n_layers}{_interval(point)}"]
    if repeats := result.repeats:
        layers = ", ".join("none" if each is None else str(each) for each in repeats.concept_depth)
        lines.append(f"On {len(repeats.seeds)} splits, its layer is: {layers}")
    if result.verdict:
        lines.append(result.verdict.sentence)
    elif result.causal:
        lines.append(use_in_words(result.shown_effects, result.settings))
    return lines


def papers_points(result: RunRecord) -> list[str]:
    """The paper's jump and converge points, which are of accuracy and so not of a regression."""
    if result.settings.is_regression:
        return []
    places = []
    for name, point in (("jump", result.points.jump), ("converge", result.points.converge)):
        places.append(f"{name} at layer {point.layer}{_interval(point)}" if point else f"no {name}")
    line = f"The paper's points, on accuracy: {', '.join(places)}."
    jump, tested = result.points.jump, result.points.significant_jump
    if jump and result.settings.statistics and (tested is None or tested.layer != jump.layer):
        line += " That jump is not significant."
    return [line]


def _interval(point: Point | ScorePoint) -> str:
    return " (95% interval {} to {})".format(*point.interval) if point.interval else ""


def ending(result: RunRecord) -> list[str]:
    """What a run ends with, since that is what is read and quoted."""
    return [*wrapped(answer(result)), *wrapped(papers_points(result)), *warnings(result.warnings)]


def brief(result: RunRecord) -> str:
    head = f"{result.title}: {result.n_layers} layers, {sizes(result)}"
    prose = [*account(result.settings, result.data), *findings(result)]
    return "\n".join([head, *wrapped(prose), *ending(result)])


def summary(result: RunRecord) -> list[str]:
    lines = ["", f"{result.title}: {sizes(result)}", "", *layer_table(result), ""]
    if classes := class_table(result):
        lines += [*classes, ""]
    lines += wrapped(findings(result))
    if transfer := result.transfer:
        groups = (
            "" if transfer.seen_groups is None else f", {counted(transfer.seen_groups, 'group')}"
        )
        lines.append(
            f"Seen in training: {counted(transfer.seen_prompts, 'prompt')}{groups}. "
            f"Unseen: {counted(transfer.n_unseen, 'row')}."
        )
    lines.append(work(result.extraction, len(result.provenance.ranks)))
    if not transfer:
        training = result.training
        done = "at the optimum" if result.settings.probe == "logistic" else "finished"
        lines.append(
            f"Probes: {sum(training.converged)} of {result.n_layers} {done} after "
            f"{counted(training.iterations, 'iteration')}, in {training.seconds:.1f} s"
        )
    return [*lines, f"Saved in {result.folder}", "", *ending(result)]


def work(extraction: ExtractionSummary, ranks: int) -> str:
    speed = extraction.speed() and f"\nSpeed: {extraction.speed()}"
    return (
        f"States: {extraction.computed:,} of {extraction.prompts:,} prompts computed "
        f"({extraction.tokens:,} tokens){f' on {ranks} ranks' if ranks > 1 else ''}, "
        f"in {extraction.seconds:.1f} s{speed}"
    )


def warnings(notices: Sequence[Notice]) -> list[str]:
    return wrapped(f"Warning: {notice.message}" for notice in gravest_first(notices))
