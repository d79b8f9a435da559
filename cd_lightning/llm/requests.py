"""What a forward pass is asked for: reads and edits. They know nothing of labels or batches."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from cd_lightning.base.devices import to_device
from cd_lightning.llm.token_ids import TokenIds


@dataclass(frozen=True, eq=False)
class Projection:
    """A vector for each layer, which turns a token's state into one number.

    weight: [layers, width], in float32.
    """

    weight: Tensor

    def of(self, values: Tensor, layer: int) -> Tensor:
        """values: [tokens, width] -> [tokens, 1]."""
        return values.float() @ to_device(self.weight[layer, :, None], values.device)


Projections = Mapping[str, Collection[Projection | None]]
"""For each site of a pass, how its reads project it. None stands for the values as they are."""


@dataclass(frozen=True)
class Read:
    """One state per layer: the values of a site at some token positions, pooled.

    Attributes:
        positions: Counted from 0, and rising. By default the whole prompt.
        pooling: last, first, mean or max. With a projection it is each.
        projection: Gives a number for each token, so that the result is [layers, tokens].
    """

    site: str = "mlp_input"
    pooling: str = "last"
    positions: tuple[int, ...] | None = None
    projection: Projection | None = None

    def tokens(self, length: int) -> Sequence[int]:
        """The positions that the state is made of, in a prompt of `length` tokens."""
        positions = range(length) if self.positions is None else self.positions
        if self.pooling == "last":
            return positions[-1:]
        if self.pooling == "first":
            return positions[:1]
        return positions


@dataclass(frozen=True, eq=False)
class Edit:
    """Changes one layer's site at some positions, before that site is read.

    Prompts share their computation past an edit only if they have the very same `Edit` object.

    Attributes:
        vector: What is added at every position: [width]. With `replaces`, each position's new
            values: [positions, channels].
        replaces: For a patch, the channels that `vector` takes the place of.
        turns: If more than 1, the edit is made at so many layers in turn, from `layer` on, each in
            a trial of its own. `vector` then has a first axis for those, and so has the result.
    """

    layer: int
    positions: tuple[int, ...]
    vector: Tensor
    site: str = "residual"
    replaces: slice | None = None
    turns: int = 1

    def vector_at(self, position: int) -> Tensor:
        if self.replaces is None:
            return self.vector
        return self.vector.select(-2, bisect_left(self.positions, position))

    def part(self, start: int, stop: int) -> "Edit":
        """The edit with only its turns from `start` to `stop`."""
        turns = stop - start
        vector = self.vector[start] if turns == 1 else self.vector[start:stop]
        return Edit(self.layer + start, self.positions, vector, self.site, self.replaces, turns)


class Request(NamedTuple):
    """One read of a prompt under some edits. All reads of one prompt cost one pass."""

    ids: TokenIds
    read: Read = Read()
    edits: tuple[Edit, ...] = ()

    @property
    def last_read(self) -> int:
        """The position of the last token that is read."""
        return self.read.tokens(len(self.ids))[-1]

    @property
    def turns(self) -> int:
        return self.edits[0].turns if self.edits else 1

    def at_turn(self, turn: int) -> "Request":
        """The request for only one of its edit's `turns`."""
        if self.turns == 1:
            return self
        return self._replace(edits=(self.edits[0].part(turn, turn + 1),))

    def check(self, layers: int) -> None:
        """Refuses positions and layers that do not exist.

        They would be skipped silently, or read from a neighbouring prompt of the batch.
        """
        for positions in (self.read.positions, *(edit.positions for edit in self.edits)):
            if positions is None:
                continue
            is_rising = all(a < b for a, b in pairwise([-1, *positions, len(self.ids)]))
            if not positions or not is_rising:
                raise ValueError(f"{positions} are no rising positions in {len(self.ids)} tokens.")
        if not all(0 <= edit.layer <= layers - edit.turns for edit in self.edits):
            raise ValueError(f"An edit lies outside the model's {layers} layers.")
        if len(self.edits) > 1 and any(edit.turns > 1 for edit in self.edits):
            raise ValueError("An edit with several turns must be its request's only one.")


def sites_of(requests: Iterable[Request]) -> Projections:
    """All sites that the requests read or edit."""
    sites: defaultdict[str, set[Projection | None]] = defaultdict(set)
    for request in requests:
        sites[request.read.site].add(request.read.projection)
        for edit in request.edits:
            sites.setdefault(edit.site, set())
    return sites
