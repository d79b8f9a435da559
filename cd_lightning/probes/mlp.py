"""Probes with one hidden layer of ReLUs."""

import torch
from torch import Tensor

from cd_lightning.probes.autograd import AutogradStack
from cd_lightning.probes.stack import ProbeStack

HIDDEN = 64
# An MLP starts at this share of the usual random weights, since the penalty must wear most down.
INITIAL_SCALE = 0.3


class MlpStack(AutogradStack):
    def initial(self, outputs: int, width: int) -> dict[str, Tensor]:
        first = torch.randn(HIDDEN, width, dtype=torch.float32) / width**0.5
        second = torch.randn(outputs, HIDDEN, dtype=torch.float32) / HIDDEN**0.5
        return {
            "weight": INITIAL_SCALE * first,
            "bias": torch.zeros(HIDDEN),
            "head_weight": second,
            "head_bias": torch.zeros(outputs),
        }

    def logits(
        self, states: Tensor, weight: Tensor, bias: Tensor, head_weight: Tensor, head_bias: Tensor
    ) -> Tensor:
        hidden = (states @ weight.T + bias).relu()
        return hidden @ head_weight.T + head_bias

    def for_raw_states(self, tolerance: float) -> dict[str, Tensor]:
        """Both layers, with the scaling of the states folded into the first."""
        hidden = ProbeStack.for_raw_states(self, tolerance)
        return {
            "hidden_weight": hidden["weight"],
            "hidden_bias": hidden["bias"],
            "output_weight": self._chosen_values(self.get_parameter("head_weight")),
            "output_bias": self._chosen_values(self.get_parameter("head_bias")),
        }
