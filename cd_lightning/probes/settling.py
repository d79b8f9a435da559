"""Tells when more training can no longer change a probe's prediction for any unseen row.

If at most e is left to gain, the optimum's weights lie within √(2e/decay) of the present ones,
and its logit at the rows' mean, weighted by their curvature c, within √(2e/c). No row is farther
from that mean than twice the longest row. That bounds how far any logit can still move.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cd_lightning.probes.batch import StateBatch
from cd_lightning.probes.logits import margins
from cd_lightning.probes.objective import CONVERGED_GAP, Evaluation, Objective

LONGEST_WAIT = 1e-3  # As a factor on the gap. A row may only be passing the boundary.


class Settling:
    """Watches the `test` rows, without their labels, and the rows that a fit leaves out."""

    def __init__(self, loss: Objective, weight_decay: float, test: StateBatch) -> None:
        self._loss, self._test = loss, loss.features.of_other_rows(test)
        longest = loss.features.longest().maximum(self._test.longest())
        self._of_weights = (2 * longest).square() / weight_decay
        self._next_gap = loss.shares.new_full((len(loss.labels), longest.shape[1]), CONVERGED_GAP)

    def settled(self, parameters: Tensor, now: Evaluation, moving: Tensor) -> Tensor:
        """Which of the `moving` probes have converged and predict as their optimum does."""
        loss, ranks = self._loss, self._loss.features.ranks
        found = ranks.any(moving & (now.gap <= self._next_gap))
        if not (only := found.any(0).nonzero()[:, 0].tolist()):
            return found
        now = now.of_layers(only)
        left_out = margins(now.logits).where(loss.shares[:, 0] == 0, torch.inf)
        unseen = torch.cat([margins(self._test.times(parameters[:, only], only)), left_out], -1)
        least = -ranks.largest(-pad(unseen, (0, 1), value=torch.inf).amin(-1))
        curvature = ranks.add_up(loss.curvatures(now.logits).sum(-1)).amin(-1)
        reach = 2 * now.gap * now.value * (self._of_weights[:, only] + 1 / curvature)
        room = least.square() / reach
        self._next_gap[:, only] = (now.gap * room.clamp(LONGEST_WAIT, 1)).where(
            found[:, only], self._next_gap[:, only]
        )
        found[:, only] &= room > 1
        return ranks.any(found)
