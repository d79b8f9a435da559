"""A trace's result, and what it is on disk: trace.json and four tables."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from html import escape
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from cd_lightning.base.files import remove_abandoned, write_together, write_whole, writing_to
from cd_lightning.base.records import ExtractionSummary
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import Settings
from cd_lightning.data.row_log import RowReport
from cd_lightning.data.writers import Columns, as_csv
from cd_lightning.experiments.trace.route import Effect, Knockout, Route
from cd_lightning.experiments.trace.summary import ending, heading, trace_methods
from cd_lightning.runs.files import CONFIG, METHODS, new_folder
from cd_lightning.runs.formats import from_plain, reading_stored, stored_json
from cd_lightning.runs.layout import curve_columns
from cd_lightning.runs.record import Provenance, short
from cd_lightning.runs.result import image_html, notebook_html
from cd_lightning.runs.settings import extended
from cd_lightning.stats.curve import Curve

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

Pairing = Literal["groups", "labels", "answers", "random"]
"""How twins were found: within groups, or by pairing off rows of other labels or other answers.

Only traces of format 1 drew them at random.
"""
_TABLES = ("trace.csv", "parts.csv", "heads.csv", "lens.csv")
_FILES = (*_TABLES, "trace.png", "trace.pdf", METHODS, CONFIG)
_UNFINISHED = ".unfinished-trace"  # Marks the files as a trace's, while trace.json is absent.


@dataclass(frozen=True)
class TracedSpan:
    """A span, with its text in an example prompt and in that one's twin, and its probes' scores.

    Attributes:
        ends_prompt: Whether it holds the last token in most rows.
        n_test: The test rows that have tokens in it, on which the probes were scored.
    """

    name: str
    text: str
    twin_text: str
    ends_prompt: bool
    n_test: int
    score: Curve


@dataclass(frozen=True, repr=False)
class Trace:
    """Where a concept can be read, and where the LLM takes it from.

    Each key of trace.json is an attribute, such as `gap`, `sentence` or `warnings`.

    Attributes:
        n_patched: The rows that were patched. The intervals resample `n_units` of their `unit`.
        n_unequal: The pairs that were left out, since their spans differ in length.
        metric: The one that the probes are scored in.
        route: The patches' findings. Its effects are in the order of `spans`.
    """

    file: ClassVar[str] = "trace.json"

    settings: Settings
    data: RowReport
    n_layers: int
    n_train: int
    n_test: int
    n_patched: int
    n_units: int
    pairing: Pairing
    metric: str
    spans: list[TracedSpan]
    extraction: ExtractionSummary
    warnings: list[Notice]
    provenance: Provenance
    route: Route
    sentence: str
    unit: Literal["group", "prompt"] = "group"
    n_unequal: int = 0
    folder: Path | None = field(default=None, compare=False)

    @classmethod
    def read(cls, file: Path) -> Self:
        with reading_stored(file, "trace") as content:
            settings = from_plain(extended(Settings), content["settings"])
            return from_plain(cls, content | {"settings": settings, "folder": file.parent})

    @property
    def has_probes(self) -> bool:
        """False without labels, or where prompts recur so often that no probe could be tested."""
        return self.n_train > 0

    @property
    def gap(self) -> float | None:
        """The mean shift of the log-odds from swapping the whole prompt for its twin."""
        return self.route.gap.values[0]

    @property
    def twins_are_drawn(self) -> bool:
        """Whether rows with labels were paired for lack of groups, and may differ in much else."""
        return self.pairing in ("labels", "random")

    @property
    def knockout(self) -> Knockout | None:
        """What is left of the margin without the named heads. None if no head is named."""
        return self.route.knockout

    @property
    def top_answer_share(self) -> float | None:
        """The share of patched rows whose own answer begins with the LLM's likeliest token."""
        return self.route.top_answer_share

    @property
    def title(self) -> str:
        return f"{short(self.settings.llm)} on {short(self.settings.dataset)}"

    @property
    def methods(self) -> str:
        """What the trace did, as a paragraph for a paper's methods."""
        return trace_methods(self)

    def to_dataframe(self) -> "DataFrame":
        """trace.csv: a row for each span and layer."""
        return _frame(self.span_columns())

    @property
    def parts(self) -> "DataFrame":
        """parts.csv: a row for each span, layer and part, which is `attention` or `mlp`."""
        return _frame(self.part_columns())

    @property
    def heads(self) -> "DataFrame":
        """heads.csv: a row for each attention head."""
        return _frame(self.head_columns())

    @property
    def lens(self) -> "DataFrame":
        """lens.csv: a row for each layer."""
        return _frame(self.lens_columns())

    def plot(self) -> "Figure":
        """Draws the figure of trace.png."""
        from cd_lightning.experiments.trace.figure import trace_picture

        return trace_picture(self).figure

    def __repr__(self) -> str:
        return "\n".join([heading(self), *ending(self)])

    def _repr_html_(self) -> str:
        description = "Probes and patching by span, part and layer, the lens, and the heads"
        title = f"<strong>{escape(heading(self))}</strong>"
        image = image_html(self.plot(), 760, description)
        return notebook_html(title, [self.sentence], self.warnings, image)

    def span_columns(self) -> Columns:
        """The columns of trace.csv. Those of the effect are empty without the behaviour."""
        effects = self.route.spans
        cells = list(product(range(len(self.spans)), range(self.n_layers)))
        return {
            "span": [self.spans[span].name for span, _ in cells],
            "layer": [layer for _, layer in cells],
            "score": [self.spans[span].score.values[layer] for span, layer in cells],
            **_effect_columns([(effects[span] if effects else None, at) for span, at in cells]),
        }

    def part_columns(self) -> Columns:
        """The columns of parts.csv."""
        parts = self.route.parts
        cells = list(product(range(len(self.spans)), range(self.n_layers), parts))
        return {
            "span": [self.spans[span].name for span, _, _ in cells],
            "layer": [layer for _, layer, _ in cells],
            "part": [part for _, _, part in cells],
            **_effect_columns([(parts[part][span], layer) for span, layer, part in cells]),
        }

    def head_columns(self) -> Columns:
        """The columns of heads.csv."""
        heads = self.route.heads
        cells = list(product(range(self.n_layers), range(len(heads))))
        return {
            "layer": [layer for layer, _ in cells],
            "head": [head for _, head in cells],
            **_effect_columns([(heads[head], layer) for layer, head in cells]),
        }

    def lens_columns(self) -> Columns:
        """The columns of lens.csv."""
        return {"layer": range(self.n_layers), **curve_columns(self.route.lens)}


