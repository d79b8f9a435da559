"""The training rows as a matrix per layer, and the sums over them that training needs."""

import torch
from torch import Tensor
from torch.nn.functional import hardshrink, pad

from cd_lightning.probes.rows import AllReduce, Rows, single_rank, widest_float

SAME_STATE = 1e-5  # Relative differences below this are the LLM's rounding.


class Features:
    """Centred states X, in chunks on one device, with an implied last column of ones.

    The large products run in `product_dtype`, and their results are added up in the widest float.
    """

    def __init__(
        self, rows: Rows, device: torch.device, all_reduce: AllReduce = single_rank
    ) -> None:
        self.all_reduce = all_reduce
        self.dtype = widest_float(device)
        self.product_dtype = torch.float32
        self.n_rows = int(all_reduce(torch.tensor(len(rows.labels), device=device)))
        totals = [_column_sums(chunk, self.dtype) for chunk in rows.chunks(device)]
        self.centre = (self._add_up(totals) / self.n_rows).float()
        self._chunks = [
            (chunk - self.centre[:, None]).contiguous() for chunk in rows.chunks(device)
        ]

    def times(self, parameters: Tensor) -> Tensor:
        """Xθ. parameters: [fits, layers, classes, width + 1] -> [fits, layers, classes, rows]."""
        weight = parameters[..., :-1].to(self.product_dtype)
        products = [
            torch.einsum("flcw,lrw->flcr", weight, chunk.to(weight.dtype)) for chunk in self._chunks
        ]
        return torch.cat(products, dim=-1) + parameters[..., -1:]

    def transposed_times(self, values: Tensor) -> Tensor:
        """Xᵀv. values: [fits, layers, classes, rows] -> [fits, layers, classes, width + 1]."""
        pieces = self._by_chunk(_flushed(values).to(self.product_dtype))
        total = values.new_zeros(*values.shape[:-1], self.centre.shape[1])
        for piece, chunk in zip(pieces, self._chunks, strict=True):
            total += torch.einsum("flcr,lrw->flcw", piece, chunk.to(piece.dtype))
        return self.all_reduce(torch.cat([total, values.sum(-1, keepdim=True)], dim=-1))

    def gram(self, layer: int, row_weights: Tensor | None = None) -> Tensor:
        """One layer's XᵀDX, with `row_weights`, [rows], as D: [width + 1, width + 1], float32."""
        size = self.centre.shape[1] + 1
        total = self.centre.new_zeros(size, size)
        roots = (
            None if row_weights is None else self._by_chunk(_flushed(row_weights).sqrt().float())
        )
        for index, chunk in enumerate(self._chunks):
            rows = pad(chunk[layer], (0, 1), value=1)
            if roots is not None:
                rows *= roots[index][:, None]
            total.addmm_(rows.T, rows)
        return self.all_reduce(total)

    def scale(self) -> Tensor:
        """Root mean square of the centred states: [layers]. It is 0 where all rows are the same."""
        squares = [torch.stack([layer.square().sum() for layer in chunk]) for chunk in self._chunks]
        spread = (self._add_up(squares) / self.n_rows / self.centre.shape[1]).sqrt()
        return spread.where(spread > SAME_STATE * self.centre.square().mean(1).sqrt(), 0)

    def _by_chunk(self, per_row: Tensor) -> tuple[Tensor, ...]:
        return tuple(per_row.split([chunk.shape[1] for chunk in self._chunks], dim=-1))

    def _add_up(self, parts: list[Tensor]) -> Tensor:
        return self.all_reduce(torch.stack(parts).sum(0))


def _flushed(per_row: Tensor) -> Tensor:
    """Confident rows' values would be denormal in float32, which a CPU multiplies slowly."""
    return hardshrink(per_row, 1e-25)


def _column_sums(chunk: Tensor, dtype: torch.dtype) -> Tensor:
    # Layer by layer, since a sum in another dtype first copies its whole input.
    return torch.stack([layer.sum(0, dtype=dtype) for layer in chunk])
