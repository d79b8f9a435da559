"""A report's tables of runs, and any table as CSV, Markdown, LaTeX and plain text."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from cd_lightning.config.wording import aligned, shown
from cd_lightning.data.writers import Cell, as_csv
from cd_lightning.report.latex import as_latex
from cd_lightning.report.study import Run, Study, score_words
from cd_lightning.runs.record import part_kinds
from cd_lightning.runs.severity import grave
from cd_lightning.stats.metrics import METRICS

MOST_CLASSES = 50
_POINTS = ("jump", "significant_jump", "comprehension", "saturation", "converge")
_OPTIONAL = ("mean of", "other settings")  # Columns that are left out where they are empty.
Row = dict[str, Cell]
"""A row's cells by their headings."""


@dataclass(frozen=True)
class Table:
    """A table, and the `name` of its files. The CSV has every digit, and the others three.

    The first `n_keys` columns say what a row is of.
    """

    name: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    n_keys: int = 1

    @property
    def columns(self) -> list[list[Cell]]:
        return [[row[at] for row in self.rows] for at in range(len(self.header))]

    @property
    def sides(self) -> str:
        """The alignment of each column: "<" for text, and ">" for numbers."""
        return "".join(
            "<" if any(isinstance(c, str) for c in each) else ">" for each in self.columns
        )

    def cells(self, escape: Callable[[str], str] = str) -> list[list[str]]:
        """The header and the rows, as text."""
        rows = ([_formatted(cell, escape) for cell in row] for row in self.rows)
        return [list(map(escape, self.header)), *rows]

    def as_text(self) -> list[str]:
        return aligned(self.cells(lambda text: shown(text, 60)), self.sides)

    def files(self) -> dict[str, bytes]:
        columns = dict(zip(self.header, self.columns, strict=True))
        assert len(columns) == len(self.header), "two columns have one name"
        latex = as_latex(self.name, self.caption, self.cells(), self.sides, self.n_keys)
        return {
            f"{self.name}.csv": as_csv(columns),
            f"{self.name}.md": self._markdown().encode(errors="replace"),
            f"{self.name}.tex": latex.encode(errors="replace"),
        }

    def _markdown(self) -> str:
        header, *rows = self.cells(_for_markdown)
        rule = [{"<": ":--", ">": "--:"}[side] for side in self.sides]
        lines = (f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        return "\n".join([_for_markdown(self.caption), "", *lines, ""])


def _formatted(cell: Cell, escape: Callable[[str], str]) -> str:
    if isinstance(cell, str):
        return escape(cell)
    if cell is None:
        return ""
    return f"{cell:z.3f}" if isinstance(cell, float) else f"{cell:,}"


def _for_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", shown(text, len(text)))


def run_tables(study: Study) -> list[Table]:
    """The tables with rows for each run. Some may be empty."""
    of_parts = [_part_table(study, kind.key, *kind.table) for kind in part_kinds() if kind.table]
    return [
        _depths_table(study),
        *of_parts,
        _targets_table(study),
        _classes_table(study),
        _points_table(study),
    ]


def _part_table(study: Study, key: str, name: str, caption: str) -> Table:
    def rows(run: Run) -> Iterator[Row]:
        return (part.table_row(result) for part, result in run.parts if part.key == key)

    return table_of_runs(name, caption, study.runs, rows)


def _depths_table(study: Study) -> Table:
    caption = (
        "The concept depth: the first layer at which the curve, with its bumps levelled, is "
        "halfway from chance to the peak, and the ends of its 95% interval. It is empty where the "
        "peak may be mere chance. Then come the layer where the rise ends, the first that beats "
        "a bag of words, and the gravest warning that bears on the numbers."
    )
    return table_of_runs("depths", caption, study.runs, _depth_rows)


def _depth_rows(run: Run) -> Iterator[Row]:
    rise = run.result.rise if run.result else None
    beats = run.result.beats["text"] if run.result else None
    unsafe = (each.code for each in grave(run.warnings))
    yield {
        "layers": run.n_layers,
        **_concept_depth(run),
        "peak": run.value_of("peak", None),
        "rise ends": rise.end if rise else None,
        "beats words": beats.layer if beats else None,
        "metric": METRICS[run.metric].words,
        "mean of": mean_of(run),
        "verdict": run.verdict,
        "warning": next(unsafe, None),
    }


def mean_of(run: Run) -> str | None:
    return f"{run.n_targets} targets" if run.n_targets > 1 else None


def _concept_depth(run: Run) -> Row:
    point = run.concept_depth
    if point is None:
        return dict.fromkeys(("layer", "low", "high", "depth", "score"))
    low, high = point.interval or (None, None)
    return {
        "layer": point.layer,
        "low": low,
        "high": high,
        "depth": point.depth,
        "score": point.score,
    }


def _targets_table(study: Study) -> Table:
    caption = (
        "Each target of a regression alone: its concept depth and its peak, each with the ends of "
        "its 95% interval. The other tables have the mean over the targets."
    )
    return table_of_runs("targets", caption, study.runs, _target_rows, n_own_keys=1)


def _target_rows(run: Run) -> Iterator[Row]:
    for own in run.by_target(most=None):
        peak, interval = own.measure("peak") or (None, None)
        low, high = interval or (None, None)
        yield {
            "target": own.target,
            "metric": own.score_words,
            **_concept_depth(own),
            "peak layer": own.curve.peak,
            "peak": peak,
            "peak low": low,
            "peak high": high,
        }


def _points_table(study: Study) -> Table:
    runs = [run for run in study.runs if "accuracy" in run.metrics]
    peak_heading = f"peak {score_words(runs)}"
    caption = (
        "Each run's peak in its own metric, beside a bag of words, and the depth of that peak. "
        "Then the paper's points, which are of accuracy, as depths. An empty cell is a point that "
        "the curve lacks. One is meaningless if guessing the commonest label gets as far."
    )
    return table_of_runs("points", caption, runs, lambda run: _point_rows(run, peak_heading))


def _point_rows(run: Run, peak_heading: str) -> Iterator[Row]:
    curve = run.curve
    if curve.peak is None:
        return
    result = run.result
    row: Row = {
        "layers": run.n_layers,
        "test rows": result.n_test if result else None,
        "verdict": run.verdict,
        "metric": run.score_words,
        "bag of words": result.baselines.text_score if result else None,
        peak_heading: float(curve.array[curve.peak]),
        "peak": run.depths[curve.peak],
    }
    for name in _POINTS:
        point = getattr(run.points, name)
        row[name.replace("_", " ")] = point.depth if point else None
    yield row | {"meaningless": " ".join(result.meaningless if result else []) or None}


def _classes_table(study: Study) -> Table:
    caption = (
        "Each class's scores at the layer of the concept depth, or else of the peak, for up to "
        f"{MOST_CLASSES} classes a run."
    )
    return table_of_runs("classes", caption, study.runs, _class_rows, n_own_keys=2)


def _class_rows(run: Run) -> Iterator[Row]:
    if run.result is None:
        return
    scores = run.result.by_class
    layer = scores.confusion_layer
    matrix = scores.confusion_matrix
    if layer is None or not (matrix and scores.precision and scores.recall):
        return
    names = run.source.classes
    for at, name in enumerate(names[:MOST_CLASSES]):
        errors = [0 if other == at else count for other, count in enumerate(matrix[at])]
        yield {
            "layer": layer,
            "class": name,
            "test rows": sum(matrix[at]),
            "precision": scores.precision[layer][at],
            "recall": scores.recall[layer][at],
            "most often taken for": names[errors.index(max(errors))] if any(errors) else None,
        }


def table_of_runs(
    name: str,
    caption: str,
    runs: Iterable[Run],
    rows_of: Callable[[Run], Iterable[Row]],
    n_own_keys: int = 0,
) -> Table:
    """A table in which each of a run's rows starts with the run's names.

    If any run has settings that its variant's name does not give, a last column has them.
    """
    rows = []
    for run in runs:
        names: Row = {"dataset": run.dataset, "model": run.model, "variant": run.variant}
        settings = ", ".join([*run.of_dataset, *run.departures_beyond(run.variant)])
        rows += [names | row | {"other settings": settings or None} for row in rows_of(run)]
    unused = [heading for heading in _OPTIONAL if not any(row.get(heading) for row in rows)]
    header = [heading for heading in (rows[0] if rows else ()) if heading not in unused]
    cells = [[row[heading] for heading in header] for row in rows]
    return Table(name, caption, header, cells, n_keys=3 + n_own_keys)
