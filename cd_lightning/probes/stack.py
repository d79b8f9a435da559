"""Every layer's probe, as one module."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cd_lightning.config.errors import InputError
from cd_lightning.probes.batch import ALL

HIDDEN = 64
# An MLP starts at this share of the usual random weights, since the penalty must wear most down.
INITIAL_SCALE = 0.3
# States count as transposed if transposing cuts their distance to the centres below this share.
TRANSPOSED_RATIO = 0.85


class ProbeStack(nn.Module):
    """Linear probes for every fit and layer.

    weight: [fits, layers, classes, width]; bias: [fits, layers, classes].

    Two labels need one logit, so `classes` is 1 for them.

    Attributes:
        centre: [layers, width], subtracted from the states. It only moves the free intercept.
        gain: [fits, layers, 1, width], by which the centred states are multiplied to standardize.
        chosen: [parts, 2, layers], the index of the fit that answers for the real and for the
            shuffled labels, or -1 if there is none.
    """

    centre: Tensor
    gain: Tensor
    chosen: Tensor

    def __init__(
        self,
        fits: int,
        layers: int,
        classes: int,
        width: int,
        dtype: torch.dtype = torch.float64,
        parts: int = 1,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(fits, layers, classes, width, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(fits, layers, classes, dtype=dtype))
        self.register_buffer("centre", torch.zeros(layers, width, dtype=dtype))
        self.register_buffer("gain", torch.ones(fits, layers, 1, width, dtype=torch.float32))
        self.register_buffer("chosen", torch.zeros(parts, 2, layers, dtype=torch.long))

    @property
    def outputs(self) -> int:
        return self.bias.shape[-1]

    def forward(self, states: Tensor, layers: slice = ALL) -> Tensor:
        """states: [layers, rows, width] -> logits: [fits, layers, classes, rows]."""
        centred = states.to(self.weight.dtype) - self.centre[layers, None].to(self.weight.dtype)
        weight = self.weight[:, layers] * self.gain[:, layers].to(self.weight.dtype)
        return torch.einsum("flcw,lrw->flcr", weight, centred) + self.bias[:, layers, :, None]

    def check_layout(self, states: Tensor) -> None:
        """Refuses states that are not [layers, rows, width], which might broadcast."""
        layers, width = self.centre.shape
        fits = states.ndim == 3 and (states.shape[0], states.shape[2]) == (layers, width)
        if fits and states.shape[1] == layers > 1:
            # With as many rows as layers the shape cannot tell, but states lie near their centre.
            own, swapped = (
                (each - self.centre[:, None]).norm() for each in (states, states.transpose(0, 1))
            )
            fits = bool(TRANSPOSED_RATIO * own <= swapped)
        if not fits:
            raise InputError(
                f"The probes take states of [layers, rows, width], here [{layers}, any, {width}], "
                f"and these, of {list(states.shape)}, are not. hidden_states gives "
                "[rows, layers, width], so pass its states.transpose(0, 1)."
            )

    def answers(self, states: Tensor, parts: Tensor | None = None, layers: slice = ALL) -> Tensor:
        """The chosen probes' logits for real and for shuffled labels: [2, layers, classes, rows].

        states: [layers, rows, width]; parts: [rows], the part whose probes answer each row, by
        default 0.
        """
        logits = self(states, layers)
        parts = self.chosen.new_zeros(states.shape[1]) if parts is None else parts
        fits = self.chosen[parts, :, layers].permute(1, 2, 0)[:, :, None].clamp(min=0)
        answers: Tensor = logits.gather(0, fits.expand(-1, -1, logits.shape[2], -1))
        return answers

    def for_raw_states(self, tolerance: float) -> dict[str, Tensor]:
        """Part 0's probes in float32, for states that are neither centred nor standardized.

        The centre is folded into the bias after the weights are rounded. The bias stays float64
        if float32 would move an output by more than `tolerance`.
        """
        weight = (self._chosen_values(self.weight) * self._chosen_values(self.gain)).float()
        shift = (weight.double() * self.centre.cpu()[:, None]).sum(-1)
        bias = self._chosen_values(self.bias) - shift
        fits_in_32_bits = bool(((bias.float() - bias).abs() < tolerance).all())
        return {"weight": weight, "bias": bias.float() if fits_in_32_bits else bias}

    def flat(self) -> Tensor:
        return joined(self.weight, self.bias)

    def _chosen_values(self, values: Tensor) -> Tensor:
        """Each layer's values in part 0's chosen fit: [fits, layers, ...] -> [layers, ...]."""
        return values.detach().cpu()[self.chosen[0, 0].cpu(), torch.arange(len(self.centre))]


class MlpStack(ProbeStack):
    """Probes with one hidden layer of ReLUs, which `weight` and `bias` feed.

    Every fit and layer starts from the same random weights.
    """

    def __init__(
        self, fits: int, layers: int, classes: int, width: int, parts: int = 1, seed: int = 0
    ) -> None:
        super().__init__(fits, layers, HIDDEN, width, torch.float32, parts)
        generator = torch.Generator().manual_seed(seed)
        first, second = (
            torch.randn(outputs, inputs, generator=generator, dtype=torch.float32) / inputs**0.5
            for outputs, inputs in ((HIDDEN, width), (classes, HIDDEN))
        )
        self.weight.data.copy_(INITIAL_SCALE * first)
        self.head_weight = nn.Parameter(second.repeat(fits, layers, 1, 1))
        self.head_bias = nn.Parameter(torch.zeros(fits, layers, classes, dtype=torch.float32))

    @property
    def outputs(self) -> int:
        return self.head_bias.shape[-1]

    def forward(self, states: Tensor, layers: slice = ALL) -> Tensor:
        return self.head(super().forward(states, layers), layers)

    def head(self, hidden: Tensor, layers: slice = ALL) -> Tensor:
        """The logits from `hidden`: [fits, layers, HIDDEN, rows], taken before the ReLU."""
        return self.head_weight[:, layers] @ hidden.relu() + self.head_bias[:, layers, :, None]

    def for_raw_states(self, tolerance: float) -> dict[str, Tensor]:
        hidden = super().for_raw_states(tolerance)
        return {
            **{f"hidden_{name}": each for name, each in hidden.items()},
            "output_weight": self._chosen_values(self.head_weight).float(),
            "output_bias": self._chosen_values(self.head_bias).float(),
        }


def stack_for(stored: Mapping[str, Tensor]) -> ProbeStack:
    """An untrained stack of the right kind and shape to load a state dictionary into."""
    fits, layers, classes, width = stored["weight"].shape
    parts = len(stored["chosen"])
    if "head_bias" in stored:
        return MlpStack(fits, layers, stored["head_bias"].shape[-1], width, parts)
    return ProbeStack(fits, layers, classes, width, stored["weight"].dtype, parts)


def joined(weight: Tensor, bias: Tensor) -> Tensor:
    """A copy of the weight with the bias as its last column: [fits, layers, classes, width + 1]."""
    return torch.cat([weight, bias[..., None]], dim=-1).detach()


def split_parameters(flat: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `joined`: views of the weight's part and of the bias's."""
    return flat[..., :-1], flat[..., -1]
