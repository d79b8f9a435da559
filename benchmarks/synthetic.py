"""Made-up states that are about as hard to fit as an LLM's."""

import torch
from torch import Tensor


def states_and_labels(
    shape: tuple[int, int, int], device: torch.device, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """[layers, rows, width], made on the device and kept on the CPU.

    The features have a mean variance of 1, and a spectrum that falls as 1/rank. Later layers show
    more of the label.
    """
    torch.manual_seed(0)
    layers, rows, width = shape
    labels = torch.arange(rows) % 2
    spectrum = 1 / torch.arange(1.0, width + 1)
    turn = torch.linalg.qr(torch.randn(width, width)).Q
    mixing = ((spectrum / spectrum.mean()).sqrt()[:, None] * turn).to(device)
    states = torch.empty(shape, dtype=dtype)
    for layer in range(layers):
        hidden = torch.randn(rows, width, device=device)
        hidden[:, 8:24] += (labels[:, None].to(device) - 0.5) * (layer + 1) / layers
        states[layer] = hidden @ mixing + torch.randn(width, device=device)
    return states, labels
