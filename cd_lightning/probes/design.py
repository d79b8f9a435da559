"""The fits of a run. Folds, shuffled labels and a list of λ are more fits on the same states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import ProbeSettings
from cd_lightning.data.examples import Example
from cd_lightning.data.split import PromptsById, Split, fold_numbers, shuffled_labels, unit_numbers
from cd_lightning.probes.tasks import Regression, Task

REAL, CONTROL, INNER = range(3)
INNER_FOLDS = 5
_ONE_GROUP = Notice(
    "one_training_group",
    "The training rows are all of one group, so λ was chosen by leaving out single prompts. It may "
    "be too small for other groups. Train on more groups, or pass --model.l2.",
)


@dataclass(frozen=True)
class Fit:
    """One probe per layer, for real labels, for shuffled ones, or in an inner cross-validation.

    Part 0 has all training rows, and part k all but fold k - 1, or those of repeat k.
    `penalty` is a place in `l2`.
    """

    part: int
    role: int
    penalty: int


class Design:
    """All fits of a run, with `labels`, `weights` and `held_out`: [fits, training rows].

    Attributes:
        weights: The rows' weights, and 0 for a row that the fit does not train on.
        units: For regression, each part's numbers for the sets of rows that are left out
            together to choose λ: [parts, training rows].
        notices: Warnings about the design.
        held_out: For an inner fit, the weights of the rows that judge it. Otherwise 0.
    """

    def __init__(
        self,
        settings: ProbeSettings,
        split: Split,
        task: Task,
        prompts: PromptsById,
        seed: int,
    ) -> None:
        self._settings, self.task, rows = settings, task, split.fitted
        self._places = {row.id: place for place, row in enumerate(rows)}
        self.fits: list[Fit] = []
        self._columns: list[tuple[Tensor, Tensor, Tensor]] = []
        real = {row.id: row.label for row in rows}
        shuffled = real | shuffled_labels(
            split.test_parts() if split.folds else [split.train], seed
        )
        others = split.test_parts() if split.folds else split.repeats
        left_out = [{row.id for row in each} for each in others]
        self.parts = 1 + len(others)
        is_ridge = isinstance(task, Regression)
        # Ridge tries every λ in one fit.
        self._penalties = 1 if is_ridge else len(settings.penalties)
        self.units = torch.zeros(self.parts, len(rows), dtype=torch.long)
        self.notices: list[Notice] = []
        for part in range(self.parts):
            own = [row for row in rows if row.id not in left_out[part - 1]] if part else split.train
            self._add(part, REAL, real, own)
            if is_ridge and (settings.l2 is None or settings.chooses_layer):
                self._number_units(part, own, prompts)
            if settings.statistics and bool(part) == bool(split.folds):
                self._add(part, CONTROL, shuffled, own)
            if self._penalties > 1 or (settings.choose_layer and not part and not is_ridge):
                flag = "--model.l2" if len(settings.penalties) > 1 else "--model.choose_layer"
                inner = fold_numbers(own, INNER_FOLDS, seed, prompts, flag, task.classes)
                for fold in range(INNER_FOLDS):
                    kept, out = (
                        [r for r in own if (inner[r.id] == fold) is b] for b in (False, True)
                    )
                    self._add(part, INNER, real, kept, out)
        self.labels, self.weights, self.held_out = map(
            torch.stack, zip(*self._columns, strict=True)
        )
        del self._columns

    def places(self, ids: Sequence[int]) -> list[int]:
        return [self._places[each] for each in ids]

    def numbers(self, part: int, role: int, penalty: int) -> list[int]:
        return [at for at, fit in enumerate(self.fits) if fit == Fit(part, role, penalty)]

    def _add(
        self,
        part: int,
        role: int,
        labels: Mapping[int, Any],
        rows: Sequence[Example],
        held_out: Sequence[Example] = (),
    ) -> None:
        column = self.task.tensor([labels[each] for each in self._places])
        inside, outside = (self._mask(each) for each in (rows, held_out))
        weights = self.task.row_weights(self._settings, column, inside)
        for penalty in range(self._penalties):
            self.fits.append(Fit(part, role, penalty))
            self._columns.append((column, weights * inside, weights * outside))

    def _number_units(self, part: int, rows: Sequence[Example], prompts: PromptsById) -> None:
        """Rows that share a group or a prompt are left out together, unless that is all of them."""
        units = unit_numbers(rows, prompts)
        if max(units.values()) == 0:
            units = unit_numbers([replace(row, group=None) for row in rows], prompts)
            self.notices = [_ONE_GROUP]
        self.units[part, self.places(list(units))] = torch.tensor(list(units.values()))

    def _mask(self, rows: Sequence[Example]) -> Tensor:
        mask = torch.zeros(len(self._places), dtype=torch.bool)
        mask[self.places([row.id for row in rows])] = True
        return mask
