"""The training rows as a matrix per layer, and the sums over them that training needs."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from cd_lightning.base.devices import large_empty, widest_float
from cd_lightning.base.products import inner_products
from cd_lightning.config.errors import InputError
from cd_lightning.probes.batch import ALL, Ranks, StateBatch
from cd_lightning.probes.rounding import varying_features, varying_layers

STRIPES, NARROWEST_STRIPE = 12, 97  # Of a triangle. Narrower products are slow.
ROW_STEP = 128  # A kernel is made for each shape, so a Hessian's rows are filled up to a multiple.


class Features:
    """Centred states X, with an implied last column of ones.

    As many rows as allowed stay on the device, and the rest are read again for every product. The
    large products run in `product_dtype`, and their results are added up in the widest float.

    `scale`, [layers], is the root mean square of X. Where all rows are the same but for rounding,
    it is 0 and so is X, since a probe would otherwise learn how the rows were batched. After
    `rescale`, each fit sees X times its own `gain`: [fits, layers, 1, width].
    """

    def __init__(self, rows: StateBatch, device: torch.device, ranks: Ranks | None = None) -> None:
        self.ranks = ranks or Ranks()
        self.budget = rows.budget
        self.dtype = widest_float(device)
        self.product_dtype = torch.float32
        self.gain: Tensor | None = None
        layers, count, width = rows.states.shape
        self.n_rows = int(self.ranks.add_up(torch.tensor(count, device=device)))
        self.centre = torch.zeros(layers, width, dtype=torch.float32, device=device)
        self._constant: list[int] = []
        # A mean that dwarfs the spread must come off 64-bit states before they are narrowed.
        self._offset = self._wide_mean(rows) if rows.states.dtype == torch.float64 else None
        self._hold(rows, self.budget.held_rows)
        self.centre = self._mean().float()
        self._held -= self.centre[:, None]
        self.scale = self._spread()
        self._constant = (self.scale == 0).nonzero()[:, 0].tolist()
        self._held[self._constant] = 0

    @property
    def origin(self) -> Tensor:
        """The mean state, [layers, width]: all that was subtracted from the states to give X."""
        centre = self.centre.to(self.dtype)
        return centre if self._offset is None else centre + self._offset.to(centre)

    def of_other_rows(self, rows: StateBatch) -> "Features":
        """Those rows under this centre and gain. They stay on the device as far as room is left."""
        other = copy(self)
        other._hold(rows, self.budget.held_rows - self._held.shape[1])
        other._held -= self.centre[:, None]
        other._held[self._constant] = 0
        return other

    def rescale(self, members: Tensor, each_feature: bool) -> None:
        """Each feature, or each layer's mean, to unit variance on `members`: [fits, rows]."""
        shares = members.to(self.dtype)
        shares /= self.ranks.add_up(shares.sum(1))[:, None]
        moments = shares.new_zeros(2, len(members), *self.centre.shape)
        for rows, block in self._blocks():
            wide = block.to(self.dtype)
            moments[0] += torch.einsum("fr,lrw->flw", shares[:, rows], wide)
            moments[1] += torch.einsum("fr,lrw->flw", shares[:, rows], wide.square())
        mean, square = self.ranks.add_up(moments)
        variance = (square - mean.square()).where(square - mean.square() > 1e-12 * square, 0)
        if each_feature:
            varies = varying_features(variance.sqrt(), self.origin, self._rows.states.dtype)
        else:
            variance = variance.mean(-1, keepdim=True).expand_as(variance)
            varies = variance > 0
        gain = variance.rsqrt().where(self.ranks.any(varies), 0)
        self.gain = gain[:, :, None].float()

    def times(self, parameters: Tensor, only: Sequence[int] | None = None) -> Tensor:
        """Xθ. parameters: [fits, layers, classes, width + 1] -> [fits, layers, classes, rows].

        Here and in `transposed_times`, the layers are `only` those, if they are given.
        """
        weight = self._gained(parameters[..., :-1], only).to(self.product_dtype)
        products = parameters[..., -1:].repeat(1, 1, 1, len(self._rows.labels))
        for places, rows, block in self._pieces(only):
            products[:, places, :, rows] += _for_each_fit(weight[:, places], block)
        return products

    def transposed_times(self, values: Tensor, only: Sequence[int] | None = None) -> Tensor:
        """Xᵀv. values: [fits, layers, classes, rows] -> [fits, layers, classes, width + 1]."""
        total = values.new_zeros(*values.shape[:-1], self.centre.shape[1])
        for places, rows, block in self._pieces(only):
            narrow = _without_denormals(values[:, places, :, rows]).to(self.product_dtype)
            total[:, places] += _for_each_fit(narrow, block.mT)
        return self.ranks.add_up(
            torch.cat([self._gained(total, only), values.sum(-1, keepdim=True)], dim=-1)
        )

    def longest(self) -> Tensor:
        """The largest norm of a row, on any rank, as each fit sees it: [fits or 1, layers]."""
        gains = [None] if self.gain is None else list(self.gain)
        found = self.centre.new_zeros(len(gains), len(self.centre))
        for _, block in self._blocks():
            seen = (block if gain is None else block * gain for gain in gains)
            found = found.maximum(torch.stack([each.norm(dim=2).amax(1) for each in seen]))
        return self.ranks.largest(found)

    def gram_times(self, vectors: Tensor) -> Tensor:
        """[count, width] -> their images under XᵀX, in the first fit's scale: [layers, those]."""
        gain = torch.ones_like(self.centre[:, None]) if self.gain is None else self.gain[0]
        scaled = vectors * gain
        total = torch.zeros_like(scaled)
        for layers, _, block in self._pieces(None):
            total[layers].baddbmm_(scaled[layers] @ block.mT, block)
        return self.ranks.add_up(total.mul_(gain))

    def grams(self, row_weights: Mapping[int, Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Each given layer's XᵀDX, with its weights, [rows], as D, in the first fit's scale.

        Only the lower triangle is filled, which is all that Cholesky reads.
        """
        size = self.centre.shape[1] + 1
        for _, group in groupby(sorted(row_weights), lambda layer: layer // self.budget.hessians):
            roots = {
                layer: _without_denormals(row_weights[layer]).sqrt().float() for layer in group
            }
            totals = {layer: self.centre.new_zeros(size, size) for layer in roots}
            first = min(roots)
            for rows, block in self._blocks(slice(first, max(roots) + 1)):
                for layer, root in roots.items():
                    own, root = block[layer - first], root[rows]
                    if not root.all():
                        own, root = own[root > 0], root[root > 0]
                    own = own if self.gain is None else own * self.gain[0, layer]
                    _add_gram(totals[layer], own, root)
            for layer in roots:
                yield layer, self.ranks.add_up(totals.pop(layer))

    def layer_rows(self, layer: int, rows: Tensor) -> Tensor:
        """X of one layer at some of this rank's rows, before any `gain`: [those rows, width]."""
        is_held = rows < self._held.shape[1]
        if is_held.all():
            return self._held[layer, rows]
        found = self.centre.new_zeros(len(rows), self.centre.shape[1])
        found[is_held] = self._held[layer, rows[is_held]]
        if layer not in self._constant:
            states = self._read(slice(layer, layer + 1), rows[~is_held].numpy())[0]
            found[~is_held] = states - self.centre[layer]
        return found

    def _hold(self, rows: StateBatch, most: int) -> None:
        (layers, count, width), self._rows = rows.states.shape, rows
        self._held = large_empty((layers, min(count, most), width), self.centre.device)
        for block in rows.blocks(stop=self._held.shape[1]):
            self._held[:, block] = self._read(ALL, block)

    def _read(self, layers: slice, rows: Any) -> Tensor:
        """Some states on the device, in at most 32 bits. 16 bits travel as they are."""
        states = self._rows.states[layers, rows]
        if self._offset is not None:
            states = (states - self._offset[layers, None]).float()
        return states.to(self.centre.device)

    def _gained(self, values: Tensor, only: Sequence[int] | None) -> Tensor:
        return values if self.gain is None else values * self.gain[:, ALL if only is None else only]

    def _pieces(self, only: Sequence[int] | None) -> Iterator[tuple[slice, slice, Tensor]]:
        """Neighbours' places in `only`, which must rise, some rows, and X in `product_dtype`."""
        only = range(len(self.centre)) if only is None else only
        runs = [list(run) for _, run in groupby(range(len(only)), lambda at: only[at] - at)]
        for rows, block in self._blocks(slice(only[0], only[-1] + 1)) if only else ():
            for run in runs:
                own = block.narrow(0, only[run[0]] - only[0], len(run))
                yield slice(run[0], run[-1] + 1), rows, own.to(self.product_dtype)

    def _blocks(self, layers: slice = ALL) -> Iterator[tuple[slice, Tensor]]:
        """Some rows, and their X: [layers, those rows, width], float32."""
        held = self._held.shape[1]
        for rows in self._rows.blocks(stop=held, layers=layers):
            yield rows, self._held[layers, rows]
        numbers = range(len(self.centre))[layers]
        for rows in self._rows.blocks(start=held, layers=layers):
            block = self._read(layers, rows) - self.centre[layers, None]
            for layer in self._constant:
                if layer in numbers:
                    block[layer - numbers.start] = 0
            yield rows, block

    def _mean(self) -> Tensor:
        total = torch.zeros_like(self.centre, dtype=self.dtype)
        for _, block in self._blocks():
            total += block.sum(1)  # In pairs, and so good to the last digits of float32.
        return self.ranks.add_up(total) / self.n_rows

    def _wide_mean(self, rows: StateBatch) -> Tensor:
        """The mean of 64-bit states over all ranks' rows, on the CPU: [layers, width]."""
        total = torch.zeros(self.centre.shape, dtype=torch.float64)
        for block in rows.blocks():
            total += rows.states[ALL, block].sum(1)
        total = self.ranks.add_up(total.to(self.centre.device, self.dtype))
        return total.cpu().double() / self.n_rows

    def _spread(self) -> Tensor:
        total = torch.zeros_like(self.centre, dtype=self.dtype)
        for _, block in self._blocks():
            total += block.to(self.dtype).square().sum(1)
        variances = self.ranks.add_up(total) / self.n_rows
        varies = varying_layers(variances.sqrt(), self.origin, self._rows.states.dtype)
        return variances.mean(1).sqrt().where(self.ranks.any(varies), 0)


def check_summable(sums: Tensor) -> None:
    if not sums.isfinite().all():
        raise InputError("The states are too large for float32 sums. Choose another --data.site.")


def _for_each_fit(values: Tensor, matrices: Tensor) -> Tensor:
    """[fits, layers, classes, k] and [layers, n, k] -> [fits, layers, classes, n]."""
    found = inner_products(values.transpose(0, 1).flatten(1, 2), matrices)
    return torch.unflatten(found, 1, (len(values), values.shape[2])).transpose(0, 1)


def _add_gram(total: Tensor, rows: Tensor, roots: Tensor) -> None:
    """Adds the lower triangle of AᵀA, where A is `rows`, with a last column of ones, × `roots`."""
    size = len(total)
    count = len(rows)
    columns = rows.new_zeros(1, size, count + (-count % ROW_STEP if count > ROW_STEP else 0))
    columns[0, :-1, :count], columns[0, -1, :count] = rows.T, 1
    columns[0, :, :count] *= roots
    stripe = max(NARROWEST_STRIPE, -(-size // STRIPES))
    for start in range(0, size, stripe):
        part = slice(start, start + stripe)
        total[start:, part] += inner_products(columns[:, start:], columns[:, part])[0]


def _without_denormals(per_row: Tensor) -> Tensor:
    """Confident rows' values would be denormal in float32, which a CPU multiplies slowly."""
    return hardshrink(per_row, 1e-25)
