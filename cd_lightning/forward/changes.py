"""Applies many edits of one site and layer to a batch's values at once."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from cd_lightning.base.devices import to_device
from cd_lightning.forward.requests import Edit

_Channels = tuple[int | None, int | None] | None  # The ends of those replaced, or None to add.


class Changes:
    """The edits that some tokens of a batch get at one site and layer."""

    def __init__(self) -> None:
        self._tokens: defaultdict[_Channels, list[int]] = defaultdict(list)
        self._vectors: defaultdict[_Channels, list[Tensor]] = defaultdict(list)

    def add(self, tokens: Iterable[int], edit: Edit, position: int) -> None:
        """Gives the batch's `tokens` what `edit` does at one `position` of its prompt."""
        channels = None if edit.replaces is None else (edit.replaces.start, edit.replaces.stop)
        vector = edit.vector_at(position)
        for token in tokens:
            self._tokens[channels].append(token)
            self._vectors[channels].append(vector)

    def applied_to(self, values: Tensor) -> Tensor:
        """A changed copy of the values: [tokens, width]."""
        values = values.clone()
        for channels, tokens in self._tokens.items():
            # Under a device map, each layer has a device of its own.
            indices = to_device(torch.tensor(tokens), values.device)
            vectors = torch.stack(self._vectors[channels]).to(values.dtype)
            vectors = to_device(vectors, values.device)
            if channels is None:
                values.index_put_((indices,), vectors, accumulate=True)
            else:
                values[indices, slice(*channels)] = vectors
        return values
