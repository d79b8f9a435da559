"""What a checkpoint says of its run, and where a run's checkpoint is."""

import os
import shlex
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import xxhash

from cd_lightning.base.records import TrainingSummary
from cd_lightning.config import checks
from cd_lightning.config.checks import members
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, differences, names, values
from cd_lightning.config.settings import DataSettings, Settings
from cd_lightning.data.labels import Classes, with_positive
from cd_lightning.data.overlap import TrainingHashes
from cd_lightning.data.sources import locate
from cd_lightning.runs.files import CONFIG, RESULTS, read_run
from cd_lightning.runs.formats import from_plain, migrated, stamped
from cd_lightning.runs.migrations import earlier_grades
from cd_lightning.runs.record import Fingerprints, RunRecord, facts
from cd_lightning.runs.settings import data_settings, extended
from cd_lightning.stats.curve import Curve

_KEY = "cd_lightning"


@dataclass(frozen=True)
class RowLength:
    """A row's length: its prompt's tokens, and its texts' characters before any were cut.

    `averaged` counts the tokens whose mean is read. It is 0 with another pooling, and in a run from
    before 0.4.0.
    """

    tokens: int
    characters: int
    averaged: int = 0


@dataclass(frozen=True)
class CheckpointInfo:
    """Everything that a checkpoint says of its probes, beside their weights.

    A field with a default may be missing in a stored checkpoint.

    Attributes:
        row_flags: The flags that chose the rows, as they were given.
        llm_location: The LLM's name in a form that works from any folder.
        dataset_location: The same for the dataset.
        class_counts: The number of training rows in each class.
        target_means: The mean of each target over the training rows.
        metric: The name of the curve that the run's headline reads.
        peak: That curve's best layer, once the run has been scored. `peaks` has every curve's.
        example_answers: One row's answers. New prompts are tokenized as if these were to follow.
        checksum: A hash of the weights.
        has_ended: Whether training had come to its end, at the optimum or at a limit.
        longest: The greatest lengths among the training rows.
        median_span: The median number of tokens in the training rows' spans.
        kept: By name, what the experiments' steps need again when they repeat the run's rows.
    """

    settings: Settings
    fingerprints: Fingerprints
    row_flags: dict[str, Any]
    llm_location: str
    dataset_location: str
    class_counts: list[int]
    seen: TrainingHashes
    state_scale: list[float]
    outcome: TrainingSummary
    peak: int | None = None
    n_train: int | None = None
    target_means: list[float] = field(default_factory=list)
    checksum: str | None = None
    has_ended: bool | None = None
    metric: str | None = None
    example_answers: list[str] = field(default_factory=list)
    peaks: dict[str, int | None] = field(default_factory=dict)
    longest: RowLength | None = None
    median_span: int | None = None
    kept: dict[str, Any] = field(default_factory=dict)

    def flags_for(
        self, dataset: str | list[str] | None = None, subset: str | None = None
    ) -> dict[str, Any]:
        """The `--data.*` flags that a later run on `dataset` inherits.

        Consent to run remote code is never inherited.
        """
        name = checks.datasets("--data.dataset", dataset or self.dataset_location)
        is_own = self.is_own(name, subset or self.settings.subset)
        return {
            **values(self.settings, Tag.STATES),
            "llm": _as_found_here(self.settings.llm, self.llm_location),
            "dataset": _as_found_here(self.settings.dataset, self.dataset_location),
            "task": self.settings.task,
            **(self.row_flags if is_own else {}),
        }

    def flags_to_predict(self, dataset: str | list[str], subset: str | None) -> dict[str, Any]:
        """Like `flags_for`, but without the run's sample and split, since every row is scored."""
        unused = ["limit", *names(extended(DataSettings), Tag.SPLIT)]
        return {k: v for k, v in self.flags_for(dataset, subset).items() if k not in unused}

    def own_rows_beside(self, other: DataSettings) -> DataSettings:
        """The settings of the run's own rows, with the LLM's place and the machine of `other`."""
        flags = self.flags_for() | values(other, Tag.MACHINE)
        flags |= {"llm": other.llm, "revision": other.revision}
        return data_settings(**flags)

    def is_own(self, dataset: str, subset: str | None) -> bool:
        """Whether `dataset` is the run's own, which may have moved along with the run's folder."""
        moved = dataset == self.settings.dataset and not _exists(self.dataset_location)
        same = locate(os.fspath(dataset)) == self.dataset_location or moved
        return same and subset == self.settings.subset

    def check_resumable(self, present: dict[str, object]) -> None:
        stored = facts(self.settings, self.fingerprints)
        if changed := [key for key in differences(present, stored) if key != "data"]:
            raise InputError(
                f"The checkpoint's run differs from this one in: {', '.join(changed)}. To resume "
                "it, use its settings, model and data. To start anew, drop --ckpt_path."
            )

    def classes_with_positive(self, label: str | None) -> list[str]:
        """The run's classes, in the order that makes any `label` the positive one."""
        classes = self.settings.classes or []
        if label is not None and len(classes) != 2:
            raise InputError("--data.positive_label is for a run with two labels. Leave it out.")
        return with_positive(Classes(classes, {}, set(), []), label).names

    def with_peak(self, curves: dict[str, Curve], metric: str) -> "CheckpointInfo":
        peaks = {name: curve.peak for name, curve in curves.items()}
        return replace(self, metric=metric, peak=peaks[metric], peaks=peaks)

    @property
    def has_one_direction(self) -> bool:
        """Whether the probes are linear and of two labels, so that any state gets one logit."""
        return self.settings.kind.is_linear and len(self.class_counts) == 2

    @property
    def is_mean_of_tokens(self) -> bool:
        """Whether a row's logit is the mean of the logits that its span's tokens would get."""
        return self.has_one_direction and self.settings.pooling == "mean"

    @property
    def default_layer(self) -> int | None:
        """The layer that cross-validation chose, or else the peak of the run's metric."""
        return self.peak if self.outcome.best_layer is None else self.outcome.best_layer

    def layer_to_predict(self, asked: int | None) -> int:
        """The layer that was asked for, or else the default one."""
        layer = self.default_layer if asked is None else asked
        layers = len(self.state_scale)
        if layer is None or not 0 <= layer < layers:
            fault = "The run's peak is not known" if layer is None else f"--layer is {layer}"
            raise InputError(f"{fault}. Pass a --layer from 0 to {layers - 1}.")
        return layer


