"""Every layer's linear probe, as one module."""

import torch
from torch import Tensor, nn

from cd_lightning.probes.rows import ALL


class ProbeStack(nn.Module):
    """weight: [fits, layers, classes, width]; bias: [fits, layers, classes].

    Two labels need one logit, so `classes` is 1 for them. The probes act on states minus `centre`,
    which moves the free intercept and nothing else.
    """

    centre: Tensor

    def __init__(
        self, fits: int, layers: int, classes: int, width: int, dtype: torch.dtype = torch.float64
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(fits, layers, classes, width, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(fits, layers, classes, dtype=dtype))
        self.register_buffer("centre", torch.zeros(layers, width, dtype=torch.float32))

    def forward(self, states: Tensor, layers: slice = ALL) -> Tensor:
        """states: [those layers, rows, width] -> logits: [fits, layers, classes, rows]."""
        centred = states.to(self.weight.dtype) - self.centre[layers, None]
        products = torch.einsum("flcw,lrw->flcr", self.weight[:, layers], centred)
        return products + self.bias[:, layers, :, None]

    def for_raw_states(self) -> dict[str, Tensor]:
        """The first fit in float32, with the centre taken into the bias after the rounding."""
        weight = self.weight[0].detach().float()
        shift = (weight.to(self.bias.dtype) * self.centre[:, None]).sum(-1)
        return {"weight": weight, "bias": (self.bias[0].detach() - shift).float()}

    def flat(self) -> Tensor:
        return joined(self.weight, self.bias)


def joined(weight: Tensor, bias: Tensor) -> Tensor:
    """A copy of both as one: [fits, layers, classes, width + 1], the intercept last."""
    return torch.cat([weight, bias[..., None]], dim=-1).detach()


def parted(flat: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `joined`: views of the weight's part and of the bias's."""
    return flat[..., :-1], flat[..., -1]
