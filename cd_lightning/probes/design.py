"""The fits of a run. Folds, shuffled labels and a list of λ are more fits on the same states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cd_lightning.config.settings import ProbeSettings
from cd_lightning.data.examples import Example
from cd_lightning.data.split import PromptsById, Split, fold_numbers, shuffled_labels
from cd_lightning.probes.tasks import Task

REAL, CONTROL, INNER = range(3)
INNER_FOLDS = 5


@dataclass(frozen=True)
class Fit:
    """One probe per layer, for real labels, for shuffled ones, or in an inner cross-validation.

    Part 0 has all training rows, and part k all but fold k - 1. `penalty` is a place in `l2`.
    """

    part: int
    role: int
    penalty: int


class Design:
    """All fits of a run, with `labels`, `weights` and `held_out`: [fits, training rows].

    Attributes:
        weights: The rows' weights, and 0 for a row that the fit does not train on.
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
        self._settings, self.task, rows = settings, task, split.train
        self._places = {row.id: place for place, row in enumerate(rows)}
        self.fits: list[Fit] = []
        self._columns: list[tuple[Tensor, Tensor, Tensor]] = []
        real = {row.id: row.label for row in rows}
        shuffled = shuffled_labels(split.test_parts() if split.folds else [rows], seed)
        self.parts = 1 + len(set(split.folds.values()))
        for part in range(self.parts):
            own = [row for row in rows if split.folds.get(row.id) != part - 1]
            self._add(part, REAL, real, own)
            if settings.statistics and (part or not split.folds):
                self._add(part, CONTROL, shuffled, own)
            if len(settings.penalties) > 1 or (settings.choose_layer and not part):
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
        labels: Mapping[int, int],
        rows: Sequence[Example],
        held_out: Sequence[Example] = (),
    ) -> None:
        column = torch.tensor([labels[each] for each in self._places], dtype=self.task.label_dtype)
        inside, outside = (self._mask(each) for each in (rows, held_out))
        weights = self.task.row_weights(self._settings, column, inside)
        for penalty in range(len(self._settings.penalties)):
            self.fits.append(Fit(part, role, penalty))
            self._columns.append((column, weights * inside, weights * outside))

    def _mask(self, rows: Sequence[Example]) -> Tensor:
        mask = torch.zeros(len(self._places), dtype=torch.bool)
        mask[self.places([row.id for row in rows])] = True
        return mask
