"""Everything that a run found, and its form in results.json."""

import math
import platform
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

from cd_lightning.analysis.points import Points
from cd_lightning.base.errors import Notice

if TYPE_CHECKING:
    from cd_lightning.llm.supply import Extraction
    from cd_lightning.probes.training import Outcome

FORMAT = 1
_LIBRARIES = ("torch", "transformers", "tokenizers", "lightning", "torchmetrics", "bitsandbytes")


@dataclass(frozen=True)
class Settings:
    """The data's settings as resolved. `revision` is the commit that the Hub served."""

    llm: str
    revision: str | None
    dataset: str
    classes: list[str]
    template: str
    chat_template: bool
    max_tokens: int | None
    site: str
    pooling: str
    dtype: str
    quantization: str | None
    limit: int | None
    test_size: float
    group_column: str | None
    seed: int


@dataclass(frozen=True)
class Fingerprints:
    weights: str
    data: str
    split: str
    prompts: str


@dataclass(frozen=True)
class Rank:
    """One process's device, the prompts that it computed, and its rows."""

    device: str
    computed: int
    n_train: int
    n_test: int


@dataclass(frozen=True)
class Result:
    """Each list of numbers has one per layer."""

    settings: Settings
    l2: float
    optimizer: str
    n_train: int
    n_test: int
    n_truncated: int
    accuracy: list[float]
    f1: list[float | None]
    auc: list[float | None]
    points: Points
    state_scale: list[float]
    extraction: "Extraction"
    training: "Outcome"
    notices: list[Notice]
    fingerprints: Fingerprints
    versions: dict[str, str]
    ranks: list[Rank]

    @property
    def n_layers(self) -> int:
        return len(self.accuracy)

    @property
    def title(self) -> str:
        return f"{self.settings.llm} on {self.settings.dataset}"

    def metrics(self) -> dict[str, list[float | None]]:
        return {"accuracy": list(self.accuracy), "f1": self.f1, "auc": self.auc}

    def all_settings(self) -> dict[str, object]:
        return {**asdict(self.settings), "l2": self.l2, "optimizer": self.optimizer}

    def to_json(self) -> object:
        return _without_nan(
            {
                "format": FORMAT,
                "llm": self.settings.llm,
                "dataset": self.settings.dataset,
                "n_layers": self.n_layers,
                "n_train": self.n_train,
                "n_test": self.n_test,
                "n_truncated": self.n_truncated,
                **asdict(self.points),
                **self.metrics(),
                "classes": self.settings.classes,
                "positive_label": self.settings.classes[1],
                "state_scale": self.state_scale,
                "extraction": asdict(self.extraction),
                "training": asdict(self.training),
                "settings": self.all_settings(),
                "warnings": [asdict(notice) for notice in self.notices],
                "provenance": {
                    "versions": self.versions,
                    "ranks": [asdict(rank) for rank in self.ranks],
                    "fingerprints": asdict(self.fingerprints),
                },
            }
        )


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            continue
    return versions


def _without_nan(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
