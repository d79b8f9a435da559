"""What a run prints: first the account of its rows, and at the end the table of its layers."""

import os
import sys
import textwrap
from collections.abc import Iterable, Sequence

from cd_lightning.analysis.points import ScorePoint
from cd_lightning.analysis.verdict import use_in_words
from cd_lightning.base.records import METRIC_WORDS, ExtractionSummary
from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import RecordedSettings
from cd_lightning.config.wording import aligned, counted, shown
from cd_lightning.data.columns import COLUMN_ROLES
from cd_lightning.data.row_log import RowReport
from cd_lightning.reporting.score_tables import MOST_LABELS, class_table, layer_table
from cd_lightning.runs.record import RunRecord


def show(lines: Iterable[str]) -> None:
    text, encoding = "\n".join(lines), sys.stdout.encoding or "ascii"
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


def point_table(result: RunRecord) -> list[list[str]]:
    """The table of the points, with its header. The paper's are points of accuracy."""
    shares, depth = result.statistics.point_shares, result.concept_depth
    rows = [["point", "layer", "depth", "score", "95% interval", "in resamples"]]
    for name, point in [("concept_depth", depth), *result.named_points()]:
        cells = ["none", "", "", ""]
        if point is not None:
            interval = " to ".join(map(str, point.interval or ()))
            score = point.score if isinstance(point, ScorePoint) else point.accuracy
            cells = [str(point.layer), f"{point.depth:.2f}", f"{score:.3f}", interval]
        share = (shares or {}).get(name, point and point.share)
        rows.append([result.marked(name), *cells, "" if share is None else f"{share:.0%}"])
    for name, used in result.used_points():
        rows.append([name, "none", "", "", "", ""])
        if used and result.causal:
            place = [
                str(used.layer),
                f"{used.depth:.2f}",
                f"{result.causal.effect[used.layer]:.3f}",
            ]
            rows[-1][1:5] = [*place, "{} to {}".format(*used.interval)]
    return rows if shares else [row[:4] for row in rows]


def findings(result: RunRecord) -> list[str]:
    """What the points mean here, the baselines, and what was chosen."""
    baselines, is_regression, lines = result.baselines, result.settings.is_regression, []
    if result.metric != "accuracy" and not is_regression:
        lines.append(f"concept_depth reads {METRIC_WORDS[result.metric]}, and the others accuracy.")
    if result.meaningless:
        lines.append("A point is meaningless if guessing the commonest label gets as far.")
    known = {"training mean" if is_regression else "majority class": baselines.majority}
    known["words alone"] = baselines.text
    scores = ", ".join(f"{name} {each:z.3f}" for name, each in known.items() if each is not None)
    lines += [f"Baselines{' (R²)' * is_regression}: {scores}"] * bool(scores)
    if (causal := result.causal) and causal.gap is not None:
        lines.append(
            f"Without edits, the LLM gives the label's answer on {causal.own_accuracy:.0%} of the "
            f"test rows, and the labels' log-odds lie {causal.gap:.2f} apart."
        )
    if (best := result.training.best_layer) is not None:
        lines.append(f"Cross-validation on the training rows chose layer {best} for `predict`.")
    return lines


def answer(result: RunRecord) -> list[str]:
    """The concept depth, how it moves with the split, and the verdict."""
    word, point = METRIC_WORDS[result.metric], result.concept_depth
    lines = [f"Concept depth: none, since {word} is not significantly above chance at its peak."]
    if point is not None:
        interval = " (95% interval {} to {})".format(*point.interval) if point.interval else ""
        lines = [f"Concept depth: layer {point.layer} of {result.n_layers}{interval}"]
    if repeats := result.repeats:
        layers = ", ".join("none" if each is None else str(each) for each in repeats.concept_depth)
        lines.append(f"On {len(repeats.seeds)} splits, its layer is: {layers}")
    if result.causal and not result.verdict:
        behaves = all(each.code != "no_behaviour" for each in result.warnings)
        lines.append(use_in_words(result.causal, behaves))
    return lines + ([result.verdict.sentence] if result.verdict else [])


def brief(result: RunRecord) -> str:
    head = f"{result.title}: {result.n_layers} layers, {sizes(result)}"
    prose = [*findings(result), *account(result.settings, result.data)]
    body = [*wrapped(answer(result)), *aligned(point_table(result), "<"), *wrapped(prose)]
    return "\n".join([head, *body, *warnings(result.warnings)])


def summary(result: RunRecord) -> list[str]:
    lines = ["", f"{result.title}: {sizes(result)}", "", *layer_table(result), ""]
    if classes := class_table(result):
        lines += [*classes, ""]
    lines += [*aligned(point_table(result), "<"), "", *wrapped(findings(result))]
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
    saved = f"Saved in {result.folder}"
    return [*lines, *warnings(result.warnings), saved, "", *wrapped(answer(result))]


def work(extraction: ExtractionSummary, ranks: int) -> str:
    speed = extraction.speed() and f"\nSpeed: {extraction.speed()}"
    return (
        f"States: {extraction.computed:,} of {extraction.prompts:,} prompts computed "
        f"({extraction.tokens:,} tokens){f' on {ranks} ranks' if ranks > 1 else ''}, "
        f"in {extraction.seconds:.1f} s{speed}"
    )


def warnings(notices: Sequence[Notice]) -> list[str]:
    return wrapped(f"Warning: {notice.message}" for notice in notices)