def store_info(checkpoint: dict[str, Any], trained: CheckpointInfo) -> None:
    # Not stored as hyperparameters, which LightningCLI would silently let override --model.*.
    content = asdict(replace(trained, checksum=_checksum(checkpoint)))
    content |= content.pop("kept")
    content["seen"] = {
        name: torch.from_numpy(np.frombuffer(hashes, dtype=np.uint8).copy())
        for name, hashes in content["seen"].items()
    }
    checkpoint[_KEY] = stamped("checkpoint", content)


def stored_info(checkpoint: dict[str, Any]) -> CheckpointInfo:
    trained = None
    is_sound = False
    with suppress(ValueError, KeyError, TypeError):
        content = migrated("checkpoint", checkpoint[_KEY], "The checkpoint")
        seen = {name: each.cpu().numpy().tobytes() for name, each in content["seen"].items()}
        settings = from_plain(extended(Settings), content["settings"])
        known = ["format", *(each.name for each in fields(CheckpointInfo))]
        kept = {name: value for name, value in content.items() if name not in known}
        read = {"seen": seen, "settings": settings, "kept": kept}
        trained = from_plain(CheckpointInfo, content | read)
        is_sound = trained.checksum in (None, _checksum(checkpoint))
    if trained is None:
        raise InputError(
            "The checkpoint is not cd_lightning's, or is from a newer version. "
            "Check --ckpt_path, or upgrade cd_lightning."
        )
    if not is_sound:
        raise InputError(
            "The checkpoint is damaged: its weights are not those that were saved. Copy it again, "
            "or run `fit` anew, which finds the states in the cache."
        )
    return trained


def check_finished(path: Path, trained: CheckpointInfo) -> None:
    """Refuses the probes of a run that was killed while it trained."""
    run = path.absolute().parent.parent
    was_killed = trained.has_ended is False or (run / CONFIG).is_file()
    if was_killed and not (run / RESULTS).is_file() and not all(trained.outcome.converged):
        raise InputError(
            f"The run of {path} stopped before its probes were trained. Finish it with: "
            f"cd-lightning fit --ckpt_path {shlex.quote(str(path))}"
        )


def _checksum(checkpoint: dict[str, Any]) -> str:
    tensors = {name: each.cpu().contiguous() for name, each in checkpoint["state_dict"].items()}
    return xxhash.xxh3_128_hexdigest(safetensors.torch.save(tensors))


def find_checkpoint(path: str | os.PathLike[str]) -> tuple[Path, CheckpointInfo]:
    """The checkpoint at `path`, or the newest one in that run's folder, with its description."""
    path = Path(path).expanduser()
    found = [path] if path.is_file() else [*path.glob("checkpoints/*.ckpt"), *path.glob("*.ckpt")]
    if not found:
        raise InputError(
            f"There is no checkpoint at {path}. --ckpt_path takes a .ckpt file, or the folder that "
            "`fit` wrote."
        )
    newest = max(found, key=lambda file: file.stat().st_mtime_ns)
    try:
        with zipfile.ZipFile(newest) as archive:  # torch stores checksums, and never checks them.
            for part in archive.infolist():
                if part.CRC:
                    archive.read(part)
        checkpoint = dict(torch.load(newest, map_location="cpu", weights_only=True))
    except Exception as error:  # A damaged pickle fails in every possible way.
        raise InputError(
            f"{newest} is not a checkpoint, or is damaged. Check --ckpt_path, or drop it."
        ) from error
    return newest, _with_peak(stored_info(checkpoint), newest.absolute().parent.parent)


def _with_peak(trained: CheckpointInfo, run: Path) -> CheckpointInfo:
    """Adds the metric and the peaks from the run's results, which a checkpoint precedes."""
    with suppress(InputError):
        result = read_run(run, RunRecord)
        if result.training.objective == trained.outcome.objective:
            trained = trained.with_peak(result.metrics, result.metric)
            kept = trained.kept | earlier_grades(result)
            return replace(trained, peak=result.predict_layer, kept=kept)
    return trained


def _as_found_here(name: str, location: str) -> str:
    """`name` as it was given, or its stored `location` if only that still leads to the files."""
    elsewhere = location not in (os.path.realpath(os.path.expanduser(name)), locate(name))
    return location if elsewhere and _exists(location) else name


def _exists(location: str) -> bool:
    """Whether `location` is an existing file or folder, or a union whose files all exist."""
    paths = [each for each in members(location) if os.path.isabs(each)]
    return bool(paths) and all(map(os.path.exists, paths))
