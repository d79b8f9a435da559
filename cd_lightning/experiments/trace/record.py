"""A trace's result, and what it is on disk: trace.json and three tables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from cd_lightning.base.files import write_together, writing_to
from cd_lightning.base.records import ExtractionSummary
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import Settings
from cd_lightning.data.row_log import RowReport
from cd_lightning.data.writers import Columns, as_csv
from cd_lightning.experiments.trace.route import Route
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

_FILES = ("trace.csv", "heads.csv", "lens.csv", "trace.png", "trace.pdf", METHODS, CONFIG)
_NO_EFFECT = ("effect", "effect_low", "effect_high")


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
        n_patched: The test rows that have a twin, in `n_units` independent sets.
        twins_are_drawn: Whether twins were drawn at random, for lack of groups with two labels.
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
    twins_are_drawn: bool
    metric: str
    spans: list[TracedSpan]
    extraction: ExtractionSummary
    warnings: list[Notice]
    provenance: Provenance
    route: Route
    sentence: str
    folder: Path | None = field(default=None, compare=False)

    @classmethod
    def read(cls, file: Path) -> Self:
        with reading_stored(file, "trace") as content:
            settings = from_plain(extended(Settings), content["settings"])
            return from_plain(cls, content | {"settings": settings, "folder": file.parent})

    @property
    def has_probes(self) -> bool:
        """False where the prompts recur so often that no probe could be tested on new ones."""
        return self.n_train > 0

    @property
    def gap(self) -> float | None:
        """The mean shift of the log-odds from swapping the whole prompt for its twin."""
        return self.route.gap.values[0]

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
        description = "Probes and patching by span and layer, the lens, and the heads"
        title = f"<strong>{escape(heading(self))}</strong>"
        image = image_html(self.plot(), 760, description)
        return notebook_html(title, [self.sentence], self.warnings, image)

    def span_columns(self) -> Columns:
        """The columns of trace.csv. Those of the effect are empty without the behaviour."""
        blank: Columns = {name: [None] * self.n_layers for name in _NO_EFFECT}
        effects: list[Columns] = [curve_columns(each.curve) for each in self.route.spans]
        parts = []
        for span, effect in zip(self.spans, effects or [blank] * len(self.spans), strict=True):
            place: Columns = {"span": [span.name] * self.n_layers, "layer": range(self.n_layers)}
            parts.append({**place, "score": span.score.values, **effect})
        return {name: [cell for part in parts for cell in part[name]] for name in parts[0]}

    def head_columns(self) -> Columns:
        """The columns of heads.csv."""
        by_head = [curve_columns(each.curve) for each in self.route.heads]
        places = [(layer, head) for layer in range(self.n_layers) for head in range(len(by_head))]
        return {
            "layer": [layer for layer, _ in places],
            "head": [head for _, head in places],
            **{name: [by_head[head][name][at] for at, head in places] for name in _NO_EFFECT},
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
    if present and not (folder / Trace.file).exists():
        raise InputError(f"{folder} has a {present[0]} of no trace. Pass another --output.")
    with writing_to(folder):
        existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise PermissionError(0, "It is no folder that you may write to")


def write_trace(folder: Path, trace: Trace, others: Mapping[str, bytes]) -> None:
    """Writes a trace's files, and some `others`. trace.json comes last."""
    content: dict[str, Any] = {"gap": trace.gap, "sentence": trace.sentence, **vars(trace)}
    del content["folder"]
    files = {
        "trace.csv": as_csv(trace.span_columns()),
        "heads.csv": as_csv(trace.head_columns()),
        "lens.csv": as_csv(trace.lens_columns()),
    }
    if CONFIG not in others:  # That of an earlier trace in this folder would pass for this one's.
        with writing_to(folder):
            (folder / CONFIG).unlink(missing_ok=True)
    write_together(folder, {**files, **others, Trace.file: stored_json("trace", content)})


def _frame(columns: Columns) -> "DataFrame":
    from pandas import DataFrame

    numbers = {name: float for name in columns if name not in ("span", "layer", "head")}
    return DataFrame(columns).astype(numbers)
