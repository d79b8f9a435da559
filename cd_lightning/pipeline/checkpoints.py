"""What a checkpoint says of its run, and where a run's checkpoint is."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cd_lightning.base.errors import InputError
from cd_lightning.base.plain import from_plain
from cd_lightning.base.records import Outcome
from cd_lightning.data.options import locate
from cd_lightning.data.overlap import Seen
from cd_lightning.probes.options import ProbeSettings
from cd_lightning.reporting.settings import Fingerprints, Settings
from cd_lightning.reporting.stored import load

FORMAT = 1
_KEY = "cd_lightning"
NAMES = ("llm", "revision", "dataset")  # Never compared: fingerprints cover what they name.
_LLM_FLAGS = (
    *("revision", "dtype", "quantization", "site", "pooling"),
    *("random_weights", "template", "noise", "chat_template", "max_tokens"),
)
ROW_FLAGS = (
    *("subset", "encoding", "text_column", "label_column", "group_column", "split_column"),
    *("classes", "positive_label", "limit", "test_size", "folds", "seed"),
)


@dataclass(frozen=True)
class Trained:
    """All that is known of probes beside their weights.

    Attributes:
        row_flags: Those that chose the rows, as they were given.
        llm_location: With `dataset_location`, the name as it is found from any folder.
        class_counts: Of the training rows.
        peak: The layer that `predict` takes by default, once the run has been scored.
    """

    settings: Settings
    fingerprints: Fingerprints
    row_flags: dict[str, Any]
    llm_location: str
    dataset_location: str
    class_counts: list[int]
    seen: Seen
    state_scale: list[float]
    outcome: Outcome
    peak: int | None = None

    @property
    def probe_settings(self) -> ProbeSettings:
        names = [each.name for each in fields(ProbeSettings)]
        return ProbeSettings(**{name: getattr(self.settings, name) for name in names})

    def flags_for(self, dataset: str | None = None, subset: str | None = None) -> dict[str, Any]:
        """The `--data.*` flags to inherit. Consent to remote code is never passed on."""
        is_own = self.is_own(dataset or self.dataset_location, subset or self.settings.subset)
        return {
            "llm": _as_found_here(self.settings.llm, self.llm_location),
            "dataset": _as_found_here(self.settings.dataset, self.dataset_location),
            **{name: getattr(self.settings, name) for name in _LLM_FLAGS},
            **(self.row_flags if is_own else {}),
        }

    def is_own(self, dataset: str, subset: str | None) -> bool:
        """Whether that is the dataset of the run, which may have moved with its folder."""
        moved = dataset == self.settings.dataset and not os.path.exists(self.dataset_location)
        same = locate(os.fspath(dataset)) == self.dataset_location or moved
        return same and subset == self.settings.subset

    def check_resumable(self, present: dict[str, object]) -> None:
        stored = asdict(self.settings) | asdict(self.fingerprints)
        if changed := [
            key for key in present if key not in (*NAMES, "data") and stored[key] != present[key]
        ]:
            raise InputError(
                f"The checkpoint's run differs from this one in: {', '.join(changed)}. To resume "
                "it, use its settings, model and data. To start anew, drop --ckpt_path."
            )


def store(checkpoint: dict[str, Any], trained: Trained) -> None:
    # Not as hyperparameters, which LightningCLI would let override --model.* without a word.
    content = asdict(trained)
    content["seen"] = {
        name: torch.from_numpy(np.frombuffer(hashes, dtype=np.uint8).copy())
        for name, hashes in content["seen"].items()
    }
    checkpoint[_KEY] = {"format": FORMAT, **content}


def stored(checkpoint: dict[str, Any]) -> Trained:
    content = checkpoint.get(_KEY, {})
    if content.get("format") == FORMAT:
        with suppress(ValueError, KeyError):
            seen = {name: each.cpu().numpy().tobytes() for name, each in content["seen"].items()}
            return from_plain(Trained, {**content, "seen": seen})
    raise InputError(
        "The checkpoint is not cd_lightning's, or is from a newer version. "
        "Check --ckpt_path, or upgrade cd_lightning."
    )


def find_checkpoint(path: str | os.PathLike[str]) -> tuple[Path, Trained]:
    """`path` itself, or the newest checkpoint of the run in that folder, and what it says."""
    path = Path(path).expanduser()
    found = [path] if path.is_file() else [*path.glob("checkpoints/*.ckpt"), *path.glob("*.ckpt")]
    if not found:
        raise InputError(
            f"There is no checkpoint at {path}. --ckpt_path takes a .ckpt file, or the folder that "
            "`fit` wrote."
        )
    newest = max(found, key=lambda file: file.stat().st_mtime_ns)
    try:
        checkpoint = dict(torch.load(newest, map_location="cpu", weights_only=True))
    except Exception as error:  # A damaged pickle fails in every possible way.
        raise InputError(
            f"{newest} is not a checkpoint, or is damaged. Check --ckpt_path, or drop it."
        ) from error
    return newest, _with_peak(stored(checkpoint), newest.absolute().parent.parent)


def _with_peak(trained: Trained, run: Path) -> Trained:
    """The test rows are scored after the last checkpoint is written."""
    with suppress(InputError):
        result = load(run)
        if result.training.objective == trained.outcome.objective and result.peak is not None:
            return replace(trained, peak=result.peak.layer)
    return trained


def _as_found_here(name: str, location: str) -> str:
    elsewhere = os.path.realpath(os.path.expanduser(name)) != location
    return location if elsewhere and os.path.isabs(location) and os.path.exists(location) else name
