"""A part of a run's record: what one feature has found, and how that is stored and told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from cd_lightning.config.settings import RecordedSettings
from cd_lightning.config.wording import capitalized, shown
from cd_lightning.data.writers import Cell
from cd_lightning.stats.points import Place

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from cd_lightning.base.style import Picture
    from cd_lightning.runs.assessment import Evidence
    from cd_lightning.runs.record import RunRecord


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """A score for each row that the probes are tested against, beside the bag of words.

    Attributes:
        name: Its key under `baselines` in results.json, which also has `beats_<name>`.
        words: Its name in a sentence. `method` is its name in methods.txt.
        heading: Its name in a list of scores. `label` is its name beside its line in a figure.
        in_caveat: Its name after "not significantly above", if that is not `words`.
        bar: Its name on the bar that marks the first layer to beat it. Without one, it has no bar.
        is_in_metric: Whether the test is in the run's metric, and not in the one that ranks.
        is_always_told: Whether the answer names it even where it is beaten by the concept depth.
        is_stressed: Whether its line is red.
    """

    name: str
    words: str
    method: str
    heading: str
    label: str
    bar: str = ""
    in_caveat: str = ""
    dashes: tuple[float, ...] = (5, 1.2, 1, 1.2)
    is_in_metric: bool = False
    is_always_told: bool = True
    is_stressed: bool = False


def column_baseline(settings: RecordedSettings) -> Baseline:
    """The baseline of `--data.baseline_column`."""
    column = str(settings.baseline_column)
    return Baseline(
        name="column",
        words=f'"{shown(column)}"',
        method=f'the column "{column}"',
        heading=f'"{shown(column)}"',
        label=f'"{shown(column, 10)}"',
        bar="your score",
        is_in_metric=True,
    )


@dataclass(frozen=True, kw_only=True)
class OwnLabels:
    """Labels that a part has made for each LLM, in place of the dataset's.

    Attributes:
        name: What a report adds to the dataset's name, beside a run on the dataset's labels.
        words: What they are, in words that can follow "Labels:".
        settings: By name, those that decide the labels.
    """

    name: str
    words: str
    settings: Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class SectionText:
    """The words of a section in a report.

    Attributes:
        name: The name of its figure's files. Several sections of one name are numbered.
        kind: The heading under which the page has all such sections.
        introduction: What the experiment does, for a reader who does not know it.
        remarks: What else to say after the sentence.
        note: What to add to the caption of a run's figure.
    """

    name: str
    kind: str
    sentence: str
    introduction: str = ""
    remarks: Sequence[str] = ()
    note: str = ""


class Part:
    """The base of a frozen dataclass that holds what a feature has found in a run.

    A subclass needs a `key` and `added_to`. It overrides the other methods where it has something
    to say. Its fields and its curves are stored under its key, which is null in other runs.

    Attributes:
        key: Its key in results.json, and its attribute of a `Result`.
        title: The title of its section in a report. By default its key.
        table: The name and the caption of a report's table, which has each run's `table_row`.
        curves: The names of its curves in `RunRecord.curves`, each with any name for its line in
            a figure. They also go to layers.csv and TensorBoard.
        baselines: Those that it tests the probes against.
        files: The names of its files in `RunRecord.files`.
        explains_labels: Whether its `methods` say where the labels come from, and so stand early.
        picture_name: The name of its own `picture`, if it has one.
    """

    key: ClassVar[str]
    title: ClassVar[str] = ""
    table: ClassVar[tuple[str, str] | None] = None
    curves: ClassVar[Mapping[str, str]] = {}
    baselines: ClassVar[Sequence[Baseline]] = ()
    files: ClassVar[Sequence[str]] = ()
    explains_labels: ClassVar[bool] = False
    picture_name: ClassVar[str] = ""

    @classmethod
    def added_to(cls, run: "RunRecord", evidence: "Evidence") -> "RunRecord":
        """The record with this part, if the run calls for it: see `RunRecord.with_part`.

        All ranks call it together, at the end of `fit` and of `test`.
        """
        raise NotImplementedError

    @property
    def shows_curves(self) -> bool:
        """False keeps its curves out of tables and figures, as when they are only noise."""
        return bool(self.curves)

    def points(self) -> Mapping[str, Place | None]:
        """The layers that it has looked for, by name."""
        return {}

    def opening(self) -> str:
        """A clause with which the run's answer begins, before the concept depth."""
        return ""

    def sentence(self, run: "RunRecord") -> str:
        """The one sentence that it adds to the run's answer."""
        return ""

    def lines(self, run: "RunRecord") -> list[str]:
        """What it adds to the findings that a run prints."""
        return []

    def brief(self, run: "RunRecord") -> list[str]:
        """What it adds to a summary of the run in one line, such as "55% right"."""
        return []

    def methods(self, run: "RunRecord") -> str:
        """What it adds to methods.txt."""
        return ""

    def title_words(self, run: "RunRecord") -> list[str]:
        """What it adds to the title of the run's figures."""
        return []

    def draw(self, axes: "Axes", run: "RunRecord") -> None:
        """Draws its panel of curve.png, if it shows curves. By default that has the first one."""
        from cd_lightning.base.style import RED  # Slow to import.
        from cd_lightning.runs.figure import draw_curve

        name, heading = next(iter(self.curves.items()))
        draw_curve(axes, run.curves[name], RED, heading)
        axes.set_ylabel(capitalized(heading))

    def caption(self, run: "RunRecord") -> str:
        """What its panel shows, in words that can follow "Below:"."""
        return f"{next(iter(self.curves.values()))} by layer"

    def picture(self, run: "RunRecord", name: str, title: str) -> "Picture":
        """A figure of its own, which the run's folder and its section in a report get."""
        raise NotImplementedError

    def section(self, run: "RunRecord") -> SectionText | None:
        """The words of its section in a report, which also has a figure and the warnings."""
        if not (sentence := self.sentence(run)):
            return None
        kind = self.title or capitalized(self.key.replace("_", " "))
        return SectionText(name=self.key, kind=kind, sentence=sentence)

    def remark(self, run: "RunRecord") -> str:
        """What it adds to the run's cell in a report's overview."""
        return ""

    def table_row(self, run: "RunRecord") -> dict[str, Cell]:
        """The run's cells in its `table`, by their headings."""
        return {}

    def own_labels(self, run: "RunRecord") -> OwnLabels | None:
        """What the labels are, if it has replaced those of the dataset."""
        return None
