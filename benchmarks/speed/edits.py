"""Edits of every layer at the last token of Cities' prompts, against a batched pass per layer.

A pass takes as long whichever layer it edits, so the others run two layers, and are scaled.
"""

import numpy as np

from benchmarks.speed.lines import Line
from benchmarks.speed.workers import Bench, prompts_and_labels

ROWS, LAYERS, WIDTH, BATCH, TRIED, TARGET = 300, 30, 576, 64, (3, 20), 10


def measure(bench: Bench) -> list[Line]:
    prompts = sorted(prompts_and_labels("cities", ROWS)[0], key=len)
    shifts = dict(
        enumerate(np.random.default_rng(0).normal(size=(LAYERS, ROWS, WIDTH)).astype("f4"))
    )
    with bench.worker("editors", "ours") as ours:
        ours(prompts[:2], shifts, 1)  # The first call sets things up.
        alone, odds = ours(prompts, shifts, 1)
        with_control, _ = ours(prompts, shifts, 2)
    lines = []
    for name in ("hooks", "nnsight"):
        with bench.worker("editors", name) as peer:
            peer(prompts[:2], {0: shifts[0][:2]}, BATCH)
            seconds, theirs = peer(prompts, {layer: shifts[layer] for layer in TRIED}, BATCH)
        if not (error := abs(theirs - odds[:, TRIED]).max()) < 1e-3:
            raise SystemExit(f"The log-odds of {name} differ from ours by {error:.1e}.")
        seconds *= LAYERS / len(TRIED)
        lines.append(Line(f"edits, {ROWS} rows", f"{name}, scaled", seconds, alone, TARGET))
        lines.append(
            Line("ours with the random control too", f"{name}, scaled", seconds, with_control)
        )
    return lines
