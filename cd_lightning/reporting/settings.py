"""What decided a run, and where it was made."""

import platform
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from cd_lightning.probes.options import ProbeSettings

_LIBRARIES = (
    "torch",
    "transformers",
    "tokenizers",
    "lightning",
    "torchmetrics",
    "bitsandbytes",
    "scikit-learn",
)


@dataclass(frozen=True)
class DataSettings:
    """The `--data.*` flags as resolved. `revision` is the commit that the Hub served."""

    llm: str
    revision: str | None
    dataset: str
    subset: str | None
    text_column: str | None
    label_column: str | None
    group_column: str | None
    split_column: str | None
    classes: list[str]
    template: str
    noise: bool
    chat_template: bool
    max_tokens: int | None
    site: str
    pooling: str
    dtype: str
    quantization: str | None
    random_weights: bool
    limit: int | None
    test_size: float
    folds: int | None
    seed: int


@dataclass(frozen=True)
class Settings(ProbeSettings, DataSettings):
    """With the `--model.*` flags, as one flat record."""


@dataclass(frozen=True)
class Fingerprints:
    weights: str
    tokenizer: str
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
class Provenance:
    versions: dict[str, str]
    ranks: list[Rank]
    fingerprints: Fingerprints


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        try:
            versions[library] = version(library)
        except PackageNotFoundError:
            continue
    return versions
