"""The flags that choose the rows."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from cd_lightning.base.errors import InputError, check_positive, check_truth
from cd_lightning.base.words import shown
from cd_lightning.data.catalogue import CATALOGUE, no_such_dataset
from cd_lightning.data.readers import SUFFIXES
from cd_lightning.data.table import IN_MEMORY, Table
from cd_lightning.data.template import braced, no_field

NO_GROUPS = ("none", "None")


@dataclass(frozen=True)
class DataOptions:
    """As `HiddenStateDataModule` describes them. A `table` in memory stands in for `dataset`."""

    dataset: str
    data_dir: Path
    subset: str | None = None
    encoding: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    classes: list[str] | None = None
    positive_label: str | None = None
    template: str | None = None
    noise: bool = False
    limit: int | None = None
    test_size: float = 0.2
    folds: int | None = None
    seed: int = 0
    table: Table | None = None

    def __post_init__(self) -> None:
        if self.template is not None and not braced(self.template):
            raise no_field(self.template)
        if not 0 < self.test_size < 1:
            raise InputError(f"--data.test_size is {self.test_size}. Pass a share such as 0.2.")
        check_truth("--data.noise", self.noise)
        check_positive("--data.limit", self.limit, "rows")
        if self.folds is not None and self.folds < 2:
            raise InputError(
                f"--data.folds is {self.folds}. Pass 2 or more, such as 5, or omit it."
            )
        if self.folds and (
            self.split_column is not None or self.test_size != DataOptions.test_size
        ):
            raise InputError(
                "--data.folds tests every row. Leave out --data.split_column and --data.test_size."
            )
        check_seed("--data.seed", self.seed)
        if self.classes is not None and not 0 < len(set(self.classes)) == len(self.classes):
            raise InputError("--data.classes must list each label once, such as [cat,dog].")

    def check_dataset(self) -> None:
        """Refuses at once what could be neither a file nor a name on the Hub."""
        name = self.dataset
        if self.table is not None or name in CATALOGUE or os.path.exists(os.path.expanduser(name)):
            return
        if name == IN_MEMORY:
            raise InputError("The run's rows were only in memory. Pass a file as --data.dataset.")
        if "://" in name:
            raise InputError(f"--data.dataset takes no address. Download {shown(name, 80)} first.")
        if re.fullmatch(r"[\w-]*", name):
            raise no_such_dataset(name)
        on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
        if not on_hub or name.lower().endswith(SUFFIXES):
            raise InputError(
                f"There is no file {os.path.abspath(os.path.expanduser(name))}. "
                "Check the spelling of --data.dataset."
            )


def locate(dataset: str) -> str:
    """A dataset's name, as it would be found from any folder."""
    path = os.path.expanduser(dataset)
    return os.path.realpath(path) if dataset not in CATALOGUE and os.path.exists(path) else dataset


def check_seed(flag: str, seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise InputError(f"{flag} is {seed}. Pass a seed from 0 to {2**32 - 1}.")
