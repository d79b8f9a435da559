"""The design of a run: all the fits that it trains on the same states.

A fit is one probe per layer. Folds, shuffled labels and a list of λ each add fits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import ClassWeight, ProbeSettings
from cd_lightning.data.examples import Example
from cd_lightning.data.split import PromptsById, Split, fold_numbers, shuffled_labels, unit_numbers
from cd_lightning.probes.batch import StateBatch

# A fit's role: for the real labels, for shuffled ones, or for an inner fold that chooses λ.
REAL, CONTROL, INNER = range(3)
INNER_FOLDS = 5
_ONE_GROUP = Notice(
    "one_training_group",
    "The training rows are all of one group, so λ was chosen by leaving out single prompts. It may "
    "be too small for other groups. Train on more groups, or pass --model.l2.",
)


@dataclass(frozen=True)
class Fit:
    """One probe per layer, trained on one set of rows with one λ.

    Attributes:
        part: Which rows it trains on. Part 0 has all training rows. Part k has all but fold k - 1,
            or the training rows of repeat k.
        role: REAL, CONTROL or INNER.
        penalty: An index into the list of λ.
    """

    part: int
    role: int
    penalty: int


class WeightedLabels(Protocol):
    """How a task's labels become an array, and how its rows are weighted."""

    classes: list[str]
    outputs: int

    def array(self, labels: Sequence[Any]) -> NDArray[Any]: ...

    def row_weights(
        self, given: ClassWeight | None, labels: NDArray[Any], training: NDArray[Any]
    ) -> NDArray[Any]: ...


class Design:
    """All fits of a run, with `labels`, `weights` and `held_out`: [fits, training rows].

    With `inner_folds`, further fits choose λ and the layer by cross-validation. Without, one fit
    serves every λ, and the training computes its errors with each of the `units` left out in turn.

    Attributes:
        weights: The rows' weights, and 0 for a row that the fit does not train on.
        held_out: For an inner fit, the weights of the rows that judge it. Otherwise 0.
        units: [parts, rows]. Within a part, rows with the same number are left out together.
        notices: Warnings about the design.
    """

    def __init__(
        self,
        settings: ProbeSettings,
        split: Split,
        task: WeightedLabels,
        prompts: PromptsById,
        seed: int,
        inner_folds: bool = True,
    ) -> None:
        self._settings = settings
        self._task = task
        self._penalties = len(settings.penalties) if inner_folds else 1
        rows = split.fitted
        self._places = {row.id: place for place, row in enumerate(rows)}
        self._columns: list[tuple[Tensor, Tensor, Tensor]] = []
        self.outputs = task.outputs
        self.fits: list[Fit] = []
        self.notices: list[Notice] = []
        real = {row.id: row.label for row in rows}
        shuffled_within = split.test_parts() if split.folds else [split.train]
        shuffled = real | shuffled_labels(shuffled_within, seed)
        parts = _training_rows(split)
        self.parts = len(parts)
        self.units = torch.zeros(self.parts, len(rows), dtype=torch.long)
        control_part = 1 if split.folds else 0  # One fold is enough to expose a leak.
        for part, own in enumerate(parts):
            self._add(part, REAL, real, own)
            if settings.statistics and part == control_part:
                self._add(part, CONTROL, shuffled, own)
            if not inner_folds:
                if settings.l2 is None or settings.chooses_layer:
                    self._number_units(part, own, prompts)
            elif self._penalties > 1 or (settings.choose_layer and part == 0):
                self._add_inner_fits(part, real, own, prompts, seed)
        by_kind = zip(*self._columns, strict=True)
        self.labels, self.weights, self.held_out = map(torch.stack, by_kind)
        del self._columns

    def places(self, ids: Sequence[int]) -> list[int]:
        """The columns of `labels` and `weights` that belong to the rows with these ids."""
        return [self._places[each] for each in ids]

    def weighted(self, rows: StateBatch) -> StateBatch:
        """Some of the training rows, with their weights in every fit."""
        return rows.but(weights=self.weights[:, self.places(rows.ids)])

    def fit_indices(self, part: int, role: int, penalty: int) -> list[int]:
        """The indices of the matching fits: one for each inner fold, and otherwise at most one."""
        return [at for at, fit in enumerate(self.fits) if fit == Fit(part, role, penalty)]

    def _add(
        self,
        part: int,
        role: int,
        labels: Mapping[int, Any],
        rows: Sequence[Example],
        held_out: Sequence[Example] = (),
    ) -> None:
        """Adds a fit for each λ, which trains on `rows` and is judged on `held_out`."""
        array = self._task.array([labels[each] for each in self._places])
        column = torch.from_numpy(array)
        inside = self._mask(rows)
        outside = self._mask(held_out)
        weights = torch.from_numpy(
            self._task.row_weights(self._settings.class_weight, array, inside.numpy())
        )
        for penalty in range(self._penalties):
            self.fits.append(Fit(part, role, penalty))
            self._columns.append((column, weights * inside, weights * outside))

    def _add_inner_fits(
        self,
        part: int,
        labels: Mapping[int, Any],
        rows: Sequence[Example],
        prompts: PromptsById,
        seed: int,
    ) -> None:
        flag = "--model.l2" if self._penalties > 1 else "--model.choose_layer"
        folds = fold_numbers(rows, INNER_FOLDS, seed, prompts, flag, self._task.classes)
        for fold in range(INNER_FOLDS):
            kept = [row for row in rows if folds[row.id] != fold]
            held_out = [row for row in rows if folds[row.id] == fold]
            self._add(part, INNER, labels, kept, held_out)

    def _number_units(self, part: int, rows: Sequence[Example], prompts: PromptsById) -> None:
        """Fills a part's `units`. Rows that share a group or a prompt are left out together.

        If that would leave out all rows at once, the groups are ignored.
        """
        units = unit_numbers(rows, prompts)
        if max(units.values()) == 0:
            units = unit_numbers([replace(row, group=None) for row in rows], prompts)
            self.notices = [_ONE_GROUP]
        self.units[part, self.places(list(units))] = torch.tensor(list(units.values()))

    def _mask(self, rows: Sequence[Example]) -> Tensor:
        mask = torch.zeros(len(self._places), dtype=torch.bool)
        mask[self.places([row.id for row in rows])] = True
        return mask


def _training_rows(split: Split) -> list[list[Example]]:
    """Each part's rows: all training rows, and then those of each fold or further split."""
    parts = [split.train]
    test_sets = split.test_parts() if split.folds else split.repeats
    for test in test_sets:
        left_out = {row.id for row in test}
        parts.append([row for row in split.fitted if row.id not in left_out])
    return parts
