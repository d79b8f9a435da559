"""The training rows as a matrix per layer, and the sums over them that training needs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from cd_lightning.base.devices import large_empty, widest_float
from cd_lightning.base.products import columns_of, inner_products
from cd_lightning.config.errors import InputError
from cd_lightning.probes.batch import ALL, Ranks, StateBatch
from cd_lightning.probes.rounding import varying_features, varying_layers

STRIPES = 12  # A Hessian's lower triangle is computed in this many stripes of columns.
NARROWEST_STRIPE = 97  # Narrower products are slow.
WIDENED_BYTES = 2**19  # A CPU widens states to float64 in pieces that stay in a core's own cache.
ROW_STEP = 128  # A kernel is made for each shape, so a Hessian's rows are padded to a multiple.


class Features:
    """The centred training states X, with an implied last column of ones.

    As many rows as the budget allows stay on the device, and the rest are read again for every
    product. The large products run in `product_dtype`, and their results are added up in the widest
    float. All ranks must create it together, and call together any method that sums over rows.

    Attributes:
        own_rows: This rank's place among the rows of all ranks, which are `n_rows`.
        scale: [layers], the root mean square of X. Where all rows are the same but for rounding,
            it is 0 and so is X, since a probe would otherwise learn how the rows were batched.
        gain: [fits, layers, 1, width], set by `rescale`. Each fit sees X times its own gain.
    """

    def __init__(self, rows: StateBatch, device: torch.device, ranks: Ranks | None = None) -> None:
        self.ranks = ranks or Ranks()
        self.budget = rows.budget
        self.dtype = widest_float(device)
        self.product_dtype = torch.float32
        self.gain: Tensor | None = None
        layers, count, width = rows.states.shape
        counts = [count if rank == self.ranks.index else 0 for rank in range(self.ranks.count)]
        counts = self.ranks.add_up(torch.tensor(counts, device=device)).tolist()
        self.n_rows: int = sum(counts)
        first_row = sum(counts[: self.ranks.index])
        self.own_rows = slice(first_row, first_row + count)
        self.centre = torch.zeros(layers, width, dtype=torch.float32, device=device)
        self._constant: list[int] = []
        # A mean that dwarfs the spread must come off 64-bit states before they are narrowed.
        self._offset = self._wide_mean(rows) if rows.states.dtype == torch.float64 else None
        self._hold(rows, self.budget.held_rows)
        self.centre = self._mean().float()
        self._held -= self.centre[:, None]
        self._moments_of_all = self._moments(torch.ones(1, count, dtype=torch.bool, device=device))
        self.scale = self._spread()
        self._constant = (self.scale == 0).nonzero()[:, 0].tolist()
        self._held[self._constant] = 0
        self._moments_of_all[:, :, self._constant] = 0

    @property
    def origin(self) -> Tensor:
        """The mean state, [layers, width]: all that was subtracted from the states to give X."""
        centre = self.centre.to(self.dtype)
        return centre if self._offset is None else centre + self._offset.to(centre)

    @property
    def holds_all(self) -> bool:
        """Whether all of this rank's rows stay on the device."""
        return self._held.shape[1] == len(self._rows.labels)

    def of_fits(self, fits: list[int]) -> "Features":
        """The same states, with only some fits' gain."""
        features = copy(self)
        features.gain = None if self.gain is None else self.gain[fits]
        return features

    def rescale(self, members: Tensor, each_feature: bool) -> None:
        """Sets `gain` so that each fit's own rows have unit variance.

        members: [fits, rows], whether a fit trains on a row. With `each_feature`, every feature
        gets unit variance. Without, a layer has one gain, which makes its mean variance 1.
        """
        is_partial = self.ranks.any(~members.all(1))
        moments = self._moments_of_all.repeat(1, len(members), 1, 1)
        if is_partial.any():
            moments[:, is_partial] = self._moments(members[is_partial])
        mean, square = moments.unbind()
        variance = square - mean.square()
        variance = variance.where(variance > 1e-12 * square, 0)  # Less is rounding.
        if each_feature:
            varies = varying_features(variance.sqrt(), self.origin, self._rows.states.dtype)
        else:
            variance = variance.mean(-1, keepdim=True).expand_as(variance)
            varies = variance > 0
        gain = variance.rsqrt().where(self.ranks.any(varies), 0)
        self.gain = gain[:, :, None].float()

    def times(self, parameters: Tensor, layer_subset: Sequence[int] | None = None) -> Tensor:
        """Xθ. parameters: [fits, layers, classes, width + 1] -> [fits, layers, classes, rows].

        Here and in `transposed_times`, a `layer_subset` names the layers that the tensors hold.
        """
        weight = self._gained(parameters[..., :-1], layer_subset).to(self.product_dtype)
        products = parameters[..., -1:].repeat(1, 1, 1, len(self._rows.labels))
        for places, rows, block in self._pieces(layer_subset):
            products[:, places, :, rows] += _for_each_fit(weight[:, places], block)
        return products

    def transposed_times(self, values: Tensor, layer_subset: Sequence[int] | None = None) -> Tensor:
        """Xᵀv. values: [fits, layers, classes, rows] -> [fits, layers, classes, width + 1]."""
        total = values.new_zeros(*values.shape[:-1], self.centre.shape[1])
        for places, rows, block in self._pieces(layer_subset):
            narrow = _without_denormals(values[:, places, :, rows]).to(self.product_dtype)
            total[:, places] += _for_each_fit(narrow, block.mT)
        return self.ranks.add_up(
            torch.cat([self._gained(total, layer_subset), values.sum(-1, keepdim=True)], dim=-1)
        )

    def gram_times(self, vectors: Tensor) -> Tensor:
        """XᵀXv for each vector v, with the first fit's gain.

        vectors: [count, width] -> [layers, count, width].
        """
        gain = torch.ones_like(self.centre[:, None]) if self.gain is None else self.gain[0]
        scaled = vectors * gain
        total = torch.zeros_like(scaled)
        for layers, _, block in self._pieces(None):
            narrow = block.float()
            total[layers].baddbmm_(scaled[layers] @ narrow.mT, narrow)
        return self.ranks.add_up(total.mul_(gain))

    def grams(self, row_weights: Mapping[int, Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Yields each given layer with its XᵀDX, [width + 1, width + 1], with the first fit's gain.

        `row_weights` has each layer's diagonal of D: [rows]. Only the lower triangle is filled,
        which is all that Cholesky reads.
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
                    states = block[layer - first]
                    root = root[rows]
                    gain = None if self.gain is None else self.gain[0, layer]
                    _add_gram(totals[layer], states, root, gain)
            for layer in roots:
                yield layer, self.ranks.add_up(totals.pop(layer)).T  # By columns, as LAPACK likes.

    def layer_rows(self, layer: int, rows: Tensor) -> Tensor:
        """X of one layer at some of this rank's rows, before any `gain`: [rows, width]."""
        is_held = rows < self._held.shape[1]
        if is_held.all():
            return self._held[layer, rows]
        found = self.centre.new_zeros(len(rows), self.centre.shape[1])
        found[is_held] = self._held[layer, rows[is_held]]
        if layer not in self._constant:
            states = self._read(slice(layer, layer + 1), rows[~is_held].numpy())[0]
            found[~is_held] = states - self.centre[layer]
        return found

    def whole_layer(self, layer: int) -> Tensor:
        """X of one layer for all ranks' rows, before any `gain`: [n_rows, width]. Read only."""
        if self.holds_all:
            return self.of_all_ranks(self._held[layer])
        return self.of_all_ranks(self.layer_rows(layer, torch.arange(len(self._rows.labels))))

    def of_all_ranks(self, values: Tensor) -> Tensor:
        """Puts together the ranks' values: [this rank's rows, any] -> [n_rows, any]."""
        if self.ranks.count == 1:
            return values
        whole = values.new_zeros(self.n_rows, values.shape[1])
        whole[self.own_rows] = values
        return self.ranks.add_up(whole)

    def _hold(self, rows: StateBatch, most: int) -> None:
        """Copies up to `most` rows to the device, where they stay."""
        self._rows = rows
        layers, count, width = rows.states.shape
        self._held = large_empty((layers, min(count, most), width), self.centre.device)
        for block in rows.blocks(stop=self._held.shape[1]):
            self._held[:, block] = self._read(ALL, block)

    def _read(self, layers: slice, rows: Any) -> Tensor:
        """Reads states onto the device: [layers, rows, width]. Only float64 is narrowed."""
        states = self._rows.states[layers, rows]
        if self._offset is not None:
            states = (states - self._offset[layers, None]).float()
        return states.to(self.centre.device)

    def _gained(self, values: Tensor, layer_subset: Sequence[int] | None) -> Tensor:
        if self.gain is None:
            return values
        layers = ALL if layer_subset is None else layer_subset
        return values * self.gain[:, layers]

    def _pieces(
        self, layer_subset: Sequence[int] | None, most_bytes: float = math.inf
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yields X in pieces of consecutive layers, each [layers, rows, width] in `product_dtype`.

        Each piece comes after its positions in `layer_subset`, which must be ascending, and its
        rows. It is no larger than a block, or than `most_bytes`.
        """
        layers = range(len(self.centre)) if layer_subset is None else layer_subset
        if not layers:
            return
        runs = [list(run) for _, run in groupby(range(len(layers)), lambda at: layers[at] - at)]
        span = slice(layers[0], layers[-1] + 1)
        most_rows = max(1, int(min(most_bytes, self.budget.block_bytes)) // self.centre[0].nbytes)
        for first_row, block in chain([(0, self._held[span])], self._streamed(span)):
            for start in range(0, block.shape[1], most_rows):
                part = block[:, start : start + most_rows]
                rows = slice(first_row + start, first_row + start + part.shape[1])
                for places in _cut(runs, most_rows // part.shape[1]):
                    own = part.narrow(0, layers[places[0]] - layers[0], len(places))
                    yield slice(places[0], places[-1] + 1), rows, own.to(self.product_dtype)

    def _blocks(self, layers: slice = ALL) -> Iterator[tuple[slice, Tensor]]:
        """Yields each block's rows and its X: [layers, rows, width], float32."""
        held = self._held.shape[1]
        for rows in self._rows.blocks(stop=held, layers=layers):
            yield rows, self._held[layers, rows]
        for first_row, block in self._streamed(layers):
            yield slice(first_row, first_row + block.shape[1]), block

    def _streamed(self, layers: slice) -> Iterator[tuple[int, Tensor]]:
        """Reads the rows that are not held. Yields each block's first row, and its X."""
        numbers = range(len(self.centre))[layers]
        for rows in self._rows.blocks(start=self._held.shape[1], layers=layers):
            block = self._read(layers, rows) - self.centre[layers, None]
            for layer in self._constant:
                if layer in numbers:
                    block[layer - numbers.start] = 0
            yield rows.start, block

    def _mean(self) -> Tensor:
        total = torch.zeros_like(self.centre, dtype=self.dtype)
        for layers, _, block in self._pieces(None):
            total[layers] += block.sum(1)  # torch sums pairwise, which keeps float32's last digits.
        return self.ranks.add_up(total) / self.n_rows

    def _moments(self, members: Tensor) -> Tensor:
        """The means of X and X². members: [sets of rows, rows] -> [2, sets, layers, width]."""
        shares = members.to(self.dtype)
        shares /= self.ranks.add_up(shares.sum(1))[:, None]
        moments = shares.new_zeros(2, len(self.centre), len(members), self.centre.shape[1])
        most_bytes = WIDENED_BYTES if self.centre.is_cpu else math.inf
        for layers, rows, block in self._pieces(None, most_bytes):
            wide = block.to(self.dtype, copy=True)
            own = shares[:, rows].expand(len(wide), -1, -1)
            moments[0, layers].baddbmm_(own, wide)
            moments[1, layers].baddbmm_(own, wide.square_())
        return self.ranks.add_up(moments).transpose(1, 2)

    def _wide_mean(self, rows: StateBatch) -> Tensor:
        """The mean of 64-bit states over all ranks' rows, on the CPU: [layers, width]."""
        total = torch.zeros(self.centre.shape, dtype=torch.float64)
        for block in rows.blocks():
            total += rows.states[ALL, block].sum(1)
        total = self.ranks.add_up(total.to(self.centre.device, self.dtype))
        return total.cpu().double() / self.n_rows

    def _spread(self) -> Tensor:
        """Each layer's root mean square of X, or 0 where that is only rounding: [layers]."""
        variances = self._moments_of_all[1, 0]
        varies = varying_layers(variances.sqrt(), self.origin, self._rows.states.dtype)
        return variances.mean(1).sqrt().where(self.ranks.any(varies), 0)


def check_summable(sums: Tensor) -> None:
    if not sums.isfinite().all():
        raise InputError("The states are too large for float32 sums. Choose another --data.site.")


def _cut(runs: list[list[int]], size: int) -> Iterator[list[int]]:
    return (run[start : start + size] for run in runs for start in range(0, len(run), size))


def _for_each_fit(values: Tensor, matrices: Tensor) -> Tensor:
    """Each fit's inner products with its layer's matrix.

    values: [fits, layers, classes, k]; matrices: [layers, n, k] -> [fits, layers, classes, n].
    """
    found = inner_products(values.transpose(0, 1).flatten(1, 2), matrices)
    return torch.unflatten(found, 1, (len(values), values.shape[2])).transpose(0, 1)


def _add_gram(total: Tensor, states: Tensor, roots: Tensor, gain: Tensor | None) -> None:
    """Adds the upper triangle of AᵀA to `total`: [width + 1, width + 1].

    A is `states`, [rows, width], times the `gain`, with a last column of ones, and each row times
    its `roots`: [rows].
    """
    size = len(total)
    kept = roots.nonzero()[:, 0]
    count = len(kept)
    padding = -count % ROW_STEP if count > ROW_STEP else 0
    rows = states.new_empty(count + padding, size)
    rows[count:] = 0
    rows[:count, -1] = roots[kept]
    torch.mul(states.index_select(0, kept), rows[:count, -1:], out=rows[:count, :-1])
    if gain is not None:
        rows[:, :-1] *= gain
    columns = columns_of(rows)
    stripe = max(NARROWEST_STRIPE, math.ceil(size / STRIPES))
    for start in range(0, size, stripe):
        part = slice(start, start + stripe)
        total[part, start:] += inner_products(columns[None, part], columns[None, start:])[0]


def _without_denormals(per_row: Tensor) -> Tensor:
    """Sets tiny values to 0. They would be denormal in float32, which a CPU multiplies slowly.

    The rows that a probe is confident of have such residuals and curvatures.
    """
    return hardshrink(per_row, 1e-25)