@contextmanager
def trace_folder(
    output: str | os.PathLike[str] | None, root: str | os.PathLike[str] | None
) -> Iterator[Path | None]:
    """The `output`, or else a new folder in the lightning_logs of `root`, or else none.

    A new folder is removed again if nothing is written to it.
    """
    if output is not None or root is None:
        yield None if output is None else Path(output).expanduser()
        return
    folder = new_folder(Path(root).expanduser() / "lightning_logs")
    try:
        yield folder
    finally:
        with suppress(OSError):  # It is not empty.
            folder.rmdir()


def check_trace_folder(folder: Path) -> None:
    """Refuses a folder that cannot be written, or where files of no trace would be replaced."""
    present = [name for name in _FILES if (folder / name).exists()]
    is_a_traces = any((folder / name).exists() for name in (Trace.file, _UNFINISHED))
    if present and not is_a_traces:
        raise InputError(f"{folder} has a {present[0]} of no trace. Pass another --output.")
    with writing_to(folder):
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise PermissionError(0, "It is no folder that you may write to")


def write_trace(folder: Path, trace: Trace, others: Mapping[str, bytes]) -> None:
    """Writes a trace's files, and some `others`. trace.json comes last."""
    headline = ("gap", "sentence", "top_answer_share", "knockout", "twins_are_drawn")
    content: dict[str, Any] = {name: getattr(trace, name) for name in headline} | vars(trace)
    del content["folder"]
    tables = trace.span_columns(), trace.part_columns(), trace.head_columns(), trace.lens_columns()
    files = dict(zip(_TABLES, map(as_csv, tables), strict=True))
    with writing_to(folder):
        write_whole(folder / _UNFINISHED, b"", durable=True)
        if CONFIG not in others:  # That of an earlier trace here would pass for this one's.
            (folder / CONFIG).unlink(missing_ok=True)
        write_together(folder, {**files, **others, Trace.file: stored_json("trace", content)})
        (folder / _UNFINISHED).unlink()
    remove_abandoned(folder)


def _effect_columns(cells: Sequence[tuple[Effect | None, int]]) -> Columns:
    """The values and the intervals' ends of some effects, each at one layer."""
    rows = [effect.curve.with_ends(layer) if effect else (None,) * 3 for effect, layer in cells]
    names = ("effect", "effect_low", "effect_high")
    return {name: [row[at] for row in rows] for at, name in enumerate(names)}


def _frame(columns: Columns) -> "DataFrame":
    from pandas import DataFrame

    numbers = {name: float for name in columns if name not in ("span", "layer", "part", "head")}
    return DataFrame(columns).astype(numbers)
