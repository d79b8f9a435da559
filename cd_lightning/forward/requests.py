"""What a forward pass is asked for: reads and edits, which say nothing of labels or batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from cd_lightning.llm.token_ids import TokenIds


@dataclass(frozen=True)
class Read:
    """One state per layer: the values of a site at some token positions, pooled.

    Attributes:
        positions: Counted from 0, and rising. By default the whole prompt.
        pooling: last, first, mean or max.
    """

    site: str = "mlp_input"
    pooling: str = "last"
    positions: tuple[int, ...] | None = None

    def tokens(self, length: int) -> Sequence[int]:
        """The positions that the state is made of, in a prompt of that length."""
        positions = range(length) if self.positions is None else self.positions
        return {"last": positions[-1:], "first": positions[:1]}.get(self.pooling, positions)


@dataclass(frozen=True, eq=False)
class Edit:
    """Adds `vector`, [width], to one layer's site at some positions, before that site is read.

    Prompts share their computation past an edit only if they have the very same `Edit` object.
    """

    layer: int
    positions: tuple[int, ...]
    vector: Tensor
    site: str = "residual"


class Request(NamedTuple):
    """One read of a prompt under some edits. All reads of one prompt cost one pass."""

    ids: TokenIds
    read: Read = Read()
    edits: tuple[Edit, ...] = ()

    @property
    def last_read(self) -> int:
        """The position of the last token that is read."""
        return self.read.tokens(len(self.ids))[-1]

    def check(self, layers: int) -> None:
        """Refuses places that do not exist, which would be skipped or read in a neighbour."""
        for positions in (self.read.positions, *(edit.positions for edit in self.edits)):
            if positions is not None and not (
                positions and all(a < b for a, b in pairwise([-1, *positions, len(self.ids)]))
            ):
                raise ValueError(f"{positions} are no rising positions in {len(self.ids)} tokens.")
        if not all(0 <= edit.layer < layers for edit in self.edits):
            raise ValueError(f"An edit lies outside the model's {layers} layers.")


def sites_of(requests: Iterable[Request]) -> set[str]:
    return {site for _, read, edits in requests for site in (read.site, *(e.site for e in edits))}
