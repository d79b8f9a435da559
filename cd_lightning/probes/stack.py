"""Every layer's probe, as one module."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cd_lightning.config.errors import InputError
from cd_lightning.probes.batch import ALL

HIDDEN = 64
START = 0.3  # Of the usual size of random weights, most of which the penalty has to wear down.
LOGIT_TOLERANCE = 1e-3  # Moves no probability by more than 0.00025.
SWAPPED = 0.85  # States that lie this much nearer to the centres when transposed were so.


class ProbeStack(nn.Module):
    """Linear probes for every fit and layer.

    weight: [fits, layers, classes, width]; bias: [fits, layers, classes].

    Two labels need one logit, so `classes` is 1 for them. The probes act on states minus `centre`,
    which moves the free intercept and nothing else, and times `gain`, which standardizes.
    `chosen`, [parts, 2, layers], has the fits that answer for real and for shuffled labels, or -1.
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

    def forward(self, states: Tensor, layers: slice = ALL) -> Tensor:
        """states: [those layers, rows, width] -> logits: [fits, those layers, classes, rows]."""
        centred = states.to(self.weight.dtype) - self.centre[layers, None].to(self.weight.dtype)
        weight = self.weight[:, layers] * self.gain[:, layers].to(self.weight.dtype)
        return torch.einsum("flcw,lrw->flcr", weight, centred) + self.bias[:, layers, :, None]

    def check_layout(self, states: Tensor) -> None:
        """Refuses states that are not [layers, rows, width], which might broadcast."""
        layers, width = self.centre.shape
        fits = states.ndim == 3 and (states.shape[0], states.shape[2]) == (layers, width)
        if fits and states.shape[1] == layers > 1:
            # As many rows as layers. But a layer's states lie near its own centre.
            own, swapped = (
                (each - self.centre[:, None]).norm() for each in (states, states.transpose(0, 1))
            )
            fits = bool(SWAPPED * own <= swapped)
        if not fits:
            raise InputError(
                f"The probes take states of [layers, rows, width], here [{layers}, any, {width}], "
                f"and these, of {list(states.shape)}, are not. hidden_states gives "
                "[rows, layers, width], so pass its states.transpose(0, 1)."
            )

    def answers(self, states: Tensor, parts: Tensor | None = None, layers: slice = ALL) -> Tensor:
        """[2, layers, classes, rows]: real and control logits, each row's from its own part."""
        logits = self(states, layers)
        parts = self.chosen.new_zeros(states.shape[1]) if parts is None else parts
        fits = self.chosen[parts, :, layers].permute(1, 2, 0)[:, :, None].clamp(min=0)
        answers: Tensor = logits.gather(0, fits.expand(-1, -1, logits.shape[2], -1))
        return answers

    def for_raw_states(self, tolerance: float = LOGIT_TOLERANCE) -> dict[str, Tensor]:
        """Part 0's probes in float32, with the centre taken into the bias after the rounding.

        The bias is float64 where float32 would move an output by more than `tolerance`.
        """
        weight = (self._final(self.weight) * self._final(self.gain)).float()
        shift = (weight.double() * self.centre.cpu()[:, None]).sum(-1)
        bias = self._final(self.bias) - shift
        fits_in_32_bits = bool(((bias.float() - bias).abs() < tolerance).all())
        return {"weight": weight, "bias": bias.float() if fits_in_32_bits else bias}

    def flat(self) -> Tensor:
        return joined(self.weight, self.bias)

    def _final(self, values: Tensor) -> Tensor:
        return values.detach().cpu()[self.chosen[0, 0].cpu(), torch.arange(len(self.centre))]


class MlpStack(ProbeStack):
    """Probes with one hidden layer of ReLUs, which `weight` and `bias` feed. All start alike."""

    def __init__(
        self, fits: int, layers: int, classes: int, width: int, parts: int = 1, seed: int = 0
    ) -> None:
        super().__init__(fits, layers, HIDDEN, width, torch.float32, parts)
        generator = torch.Generator().manual_seed(seed)
        first, second = (
            torch.randn(outputs, inputs, generator=generator, dtype=torch.float32) / inputs**0.5
            for outputs, inputs in ((HIDDEN, width), (classes, HIDDEN))
        )
        self.weight.data.copy_(START * first)
        self.head_weight = nn.Parameter(second.repeat(fits, layers, 1, 1))
        self.head_bias = nn.Parameter(torch.zeros(fits, layers, classes, dtype=torch.float32))

    def forward(self, states: Tensor, layers: slice = ALL) -> Tensor:
        return self.head(super().forward(states, layers), layers)

    def head(self, hidden: Tensor, layers: slice = ALL) -> Tensor:
        """hidden: [fits, those layers, HIDDEN, rows], before the ReLU."""
        return self.head_weight[:, layers] @ hidden.relu() + self.head_bias[:, layers, :, None]

    def for_raw_states(self, tolerance: float = LOGIT_TOLERANCE) -> dict[str, Tensor]:
        hidden = super().for_raw_states(tolerance)
        return {
            **{f"hidden_{name}": each for name, each in hidden.items()},
            "output_weight": self._final(self.head_weight).float(),
            "output_bias": self._final(self.head_bias).float(),
        }


def stack_for(stored: Mapping[str, Tensor]) -> ProbeStack:
    """An empty stack that this state dictionary fits."""
    (fits, layers, classes, width) = stored["weight"].shape
    parts = len(stored["chosen"])
    if "head_bias" in stored:
        return MlpStack(fits, layers, stored["head_bias"].shape[-1], width, parts)
    return ProbeStack(fits, layers, classes, width, stored["weight"].dtype, parts)


def joined(weight: Tensor, bias: Tensor) -> Tensor:
    """A copy of both as one: [fits, layers, classes, width + 1], the intercept last."""
    return torch.cat([weight, bias[..., None]], dim=-1).detach()


def split_parameters(flat: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `joined`: views of the weight's part and of the bias's."""
    return flat[..., :-1], flat[..., -1]
