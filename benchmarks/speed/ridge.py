"""Choosing λ for every layer of a regression, against a loop of scikit-learn's RidgeCV."""

import time

import torch
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score

from benchmarks.speed.lines import Line, note
from cd_lightning.probes.ridge_training import PENALTIES
from tests.probes.test_ridge import trained

SHAPES = [(30, 2400, 576), (4, 1200, 2048)]  # Layers, rows and width.


def measure() -> list[Line]:
    lines = []
    for layers, rows, width in SHAPES:
        torch.manual_seed(0)
        shared = torch.randn(rows + 600, width) / torch.arange(1, width + 1).sqrt()
        states = shared + 0.05 * torch.randn(layers, *shared.shape)
        targets = (shared @ torch.randn(width, 2) + torch.randn(len(shared), 2)).double().numpy()
        started = time.perf_counter()
        stack, _ = trained(states[:, :rows], targets[:rows], standardize=False)
        middle = time.perf_counter()
        peers = [RidgeCV(PENALTIES, alpha_per_target=True) for _ in states]
        for peer, own in zip(peers, states, strict=True):
            peer.fit(own[:rows].double(), targets[:rows])
        seconds = time.perf_counter() - middle, middle - started
        ours = stack.answers(states[:, rows:])[0].mT.detach()
        worst = max(
            abs(r2_score(targets[rows:], own) - peer.score(unseen.double(), targets[rows:]))
            for own, peer, unseen in zip(ours, peers, states[:, rows:], strict=True)
        )
        note(f"R² differs by at most {worst:.1e}")
        assert worst < 1e-4
        lines.append(Line(f"ridge, {layers} × {rows:,} × {width:,}", "RidgeCV", *seconds, 2))
    return lines
