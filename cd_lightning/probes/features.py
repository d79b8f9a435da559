"""The training rows as a matrix per layer, and the sums over them that training needs."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import hardshrink, pad

from cd_lightning.base.devices import large_empty, widest_float
from cd_lightning.base.products import inner_products
from cd_lightning.probes.batch import ALL, Ranks, StateBatch

WIDENED_COPIES = 16  # States are widened to float64 in pieces that stay in a CPU's cache.
# Differences of this relative size come from the order of an LLM's sums, even in float32.
SAME_STATE = 1e-5
SAME_STATE_IN_64_BITS = 1e-13
CLEAR_MARGIN = 100  # A feature that varies by this many times the rounding is no noise.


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
        self._rows = rows
        self.ranks = ranks or Ranks()
        self.budget = rows.budget
        self.device = device
        self.dtype = widest_float(device)
        self.product_dtype = torch.float32
        layers, count, self.width = rows.states.shape
        self.layers = list(range(layers))
        self.gain: Tensor | None = None
        counts = [count if rank == self.ranks.index else 0 for rank in range(self.ranks.count)]
        counts = self.ranks.add_up(torch.tensor(counts, device=device)).tolist()
        self.n_rows: int = sum(counts)
        first_row = sum(counts[: self.ranks.index])
        self.own_rows = slice(first_row, first_row + count)

        # A mean that dwarfs the spread must come off 64-bit states before they are narrowed.
        self._offset = self._wide_mean() if rows.states.dtype == torch.float64 else None
        self._centre = torch.zeros(layers, self.width, dtype=torch.float32, device=device)
        self._is_constant = torch.zeros(layers, 1, 1, dtype=torch.bool, device=device)
        self._held = large_empty((layers, min(count, self.budget.held_rows), self.width), device)
        for block in rows.blocks(stop=self._held.shape[1]):
            self._held[:, block] = self._narrowed(ALL, block)

        total = torch.zeros_like(self._centre, dtype=self.dtype)
        for places, _, states in self.pieces(self.layers):
            total[places] += states.sum(1)  # torch sums pairwise, which keeps the last digits.
        self._centre = (self.ranks.add_up(total) / self.n_rows).float()
        self._held -= self._centre[:, None]
        members = pad(rows.weights > 0, (0, 0, 1, 0), value=True)  # All rows, and then each fit's.
        moments = self._moments(members.to(device))
        variances = moments[1, 0]
        varies = self.ranks.any(_varying_layers(variances.sqrt(), self.origin, rows.states.dtype))
        self._fits_moments = moments[:, 1:].where(varies[:, None], 0)
        self.scale = variances.mean(1).sqrt().where(varies, 0)
        self._is_constant = ~varies[:, None, None]
        self._held[~varies] = 0

    @property
    def origin(self) -> Tensor:
        """The mean state, [layers, width]: all that was subtracted from the states to give X."""
        centre = self._centre.to(self.dtype)
        return centre if self._offset is None else centre + self._offset.to(centre)

    def rescale(self, each_feature: bool) -> None:
        """Sets `gain` so that each fit's own rows have unit variance.

        With `each_feature`, every feature gets unit variance. Without, a layer has one gain, which
        makes its mean variance 1.
        """
        mean, square = self._fits_moments.unbind()
        variance = square - mean.square()
        variance = variance.where(variance > 1e-12 * square, 0)  # Less is rounding.
        if each_feature:
            varies = _varying_features(variance.sqrt(), self.origin, self._rows.states.dtype)
        else:
            variance = variance.mean(-1, keepdim=True).expand_as(variance)
            varies = variance > 0
        gain = variance.rsqrt().where(self.ranks.any(varies), 0)
        self.gain = gain[:, :, None].float()

    def times(self, parameters: Tensor, layers: list[int]) -> Tensor:
        """Xθ. parameters: [fits, layers, classes, width + 1] -> [fits, layers, classes, rows].

        Here and in `transposed_times`, the tensors hold only the given `layers`.
        """
        weight = self._gained(parameters[..., :-1], layers).to(self.product_dtype)
        products = parameters[..., -1:].repeat(1, 1, 1, len(self._rows.labels))
        for places, rows, states in self.pieces(layers):
            products[:, places, :, rows] += for_each_fit(weight[:, places], states)
        return products

    def transposed_times(self, values: Tensor, layers: list[int]) -> Tensor:
        """Xᵀv. values: [fits, layers, classes, rows] -> [fits, layers, classes, width + 1]."""
        total = values.new_zeros(*values.shape[:-1], self.width)
        narrow = without_denormals(values.to(self.product_dtype))
        for places, rows, states in self.pieces(layers):
            total[:, places] += for_each_fit(narrow[:, places, :, rows], states.mT)
        of_intercept = values.sum(-1, keepdim=True)
        return self.ranks.add_up(torch.cat([self._gained(total, layers), of_intercept], dim=-1))

    def pieces(
        self, layers: Sequence[int], copies: int = 1
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yields this rank's X in pieces, so small that `copies` of one fit in a block of memory.

        Each is some places in `layers`, which must ascend, some rows, and X: [layers, rows, width].
        """
        # A layer's states are read from disk far faster along with those of the other layers.
        read = slice(layers[0], layers[-1] + 1)
        blocks = self._rows.blocks(start=self._held.shape[1], layers=read)
        streamed = ((rows.start, self._read(read, rows)) for rows in blocks)
        size = max(1, self.budget.block_bytes // (4 * self.width * copies))
        runs = [list(run) for _, run in groupby(range(len(layers)), lambda at: layers[at] - at)]
        for first_row, block in chain([(0, self._held[read])], streamed):
            for start in range(0, block.shape[1], size):
                part = block[:, start : start + size]
                rows = slice(first_row + start, first_row + start + part.shape[1])
                for places in _cut(runs, size // part.shape[1]):
                    own = part.narrow(0, layers[places[0]] - read.start, len(places))
                    yield slice(places[0], places[-1] + 1), rows, own.to(self.product_dtype)

    def own_states(self, layer: int, rows: Tensor) -> Tensor:
        """X of one layer at some of this rank's rows, before any `gain`: [rows, width]."""
        is_held = rows < self._held.shape[1]
        if is_held.all():
            return self._held[layer].index_select(0, rows)
        found = self._held.new_empty(len(rows), self.width)
        found[is_held] = self._held[layer, rows[is_held]]
        found[~is_held] = self._read(slice(layer, layer + 1), rows[~is_held].cpu().numpy())[0]
        return found

    def pooled_states(self, layer: int, rows: Tensor) -> Tensor:
        """Like `own_states`, but the rows are numbered over all ranks, which all get them."""
        if self.ranks.count == 1:
            return self.own_states(layer, rows)
        is_own = (self.own_rows.start <= rows) & (rows < self.own_rows.stop)
        found = self._held.new_zeros(len(rows), self.width)
        found[is_own] = self.own_states(layer, rows[is_own] - self.own_rows.start)
        return self.ranks.add_up(found)

    def pooled(self, values: Tensor) -> Tensor:
        """Puts together the ranks' values: [any, this rank's rows] -> [any, n_rows]."""
        whole = values.new_zeros(len(values), self.n_rows)
        whole[:, self.own_rows] = values
        return self.ranks.add_up(whole)

    def _read(self, layers: slice, rows: Any) -> Tensor:
        """Reads X onto the device: [layers, rows, width], float32."""
        centred = self._narrowed(layers, rows).to(self.device) - self._centre[layers, None]
        return centred.masked_fill_(self._is_constant[layers], 0)

    def _narrowed(self, layers: slice, rows: Any) -> Tensor:
        """The states in at most 32 bits, and not yet centred: [layers, rows, width]."""
        states = self._rows.states[layers, rows]
        return states if self._offset is None else (states - self._offset[layers, None]).float()

    def _gained(self, values: Tensor, layers: list[int]) -> Tensor:
        return values if self.gain is None else values * self.gain[:, layers]

    def _moments(self, members: Tensor) -> Tensor:
        """The means of X and X². members: [sets of rows, rows] -> [2, sets, layers, width]."""
        shares = members.to(self.dtype)
        shares /= self.ranks.add_up(shares.sum(1))[:, None]
        moments = shares.new_zeros(2, len(self.layers), len(members), self.width)
        for layers, rows, states in self.pieces(self.layers, copies=WIDENED_COPIES):
            wide = states.to(self.dtype, copy=True)
            moments[0, layers] += shares[:, rows] @ wide
            moments[1, layers] += shares[:, rows] @ wide.square_()
        return self.ranks.add_up(moments).transpose(1, 2)

    def _wide_mean(self) -> Tensor:
        """The mean of 64-bit states over all ranks' rows, on the CPU: [layers, width]."""
        total = self.ranks.add_up(self._rows.total().to(self.device, self.dtype))
        return total.cpu().double() / self.n_rows


def without_denormals(per_row: Tensor) -> Tensor:
    """Sets tiny values to 0. They would be denormal in float32, which a CPU multiplies slowly.

    The rows that a probe is confident of have such residuals and curvatures.
    """
    return hardshrink(per_row, 1e-25)


def _cut(runs: list[list[int]], size: int) -> Iterator[list[int]]:
    return (run[start : start + size] for run in runs for start in range(0, len(run), size))


def for_each_fit(values: Tensor, matrices: Tensor) -> Tensor:
    """Each fit's inner products with its layer's matrix.

    values: [fits, layers, classes, k]; matrices: [layers, n, k] -> [fits, layers, classes, n].
    """
    found = inner_products(values.transpose(0, 1).flatten(1, 2), matrices)
    return torch.unflatten(found, 1, (len(values), values.shape[2])).transpose(0, 1)


def _varying_features(spreads: Tensor, means: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether each feature varies by more than the last bits of its own mean.

    spreads: [..., layers, width], the standard deviations; means: [layers, width].
    """
    last_bits = max(_same_state(dtype) / 10, torch.finfo(dtype).eps / 8)
    return spreads > last_bits * means.abs()


def _varying_layers(spreads: Tensor, means: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether each layer varies as a whole, or clearly in any one feature: [layers].

    A probe must not see states that differ only by rounding, or it would learn how the rows were
    batched. spreads, the standard deviations, and means: [layers, width].
    """
    same_state = _same_state(dtype)
    last_bit = torch.finfo(dtype).eps
    # The typical size is the median, since a few huge features would hide what the others show.
    typical = means.abs().median(1).values
    rounding = torch.maximum(same_state * _root_mean_square(means), last_bit / 2 * typical)
    as_a_whole = _root_mean_square(spreads) > rounding
    sizes = torch.maximum(means.abs(), typical[:, None])
    in_one_feature = (spreads > max(CLEAR_MARGIN * same_state, 8 * last_bit) * sizes).any(1)
    return as_a_whole | in_one_feature


def _same_state(dtype: torch.dtype) -> float:
    return SAME_STATE_IN_64_BITS if dtype == torch.float64 else SAME_STATE


def _root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean(1).sqrt()
