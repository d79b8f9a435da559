"""A cheap stand-in for the inverse Hessian, shared by the fits with the same labels and λ."""

from functools import cached_property

import torch
from torch import Tensor

from cd_lightning.probes.budget import factors_per_layer
from cd_lightning.probes.factors import Factors
from cd_lightning.probes.features import check_summable
from cd_lightning.probes.objective import Objective, penalized
from cd_lightning.probes.sketch import Sketch

NEGLECTED = 0.005  # A Hessian leaves out the lightest rows, up to this share of all curvature.
ROWS_PER_FEATURE = 6  # Of the other rows it takes a sample, of at most this many for each feature.
LEAST_ROWS = 2048  # So few rows cost too little to be worth sampling.
# A class's own Hessian overstates the curvature where rival classes move together, so it is
# scaled down. On parts of speech that saves two fifths of the iterations.
CLASSWISE_SHARE = 0.2


class Preconditioner:
    """(XᵀDX + decay·I)⁻¹ for each layer: at first from a sketch, and after a refit in full.

    Fits with the same labels and λ are a family, and share a factor. The ranks take the layers in
    turn: each factors, keeps and solves only its own.
    """

    def __init__(self, loss: Objective, weight_decay: float) -> None:
        self._loss = loss
        self._features = features = loss.features
        self._decay = weight_decay
        layers, width = features.centre.shape
        self._own_layers = range(features.ranks.index, layers, features.ranks.count)
        self._families = _families(loss)
        self._factors = Factors(width + 1, features.centre.device, features.budget.spill)
        self._refitted: set[tuple[int, int]] = set()  # Layers and families.
        self._own_slice = slice(features.ranks.index, None, features.ranks.count)

    @cached_property
    def _sketch(self) -> Sketch:
        return Sketch(self._features, self._own_slice, self._decay, self._loss.strengths)

    def refit(self, logits: Tensor, slow: Tensor) -> Tensor:
        """Factors the Hessians anew, with each row's present curvature.

        The sketch assumes one curvature for all rows, but on separable rows nearly all are near 0.
        logits: [fits, layers, classes, rows]; slow: [fits, layers], the probes to refit for.
        Returns the probes whose inverse has changed, which are those and their families.
        """
        changed = torch.zeros_like(slow)
        for family, fits in enumerate(self._families):
            served = slow & fits[:, None]
            changed |= served.any(0) & fits[:, None]
            curvatures = {}
            for layer in served.any(0).nonzero()[:, 0].tolist():
                by_fit = self._loss.curvatures(logits[:, layer, None])[:, 0]
                curvatures[layer] = by_fit[served[:, layer]].mean(0).float()
            self._factor(family, curvatures, self._class_groups(logits.shape[2]))
        return changed

    def __call__(self, gradients: Tensor, wanted: Tensor) -> Tensor:
        """Applies the inverse to `gradients`: [any, fits, layers, classes, width + 1].

        wanted: [fits, layers], the probes whose result is used. The others may get the sketch's.
        """
        solved = torch.zeros_like(gradients)
        solved[:, :, self._own_slice] = self._sketch(gradients[:, :, self._own_slice])
        for family, is_member in enumerate(self._families):
            fits = is_member.nonzero()[:, 0]
            wanted_layers = wanted[fits].any(0).nonzero()[:, 0].tolist()
            layers = [layer for layer in wanted_layers if (layer, family) in self._refitted]
            if layers:
                probes = (slice(None), fits[:, None], fits.new_tensor(layers))
                solved[probes] = self._solve(layers, family, gradients[probes])
        return self._features.ranks.add_up(solved)

    def _factor(self, family: int, curvatures: dict[int, Tensor], groups: list[slice]) -> None:
        """Factors a family's Hessians, from some layers' `curvatures`: each [classes, rows]."""
        features = self._features
        own_share = self._loss.labels.shape[1] / features.n_rows
        most_rows = max(LEAST_ROWS, ROWS_PER_FEATURE * features.centre.shape[1] * own_share)
        scale = CLASSWISE_SHARE if len(groups) > 1 else 1
        for classes in groups:
            row_weights = {
                layer: _thinned(scale * each[classes].mean(0), most_rows)
                for layer, each in curvatures.items()
            }
            for layer, hessian in features.grams(row_weights):
                check_summable(hessian.diagonal())
                if layer in self._own_layers:
                    hessian.diagonal()[:-1] += self._decay
                    self._factors.factor((layer, family, classes.start), hessian)
                    self._refitted.add((layer, family))

    def _solve(self, layers: list[int], family: int, gradients: Tensor) -> Tensor:
        """Applies some layers' factors to `gradients`: [any, fits, layers, classes, width + 1]."""
        groups = self._class_groups(gradients.shape[-2])
        # A softmax ignores what all classes share, so only the penalty curves that part.
        shared = gradients.mean(-2, keepdim=True)
        if len(groups) == 1:
            shared = shared * 0  # One factor serves all classes, so nothing is split off.
        by_factor = (gradients - shared).permute(2, 3, 0, 1, 4).float().contiguous()
        for layer, own in zip(layers, by_factor, strict=True):
            for classes in groups:
                columns = own[classes].flatten(0, 2).T
                columns.copy_(self._factors.solve((layer, family, classes.start), columns))
        solved = by_factor.permute(2, 3, 0, 1, 4).to(gradients.dtype)
        if len(groups) == 1:
            return solved
        return solved - solved.mean(-2, keepdim=True) + penalized(shared) / self._decay

    def _class_groups(self, classes: int) -> list[slice]:
        """The classes that share a factor: each class alone, or all of them together."""
        size = classes // factors_per_layer(classes, *self._features.centre.shape)
        return [slice(start, start + size) for start in range(0, classes, size)]


def _families(loss: Objective) -> Tensor:
    """Which fits have the same labels and strength: [families, fits].

    Fits with other labels, such as the control, are unsure of quite other rows.
    """
    other_labels = torch.stack([(loss.labels != each).any(1) for each in loss.labels])
    differ = loss.features.ranks.any(other_labels) | (loss.strengths[:, None] != loss.strengths)
    is_first = differ.logical_not().tril(-1).any(1).logical_not()
    return ~differ[is_first]


def _thinned(curvatures: Tensor, most_rows: float) -> Tensor:
    """Weights for the rows, [rows], that give about the same Hessian although most of them are 0.

    On separable data most rows have almost no curvature, and are left out. If too many remain, the
    lighter ones are sampled in proportion to their curvature, and each stands for those skipped.
    """
    ordered = curvatures.sort()
    totals = ordered.values.cumsum(0)
    is_kept = totals >= NEGLECTED * curvatures.sum()
    if is_kept.sum() <= most_rows:
        return curvatures.index_fill(0, ordered.indices[~is_kept], 0)
    # The sample's size, if each row in turn were the heaviest of those that are sampled.
    heavier = torch.arange(len(totals) - 1, -1, -1, device=totals.device)
    sampled = int((~(totals / ordered.values + heavier <= most_rows)).sum())
    spacing = totals[sampled - 1] / (most_rows - heavier[sampled - 1])
    marks = (totals[:sampled] / spacing).floor()
    weights = marks.diff(prepend=marks.new_zeros(1)) * spacing
    return curvatures.index_copy(0, ordered.indices[:sampled], weights)
