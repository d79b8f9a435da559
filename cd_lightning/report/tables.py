"""A report's tables of runs, and any table as CSV, Markdown, LaTeX and plain text."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from string import ascii_letters

from cd_lightning.config.wording import aligned, shown
from cd_lightning.data.writers import Cell, as_csv
from cd_lightning.report.latex import as_latex
from cd_lightning.report.study import Named, Run, Study, caveats_of, score_words
from cd_lightning.runs.record import part_kinds
from cd_lightning.stats.metrics import METRICS

MOST_CLASSES = 50
CAVEATS = "caveats"
DEFINITION = (
    "the first layer, counted from 0, at which the probes' score, smoothed so that it never falls, "
    "is halfway from chance to its peak"
)
_VERDICTS = (
    "The verdict is early if the concept depth is in the first quarter of the layers, and else "
    "sudden or gradual by the steepness of the rise. It is lexical if a bag of words does as well, "
    "and hard or undecided if the peak is low."
)
_POINTS = ("jump", "significant_jump", "comprehension", "saturation", "converge")
_OPTIONAL = ("mean of", "other settings")  # Columns that are left out where they are empty.
Row = dict[str, Cell]
"""A row's cells by their headings."""


@dataclass(frozen=True)
class Table:
    """A table, and the `name` of its files. The CSV has every column and every digit.

    Attributes:
        n_keys: The first so many columns say what a row is of.
        caveats: The labels that its cells have.
        only_in_csv: The columns that are meant for programs.
    """

    name: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    n_keys: int = 1
    caveats: Sequence[str] = ()
    only_in_csv: Sequence[str] = ()

    @property
    def columns(self) -> dict[str, list[Cell]]:
        columns = {name: [row[at] for row in self.rows] for at, name in enumerate(self.header)}
        assert len(columns) == len(self.header), "two columns have one name"
        return columns

    @property
    def sides(self) -> str:
        """The alignment of each column: "<" for text, and ">" for numbers."""
        columns = self.columns.values()
        return "".join("<" if any(isinstance(c, str) for c in each) else ">" for each in columns)

    def cells(self, escape: Callable[[str], str] = str) -> list[list[str]]:
        """The header and the rows, as text."""
        rows = ([_formatted(cell, escape) for cell in row] for row in self.rows)
        return [list(map(escape, self.header)), *rows]

    def with_caveats(self, sources: Sequence[Sequence[Named]]) -> "Table":
        """The table with a last column of caveats. `sources` has the results behind each row."""
        labels = caveats_of(each for own in sources for each in own)
        rows = []
        for row, own in zip(self.rows, sources, strict=True):
            rows.append([*row, ", ".join(sorted(caveats_of(own), key=labels.index)) or None])
        return replace(self, header=[*self.header, CAVEATS], rows=rows, caveats=labels)

    def for_reading(self) -> "Table":
        """The table as a page or a paper shows it.

        An interval stands beside its value, and a letter for a caveat. Empty columns are left
        out, and the caption says what all rows have in common.
        """
        keys = [*self.header[: self.n_keys], CAVEATS]
        columns = {}
        shared = []
        for name, cells in _with_intervals(self.columns).items():
            texts = {_formatted(cell) for cell in cells}
            if texts <= {""} or name in self.only_in_csv:
                continue
            if len(texts) == 1 and (name in keys or len(cells) > 1):
                shared.append(f"{name}: {texts.pop()}")
            else:
                columns[name] = cells
        letters = dict(zip(self.caveats, ascii_letters, strict=False))
        rows = []
        header = sorted(columns, key=lambda name: name not in keys)
        for row in zip(*map(columns.get, header), strict=True):
            rows.append([_abbreviated(cell, letters) for cell in row])
        caption = self.caption + (f" In every row, {'; '.join(shared)}." if shared else "")
        if letters and (CAVEATS in columns or CAVEATS not in self.header):
            legend = "; ".join(f"({letter}) {label}" for label, letter in letters.items())
            caption += f" Caveats: {legend}."
        n_keys = sum(name in keys for name in header)
        return Table(self.name, caption, header, rows, n_keys)

    def as_text(self) -> list[str]:
        return aligned(self.cells(lambda text: shown(text, 60)), self.sides)

    def files(self) -> dict[str, bytes]:
        read = self.for_reading()
        latex = as_latex(self.name, read.caption, read.cells(), read.sides, read.n_keys)
        return {
            f"{self.name}.csv": as_csv(self.columns),
            f"{self.name}.md": read._markdown().encode(errors="replace"),
            f"{self.name}.tex": latex.encode(errors="replace"),
        }

    def _markdown(self) -> str:
        header, *rows = self.cells(_for_markdown)
        rule = [{"<": ":--", ">": "--:"}[side] for side in self.sides]
        lines = (f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        return "\n".join([_for_markdown(self.caption), "", *lines, ""])


def _with_intervals(columns: dict[str, list[Cell]]) -> dict[str, list[Cell]]:
    """Joins a value to the columns after it that hold its interval's ends, or its p."""
    joined: dict[str, list[Cell]] = {}
    for name, cells in columns.items():
        kind = "p" if name.startswith("p (") else name.rpartition(" ")[2]
        form = {"low": "{} ({}", "high": "{} to {})", "p": "{} (p = {})"}.get(kind)
        if form is None or not any(isinstance(cell, int | float) for cell in cells):
            joined[name] = cells
            continue
        last = next(reversed(joined))
        joined[last] = [
            value if end is None else form.format(_formatted(value), _formatted(end))
            for value, end in zip(joined[last], cells, strict=True)
        ]
    return joined


def _abbreviated(cell: Cell, letters: dict[str, str]) -> Cell:
    for label, letter in letters.items():
        cell = cell.replace(label, letter) if isinstance(cell, str) else cell
    return cell


def _formatted(cell: Cell, escape: Callable[[str], str] = str) -> str:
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
        f"Each run's concept depth: {DEFINITION}, with its 95% interval. Depth is that layer over "
        "the number of layers, score is the probes' score there, and peak their highest score. "
        "Then come the layer where the curve's rise ends, and the first that beats a bag of words. "
        + _VERDICTS
    )
    table = table_of_runs("depths", caption, study.runs, _depth_rows)
    return replace(table, only_in_csv=["warning"])


