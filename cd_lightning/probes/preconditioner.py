"""A cheap stand-in for the inverse Hessian, shared by the fits with the same labels and λ."""

import tempfile
import weakref
from collections.abc import Hashable
from functools import cached_property
from io import BufferedRandom
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from cd_lightning.base.files import writing_to
from cd_lightning.base.products import add_gram
from cd_lightning.config.errors import InputError
from cd_lightning.probes.budget import factors_per_layer
from cd_lightning.probes.features import without_denormals
from cd_lightning.probes.objective import Objective, penalized

ROWS_PER_FEATURE = 6  # A Hessian is summed over a sample of at most so many rows for each feature.
LEAST_ROWS = 2048  # So few rows cost too little to be worth sampling.
MOST_CURVATURE = 0.25  # Of p(1 - p).
ROW_STEP = 128  # A kernel is made for each shape, so the sample is filled up to a multiple of this.
# A class's own Hessian overstates the curvature where rival classes move together, so it is
# scaled down. On parts of speech that saves two fifths of the iterations.
CLASSWISE_SHARE = 0.2


class Preconditioner:
    """(XᵀDX + decay·I)⁻¹ for each layer that has been refitted, and a diagonal for the others.

    Fits with the same labels and λ are a family, and share a Cholesky factor. The ranks take the
    layers in turn: each factors, keeps and solves only its own.

    Each fold standardizes the states by its own rows. So a factor is of states with a common gain,
    and a fit's gradient is converted to that gain and back. Its few percent matter, since they
    would carry a share of the largest curvatures into the smallest.
    """

    def __init__(self, loss: Objective, weight_decay: float) -> None:
        self._loss = loss
        self._features = features = loss.features
        self._decay = weight_decay
        self._own_layers = features.layers[features.ranks.index :: features.ranks.count]
        families = loss.families()
        self._families = [(families == each).nonzero()[:, 0] for each in families.unique()]
        # The classes share a factor, or have one each.
        self._class_groups = factors_per_layer(loss.outputs, len(features.layers), features.width)
        spill = features.budget.spill
        self._factors: dict[Hashable, Tensor] | _FactorFile = _FactorFile(spill) if spill else {}
        self._gain = torch.ones(len(features.layers), 1, features.width, device=features.device)
        own_gains = self._gain[None] if features.gain is None else features.gain
        self._gain = own_gains.median(0).values.where(own_gains.all(0), own_gains.amax(0))
        ratios = (self._gain / own_gains).nan_to_num(0, 0).expand(len(loss.labels), -1, -1, -1)
        self._ratios = pad(ratios, (0, 1), value=1)  # [fits, layers, 1, width + 1]
        self._diagonal = _first_inverse(loss, weight_decay)
        self._refitted: set[tuple[int, int]] = set()  # Layers and families.

    def refit(self, logits: Tensor, slow: Tensor, unfinished: Tensor) -> Tensor:
        """Factors the Hessians anew for the `slow` probes' families, with the present curvatures.

        A factor is the mean over a family's `unfinished` probes, so the last one gets its own.
        logits: [fits, layers, classes, rows]. The others, and the probes whose inverse has changed,
        which it returns: [fits, layers].
        """
        changed = torch.zeros_like(slow)
        share = CLASSWISE_SHARE if self._class_groups > 1 else 1
        for layer, family in self._pairs(slow):
            fits = self._families[family]
            fits = fits[unfinished[fits, layer]]
            changed[fits, layer] = True
            curvatures = share * self._loss.curvatures(logits[:, layer, None])[fits, 0].mean(0)
            ratios = self._ratios[fits, layer, 0, :-1]
            penalties = self._decay * ratios.where(ratios > 0, 1).square().mean(0)
            for group, own in enumerate(curvatures.chunk(self._class_groups)):
                hessian = self._hessian(layer, own.mean(0), len(fits))
                hessian.diagonal()[:-1] += penalties
                if layer in self._own_layers:
                    self._factors[layer, family, group] = _cholesky(hessian)
            self._refitted.add((layer, family))
        return changed

    def __call__(self, gradients: Tensor, wanted: Tensor) -> Tensor:
        """Applies the inverse to `gradients`: [fits, layers, classes, width + 1].

        wanted: [fits, layers], the probes whose result is used.
        """
        solved = torch.zeros_like(gradients)
        solved[:, self._own_layers] = (gradients * self._diagonal)[:, self._own_layers]
        for layer, family in self._pairs(wanted):
            if layer in self._own_layers and (layer, family) in self._refitted:
                fits = self._families[family]
                ratios = self._ratios[fits, layer]
                own = self._solve(layer, family, ratios * gradients[fits, layer])
                solved[fits, layer] = ratios * own
        return self._features.ranks.add_up(solved)

    def _pairs(self, probes: Tensor) -> list[list[int]]:
        """The layer and the family of some probes, [fits, layers], with each pair once."""
        by_family = torch.stack([probes[fits].any(0) for fits in self._families], dim=1)
        return by_family.nonzero().tolist()

    def _hessian(self, layer: int, curvatures: Tensor, fits: int) -> Tensor:
        """The lower triangle of XᵀDX, with the common gain. curvatures: [rows].

        The more `fits` share its cost, the more rows it is summed over.
        """
        features = self._features
        size = features.width + 1
        own_share = len(curvatures) / features.n_rows
        most_rows = fits * max(LEAST_ROWS, ROWS_PER_FEATURE * features.width * own_share)
        roots = _sampled(without_denormals(curvatures), most_rows).sqrt().float()
        count = int(roots.count_nonzero())
        kept = roots.argsort(descending=True)[: count + -count % ROW_STEP].sort().values
        hessian = roots.new_zeros(size, size).T  # By columns, as LAPACK likes.
        for rows in kept.split(max(1, features.budget.block_bytes // (4 * size))):
            states = features.own_states(layer, rows).mul_(self._gain[layer])
            weighted = pad(states, (0, 1), value=1).mul_(roots[rows, None])
            add_gram(hessian, weighted.T.contiguous())
        return features.ranks.add_up(hessian.T).T

    def _solve(self, layer: int, family: int, gradients: Tensor) -> Tensor:
        """Applies one layer's factors to `gradients`: [fits, classes, width + 1]."""
        if self._class_groups == 1:
            return _solved(self._factors[layer, family, 0], gradients)
        # A softmax ignores what all classes share, so only the penalty curves that part.
        shared = gradients.mean(-2, keepdim=True)
        by_class = enumerate((gradients - shared).unbind(-2))
        solved = torch.stack(
            [_solved(self._factors[layer, family, group], own) for group, own in by_class], dim=-2
        )
        return solved - solved.mean(-2, keepdim=True) + penalized(shared) / self._decay


class _FactorFile:
    """Keeps factors on disk, in a file without a name, so that even a killed run leaves nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: dict[Hashable, int] = {}

    @cached_property
    def _file(self) -> BufferedRandom:
        self._folder.mkdir(parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def __setitem__(self, key: Hashable, factor: Tensor) -> None:
        self._buffer = factor.T.cpu().contiguous()
        place = self._places.setdefault(key, len(self._places))
        with writing_to(self._folder):
            self._file.seek(place * factor.nbytes)
            self._file.write(self._buffer.numpy().data)
            self._file.flush()

    def __getitem__(self, key: Hashable) -> Tensor:
        """Reads a factor into a shared buffer, so it is valid only until the next read."""
        self._file.seek(self._places[key] * self._buffer.nbytes)
        self._file.readinto(self._buffer.numpy().data)
        return self._buffer.T


def _cholesky(square: Tensor) -> Tensor:
    """The lower Cholesky factor of a positive semidefinite matrix, which it changes slightly.

    Rounding can make such a matrix indefinite, so its diagonal is padded until it factors.
    """
    diagonal = square.diagonal().clone()
    if not diagonal.isfinite().all():
        raise InputError("The states are too large for float32 sums. Choose another --data.site.")
    padding = 10 * torch.finfo(square.dtype).eps
    while padding < 2:
        square.diagonal().copy_(diagonal * (1 + padding) + 1e-30)
        lower: Tensor
        lower, failed = torch.linalg.cholesky_ex(square)
        if not failed:
            return lower
        padding *= 10
    return square.diagonal().sqrt().diag()


def solve_factored(factor: Tensor, columns: Tensor) -> Tensor:
    """(LLᵀ)⁻¹ times some `columns`. torch's `cholesky_solve` would copy the factor each time."""
    half = torch.linalg.solve_triangular(factor, columns.to(factor), upper=False)
    whole: Tensor = torch.linalg.solve_triangular(factor.mT, half, upper=True)
    return whole.to(columns)


def _solved(factor: Tensor, values: Tensor) -> Tensor:
    """`solve_factored` for values of [..., size]."""
    return solve_factored(factor.to(values.device), values.flatten(0, -2).T).T.reshape(values.shape)


def _first_inverse(loss: Objective, decay: float) -> Tensor:
    """A diagonal stand-in for the inverse Hessian: [fits, layers, 1, width + 1].

    It is small, since a first step to huge logits would leave their rounding in all later ones.
    """
    features = loss.features
    variances = features.scale.square() if features.gain is None else features.scale.sign()
    traces = (features.width * variances)[:, None].expand(-1, features.width)
    of_rows = MOST_CURVATURE * loss.strengths[:, None, None] * pad(traces, (0, 1), value=1)
    return 1 / (of_rows + decay)[:, :, None]


def _sampled(curvatures: Tensor, most_rows: float) -> Tensor:
    """Weights for the rows, [rows], that give about the same Hessian although many of them are 0.

    A light row is sampled in proportion to its curvature, and then stands for those skipped.
    """
    least = curvatures.sum() / most_rows
    totals = (curvatures / least).clamp(max=1).cumsum(0).floor()
    is_taken = totals.diff(prepend=totals.new_zeros(1)) > 0
    return curvatures.where(curvatures >= least, least * is_taken)
