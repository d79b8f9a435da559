"""Choosing λ for every layer of a regression on standardized states, against RidgeCV."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.speed.lines import Line, note
from cd_lightning.probes.ridge_training import PENALTIES
from tests.probes.test_ridge import trained

CASES = [((30, 2400, 576), 2), ((4, 1200, 2048), 3)]  # Layers, rows and width; and the target.
PEER_LAYERS = 4  # RidgeCV fits so many, and its time is scaled.
TEST_ROWS = 600
REPEATS = 2


def measure() -> list[Line]:
    """RidgeCV gets the faster of a plain loop, and a layer on each core."""
    lines = []
    for (layers, rows, width), target in CASES:
        torch.manual_seed(0)
        shared = torch.randn(rows + TEST_ROWS, width) / torch.arange(1, width + 1).sqrt()
        states = shared + 0.05 * torch.randn(layers, *shared.shape)
        targets = (shared @ torch.randn(width, 2) + torch.randn(len(shared), 2)).double().numpy()
        ours, (stack, _) = _best_time(partial(trained, states[:, :rows], targets[:rows]))
        some = states[:PEER_LAYERS].double().numpy()
        in_loop, peers = _best_time(partial(_in_a_loop, some[:, :rows], targets[:rows]))
        on_cores, _ = _best_time(partial(_on_each_core, some[:, :rows], targets[:rows]))
        answers = stack.answers(states[:, rows:])[0, :PEER_LAYERS].mT.detach()
        worst = max(
            abs(r2_score(targets[rows:], own) - peer.score(unseen, targets[rows:]))
            for own, peer, unseen in zip(answers, peers, some[:, rows:], strict=True)
        )
        note(f"R² differs by at most {worst:.1e}")
        assert worst < 1e-4
        work = f"ridge, {layers} × {rows:,} × {width:,}"
        scale = layers / PEER_LAYERS
        mark = ", scaled" if scale > 1 else ""
        times = {"RidgeCV in a loop": in_loop, "RidgeCV, a layer on each core": on_cores}
        for name, seconds in times.items():
            at_least = target if seconds == min(times.values()) else None
            lines.append(Line(work, name + mark, scale * seconds, ours, at_least))
    return lines


def _best_time(work: Callable[[], Any]) -> tuple[float, Any]:
    """The least seconds of a few runs, since the first one imports libraries, and the result."""
    seconds = np.inf
    for _ in range(REPEATS):
        started = time.perf_counter()
        result = work()
        seconds = min(seconds, time.perf_counter() - started)
    return seconds, result


def _in_a_loop(states: Any, targets: Any) -> list[Any]:
    return [_ridge_cv(own, targets) for own in states]


def _on_each_core(states: Any, targets: Any) -> list[Any]:
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(partial(_ridge_cv, targets=targets), states))


def _ridge_cv(states: Any, targets: Any) -> Any:
    peer = make_pipeline(StandardScaler(), RidgeCV(PENALTIES, alpha_per_target=True))
    return peer.fit(states, targets)
