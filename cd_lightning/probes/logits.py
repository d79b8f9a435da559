"""What logits say. They are [..., classes, rows], and two labels share one: the positive's."""

import torch
from torch import Tensor


def predictions(logits: Tensor) -> Tensor:
    """[..., rows]: the most probable label, and of equals the first."""
    return (logits[..., 0, :] > 0).long() if logits.shape[-2] == 1 else logits.argmax(-2)


def margins(logits: Tensor) -> Tensor:
    """[..., rows]: how far the logits lie from another prediction, as a Euclidean distance."""
    if logits.shape[-2] == 1:
        return logits[..., 0, :].abs()
    return logits.topk(2, dim=-2).values.diff(dim=-2)[..., 0, :].abs() / 2**0.5


def probabilities(logits: Tensor) -> Tensor:
    return logits.sigmoid() if logits.shape[-2] == 1 else logits.softmax(-2)


def log_odds(logits: Tensor) -> Tensor:
    """Each class's log-odds against the rest, which never round to a tie as probabilities do."""
    if logits.shape[-2] == 1:
        return logits
    best = logits.argmax(-2, keepdim=True)
    total = logits.logsumexp(-2, keepdim=True)
    rest = total + torch.log1p(-(logits - total).exp().clamp(max=0.5))
    rest_of_best = logits.scatter(-2, best, -torch.inf).logsumexp(-2, keepdim=True)
    return logits - rest.scatter(-2, best, rest_of_best)
