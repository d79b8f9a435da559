"""Every layer's probe, as one module."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cd_lightning.config.errors import InputError
from cd_lightning.probes.batch import ALL
from cd_lightning.probes.kinds import PROBES
from cd_lightning.probes.lbfgs import StackedLBFGS
from cd_lightning.probes.objective import Objective, joined
from cd_lightning.probes.solvers import GradientSolver, LbfgsSolver, Solver

OptimizerFactory = Callable[[Any], Optimizer]

# States count as transposed if transposing cuts their distance to the centres below this share.
TRANSPOSED_RATIO = 0.85


class ProbeStack(nn.Module):
    """Linear probes for every fit and layer, with the way to fit them. Other kinds subclass it.

    weight: [fits, layers, classes, width]; bias: [fits, layers, classes].

    Two labels need one logit, so `classes` is 1 for them.

    Attributes:
        centre: [layers, width], subtracted from the states. It only moves the free intercept.
        gain: [fits, layers, 1, width], by which the centred states are multiplied to standardize.
        chosen: [parts, 2, layers], the index of the fit that answers for the real and for the
            shuffled labels, or -1 if there is none.
        parameter_dtype: The dtype of the parameters, if it is not the one that is asked for.
        takes_weight_decay: Whether an optimizer's weight decay can be the penalty.
        extra_logits: Training's further memory, as the number of logits that would take as much.
    """

    parameter_dtype: ClassVar[torch.dtype | None] = None
    takes_weight_decay: ClassVar[bool] = True
    extra_logits: ClassVar[int] = 0
    weight: nn.Parameter
    bias: nn.Parameter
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
        seed: int = 0,
    ) -> None:
        super().__init__()
        dtype = self.parameter_dtype or dtype
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for name, one in self.initial(classes, width).items():
                stacked = one.to(dtype).expand(fits, layers, *one.shape)
                self.register_parameter(name, nn.Parameter(stacked.contiguous()))
        self.register_buffer("centre", torch.zeros(layers, width, dtype=dtype))
        self.register_buffer("gain", torch.ones(fits, layers, 1, width, dtype=torch.float32))
        self.register_buffer("chosen", torch.zeros(parts, 2, layers, dtype=torch.long))

    def initial(self, outputs: int, width: int) -> dict[str, Tensor]:
        """One probe's parameters, from which every fit and layer starts. Chance is seeded."""
        return {"weight": torch.zeros(outputs, width), "bias": torch.zeros(outputs)}

    @staticmethod
    def default_optimizer(width: int) -> OptimizerFactory:
        return StackedLBFGS

    def solver(self, loss: Objective, optimizer: Optimizer, decay: float) -> Solver:
        """Starts to fit the probes."""
        solver = LbfgsSolver if isinstance(optimizer, StackedLBFGS) else GradientSolver
        return solver(self, loss, optimizer, decay)

    @property
    def outputs(self) -> int:
        logits: Tensor = self(self.centre[:1, None], slice(1))
        return logits.shape[2]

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

    @torch.no_grad()
    def set_flat(self, parameters: Tensor) -> None:
        """The inverse of `flat`. parameters: [fits, layers, classes, width + 1]."""
        self.weight.copy_(parameters[..., :-1])
        self.bias.copy_(parameters[..., -1])

    def _chosen_values(self, values: Tensor) -> Tensor:
        """Each layer's values in part 0's chosen fit: [fits, layers, ...] -> [layers, ...]."""
        return values.detach().cpu()[self.chosen[0, 0].cpu(), torch.arange(len(self.centre))]


def stack_for(stored: Mapping[str, Tensor], probe: str) -> ProbeStack:
    """A stack of the kind named `probe`, of the right shape to load a state dictionary into."""
    fits, layers, _, width = stored["gain"].shape
    parts = len(stored["chosen"])
    stack: ProbeStack = PROBES[probe].stack(fits, layers, 1, width, stored["centre"].dtype, parts)
    for name, parameter in stack.named_parameters():
        parameter.data = parameter.new_zeros(stored[name].shape)
    return stack
