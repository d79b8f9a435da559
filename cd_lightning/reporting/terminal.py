"""What a run prints: first the account of its rows, and at the end the table of its layers."""

import os
import sys
import textwrap
from collections.abc import Iterable, Sequence

from cd_lightning.base.records import ExtractionSummary
from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import RecordedSettings
from cd_lightning.config.wording import aligned, counted, shown
from cd_lightning.data.columns import COLUMN_ROLES
from cd_lightning.data.row_log import RowReport
from cd_lightning.runs.record import RunRecord

BAR_WIDTH = 16
MOST_LABELS = 12


def show(lines: Iterable[str]) -> None:
    text, encoding = "\n".join(lines), sys.stdout.encoding or "ascii"
    if not "█".encode(encoding, "ignore"):
        text = text.replace("█", "#")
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
        if (column := getattr(settings, f"{role}_column")) is not None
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
    """The table of the points, with its header."""
    shares = result.statistics.point_shares
    rows = [["point", "layer", "depth", "accuracy", "95% interval", "in resamples"]]
    for name, point in result.named_points():
        cells = ["none", "", "", ""]
        if point is not None:
            interval = " to ".join(map(str, point.interval or ()))
            cells = [str(point.layer), f"{point.depth:.2f}", f"{point.accuracy:.3f}", interval]
        rows.append([name, *cells, f"{shares[name]:.0%}" if shares else ""])
    return rows if shares else [row[:4] for row in rows]


def findings(result: RunRecord) -> list[str]:
    """The baselines, what was chosen, and the verdict."""
    text = result.baselines.text
    words = "" if text is None else f", words alone {text:.3f}"
    lines = [f"Baselines: majority class {result.baselines.majority:.3f}{words}"]
    if (best := result.training.best_layer) is not None:
        lines.append(f"Cross-validation on the training rows chose layer {best} for `predict`.")
    return lines + ([result.verdict.sentence] if result.verdict else [])


def brief(result: RunRecord) -> str:
    head = f"{result.title}: {result.n_layers} layers, {sizes(result)}"
    prose = [*findings(result), *account(result.settings, result.data)]
    body = [*aligned(point_table(result), "<"), *wrapped(prose)]
    return "\n".join([head, *body, *warnings(result.warnings)])


def summary(result: RunRecord) -> list[str]:
    lines = ["", f"{result.title}: {sizes(result)}", "", *_table(result), ""]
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
    return [*lines, *warnings(result.warnings), f"Saved in {result.folder}"]


def work(extraction: ExtractionSummary, ranks: int) -> str:
    return (
        f"States: {extraction.computed:,} of {extraction.prompts:,} prompts computed "
        f"({extraction.tokens:,} tokens){f' on {ranks} ranks' if ranks > 1 else ''}, "
        f"in {extraction.seconds:.1f} s"
    )


def warnings(notices: Sequence[Notice]) -> list[str]:
    return wrapped(f"Warning: {notice.message}" for notice in notices)


def _table(result: RunRecord) -> list[str]:
    scores: dict[str, Sequence[float | None]] = {"F1": result.f1, "AUC": result.auc}
    if control := result.statistics.control_accuracy:
        scores["control"] = control
    if result.is_imbalanced:
        scores["balanced"] = result.balanced_accuracy
    if result.transfer and result.transfer.unseen and result.transfer.n_unseen < result.n_test:
        scores["unseen"] = result.transfer.unseen.accuracy
    layers = range(result.n_layers)
    columns = {
        "layer": list(map(str, layers)),
        "depth": [f"{layer / result.n_layers:.2f}" for layer in layers],
        **{
            name: ["-" if each is None else f"{each:.3f}" for each in values]
            for name, values in (scores | {"accuracy": result.accuracy}).items()
        },
    }
    if band := result.accuracy_interval:
        columns["95%"] = ["-".join(f"{end:.2f}" for end in each or ()) for each in band]
    if len(result.settings.penalties) > 1:
        columns["l2"] = [f"{each:g}" for each in result.training.l2]
    head, *rows = aligned([list(columns), *map(list, zip(*columns.values(), strict=True))])
    chance = 1 / len(result.classes)
    lines = [f"{head}  {chance:<{BAR_WIDTH - 1}.2g}1"]
    for layer, row in enumerate(rows):
        bar = "█" * round((result.accuracy[layer] - chance) / (1 - chance) * BAR_WIDTH)
        lines.append(f"{row}  {bar:<{BAR_WIDTH}}  {', '.join(result.points.at(layer))}".rstrip())
    return lines
