"""Everything that a run found."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from cd_lightning.analysis.points import Point, Points
from cd_lightning.analysis.verdict import Verdict
from cd_lightning.base.errors import InputError, Notice
from cd_lightning.base.records import Band, Curves, Extraction, Outcome
from cd_lightning.data.reading import Reading
from cd_lightning.reporting.settings import Provenance, Settings

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from torch import Tensor

    from cd_lightning.reporting.tables import Cell


@dataclass(frozen=True)
class Baselines:
    """Accuracies on the same test rows: of training's commonest label, and of the words alone."""

    majority: float
    text: float | None = None


@dataclass(frozen=True)
class Statistics:
    """All None if they were turned off.

    Attributes:
        chance: The share of the commonest label among the test rows.
        n_units: The groups and single rows that were resampled.
        point_shares: For every point, found or not, the share of resamples that have it.
        control_accuracy: Of the same probes on shuffled labels. `selectivity` is the excess.
    """

    verdict: Verdict | None = None
    chance: float | None = None
    n_units: int | None = None
    point_shares: dict[str, float] | None = None
    accuracy_interval: Band | None = None
    balanced_accuracy_interval: Band | None = None
    f1_interval: Band | None = None
    auc_interval: Band | None = None
    control_accuracy: list[float] | None = None
    selectivity: list[float] | None = None


@dataclass(frozen=True)
class Transfer:
    """How another dataset relates to the probes' training rows, and its unseen rows' scores.

    Attributes:
        seen_prompts: The rows whose prompt or text was in training.
        seen_groups: The groups that were. None if either dataset has no groups.
    """

    trained_on: str
    seen_prompts: int
    seen_groups: int | None
    n_unseen: int
    unseen: Curves | None


@dataclass(frozen=True, repr=False)
class Result:
    """A concept-depth curve and its points. Each list of numbers has one per layer."""

    settings: Settings
    data: Reading
    n_train: int
    n_test: int
    n_truncated: int
    curves: Curves
    points: Points
    baselines: Baselines
    state_scale: list[float]
    extraction: Extraction
    training: Outcome
    warnings: list[Notice]
    provenance: Provenance
    statistics: Statistics = field(default_factory=Statistics)
    transfer: Transfer | None = None
    n_parameters: int | None = None  # Of the LLM's text tower, without any head.
    scored: bytes = b""  # As in test_scores.csv.
    projected: bytes = b""  # As in projection.csv.
    exported: bytes = b""  # The probes, as in probes.safetensors.
    folder: Path | None = field(default=None, compare=False)

    @property
    def n_layers(self) -> int:
        return len(self.accuracy)

    @property
    def classes(self) -> list[str]:
        return self.settings.classes

    @property
    def positive_label(self) -> str | None:
        return self.classes[1] if len(self.classes) == 2 else None

    @property
    def accuracy(self) -> list[float]:
        return self.curves.accuracy

    @property
    def balanced_accuracy(self) -> list[float]:
        return self.curves.balanced_accuracy

    @property
    def f1(self) -> list[float | None]:
        return self.curves.f1

    @property
    def auc(self) -> list[float | None]:
        return self.curves.auc

    @property
    def jump(self) -> Point | None:
        return self.points.jump

    @property
    def converge(self) -> Point | None:
        return self.points.converge

    @property
    def peak(self) -> Point | None:
        return self.points.peak

    @property
    def comprehension(self) -> Point | None:
        return self.points.comprehension

    @property
    def saturation(self) -> Point | None:
        return self.points.saturation

    @property
    def significant_jump(self) -> Point | None:
        return self.points.significant_jump

    @property
    def onset(self) -> Point | None:
        return self.points.onset

    @property
    def verdict(self) -> Verdict | None:
        return self.statistics.verdict

    @property
    def accuracy_interval(self) -> Band | None:
        return self.statistics.accuracy_interval

    @property
    def selectivity(self) -> list[float] | None:
        return self.statistics.selectivity

    @property
    def weight(self) -> "Tensor":
        """[layers, logits, width], for the states as they are. Two labels share one logit."""
        return self._tensor("weight")

    @property
    def bias(self) -> "Tensor":
        """[layers, logits]."""
        return self._tensor("bias")

    @property
    def title(self) -> str:
        source = f" (trained on {short(self.transfer.trained_on)})" if self.transfer else ""
        random = " with random weights" if self.settings.random_weights else ""
        return f"{short(self.settings.llm)}{random} on {short(self.settings.dataset)}{source}"

    @property
    def is_imbalanced(self) -> bool:
        return any(warning.code == "imbalanced" for warning in self.warnings)

    def named_points(self) -> list[tuple[str, Point | None]]:
        """Those that the run has looked for."""
        return self.points.named()[: None if self.settings.statistics else -2]

    def by_layer(self) -> dict[str, list["Cell"]]:
        """The columns of layers.csv."""
        layers = range(self.n_layers)
        unseen = asdict(self.transfer.unseen) if self.transfer and self.transfer.unseen else {}
        extra: dict[str, list[Cell]] = {}
        for name in asdict(self.curves):
            if band := getattr(self.statistics, f"{name}_interval"):
                extra[f"{name}_low"] = [each and each[0] for each in band]
                extra[f"{name}_high"] = [each and each[1] for each in band]
        for name in ("control_accuracy", "selectivity"):
            if values := getattr(self.statistics, name):
                extra[name] = values
        return {
            "layer": list(layers),
            "depth": [layer / self.n_layers for layer in layers],
            **asdict(self.curves),
            **{f"unseen_{name}": values for name, values in unseen.items()},
            **extra,
            "l2": list(self.training.l2),
            "objective": list(self.training.objective),
            "converged": list(self.training.converged),
            "state_scale": list(self.state_scale),
            "points": [" ".join(self.points.at(layer)) for layer in layers],
        }

    def to_dataframe(self) -> "DataFrame":
        """A row per layer, with the columns of layers.csv."""
        from pandas import DataFrame

        return DataFrame(self.by_layer()).astype({"f1": float, "auc": float})

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draws curve.png's picture, on a figure of its own or into `ax`."""
        from cd_lightning.reporting.plot import curve_figure

        return curve_figure(self, ax)

    def __repr__(self) -> str:
        from cd_lightning.reporting.terminal import brief

        return brief(self)

    def _repr_html_(self) -> str:
        from cd_lightning.reporting.notebook import as_html

        return as_html(self)

    def _tensor(self, name: str) -> "Tensor":
        from safetensors import SafetensorError
        from safetensors.torch import load

        if self.settings.probe == "mlp":
            raise InputError(f"An MLP has no single {name}. Its layers are in probes.safetensors.")
        try:
            return load(self.exported)[name]
        except SafetensorError as error:
            raise InputError(
                f"{self.folder} lacks its probes.safetensors, or that is damaged. Run fit again."
            ) from error


def short(name: str) -> str:
    """A name on the Hub stays whole. Of a longer path, a picture shows only the end."""
    path = Path(name)
    return path.name if path.is_absolute() or len(path.parts) > 2 else name