def _depth_rows(run: Run) -> Iterator[Row]:
    rise = run.result.rise if run.result else None
    beats = run.result.beats["text"] if run.result else None
    codes = (each.code for each in run.warnings if each.is_grave)
    yield {
        "layers": run.n_layers,
        **_concept_depth(run),
        "peak": run.value_of("peak", None),
        "rise ends": rise.end if rise else None,
        "beats words": beats.layer if beats else None,
        "metric": METRICS[run.metric].words,
        "mean of": mean_of(run),
        "verdict": run.verdict,
        "warning": next(filter(None, codes), None),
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
        "Each target of a regression alone: the layer of its concept depth, and its highest score "
        "(peak), with 95% intervals. The other tables have the mean over the targets."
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
        "Each run's highest score (peak), and the points of Jin et al. 2025 on its accuracy curve, "
        "as depths (layer over number of layers). Jump: the first 10% gain in a layer. "
        "Comprehension: the first accuracy of 0.7, for two labels. Saturation: the first within 3% "
        "of the highest. Converge: the last change of under 3%. A point is meaningless if always "
        "guessing the commonest label reaches it. " + _VERDICTS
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
        "peak depth": run.depths[curve.peak],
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

    If any run has settings that its variant's name does not give, a further column has them.
    """
    rows = []
    sources = []
    for run in runs:
        names: Row = {"dataset": run.dataset, "model": run.model, "variant": run.variant}
        settings = ", ".join([*run.of_dataset, *run.departures_beyond(run.variant)])
        for row in rows_of(run):
            rows.append(names | row | {"other settings": settings or None})
            sources.append([run])
    unused = [heading for heading in _OPTIONAL if not any(row.get(heading) for row in rows)]
    header = [heading for heading in (rows[0] if rows else ()) if heading not in unused]
    cells = [[row[heading] for heading in header] for row in rows]
    return Table(name, caption, header, cells, n_keys=3 + n_own_keys).with_caveats(sources)
