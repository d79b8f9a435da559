"""What a run prints: first the account of its rows, and at the end the table of its layers."""

import sys
import textwrap
from collections.abc import Iterable, Sequence

from cd_lightning.base.errors import Notice
from cd_lightning.base.records import Extraction
from cd_lightning.base.words import counted, shown
from cd_lightning.data.reading import Reading
from cd_lightning.reporting.result import Result
from cd_lightning.reporting.settings import DataSettings

BAR_WIDTH = 20
MOST_LABELS = 12


def show(lines: Iterable[str]) -> None:
    text, encoding = "\n".join(lines), sys.stdout.encoding or "ascii"
    if not "█".encode(encoding, "ignore"):
        text = text.replace("█", "#")
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def wrapped(lines: Iterable[str]) -> list[str]:
    options = {"break_on_hyphens": False, "break_long_words": False}
    return [textwrap.fill(line, 80, subsequent_indent="  ", **options) for line in lines]  # type: ignore[arg-type]


def account(settings: DataSettings, reading: Reading) -> list[str]:
    """Which columns were taken, which label is positive, and what became of every row."""
    roles = ("text", "label", "group", "split")
    columns = [
        f'{role} "{shown(column)}"'
        for role in roles
        if (column := getattr(settings, f"{role}_column")) is not None
    ]
    if settings.text_column is None:
        columns.insert(0, "those of the template")
    lines = [
        f"Rows: {reading.n_used:,} of the {reading.n_rows:,} in {settings.dataset}",
        f"Columns: {', '.join(columns)}",
    ]
    if reading.class_counts:
        pairs = zip(settings.classes[:MOST_LABELS], reading.class_counts, strict=False)
        labels = ", ".join(f'"{shown(name)}" ({count:,})' for name, count in pairs)
        if len(settings.classes) == 2:
            labels += f'. The positive one is "{shown(settings.classes[1])}".'
        elif len(settings.classes) > MOST_LABELS:
            labels += f" and {len(settings.classes) - MOST_LABELS:,} more"
        lines.append(f"Labels: {labels}")
    if reading.left_out:
        lines.append(f"Left out: {'; '.join(map(str, reading.left_out))}")
    return lines + reading.notes


def sizes(result: Result) -> str:
    return f"{counted(result.n_train, 'training row')}, {counted(result.n_test, 'test row')}"


def brief(result: Result) -> str:
    points = [
        f"{name}: layer {point.layer}, accuracy {point.accuracy:.3f}" if point else f"{name}: none"
        for name, point in result.points.named()
    ]
    head = f"{result.title}: {result.n_layers} layers, {sizes(result)}"
    return "\n".join([head, *points, *warnings(result.warnings)])


def summary(result: Result) -> list[str]:
    lines = ["", f"{result.title}: {sizes(result)}", "", *_table(result), ""]
    if absent := [name for name, point in result.points.named() if point is None]:
        lines.append(f"This curve has no {' or '.join(absent)} point.")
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
        lines.append(
            f"Probes: {sum(training.converged)} of {result.n_layers} at the optimum after "
            f"{counted(training.iterations, 'iteration')}, in {training.seconds:.1f} s"
        )
    return [*lines, *warnings(result.warnings), f"Saved in {result.folder}"]


def work(extraction: Extraction, ranks: int) -> str:
    return (
        f"States: {extraction.computed:,} of {extraction.prompts:,} prompts computed "
        f"({extraction.tokens:,} tokens){f' on {ranks} ranks' if ranks > 1 else ''}, "
        f"in {extraction.seconds:.1f} s"
    )


def warnings(notices: Sequence[Notice]) -> list[str]:
    return wrapped(f"Warning: {notice.message}" for notice in notices)


def _table(result: Result) -> list[str]:
    columns: dict[str, Sequence[float | None]] = {"F1": result.f1, "AUC": result.auc}
    if result.is_imbalanced:
        columns["balanced"] = result.balanced_accuracy
    if result.transfer and result.transfer.unseen and result.transfer.n_unseen < result.n_test:
        columns["unseen"] = result.transfer.unseen.accuracy
    columns["accuracy"] = result.accuracy
    chance = 1 / len(result.classes)
    head = "  ".join(f"{name:>5}" for name in ("layer", "depth", *columns))
    lines = [f"{head}  {chance:<{BAR_WIDTH - 1}.2g}1"]
    for layer, accuracy in enumerate(result.accuracy):
        cells = [f"{layer:5}", f"{layer / result.n_layers:5.2f}"]
        for name, values in columns.items():
            cell = "-" if values[layer] is None else f"{values[layer]:.3f}"
            cells.append(cell.rjust(max(5, len(name))))
        bar = "█" * round((accuracy - chance) / (1 - chance) * BAR_WIDTH)
        cells += [bar.ljust(BAR_WIDTH), ", ".join(result.points.at(layer))]
        lines.append("  ".join(cells).rstrip())
    return lines
