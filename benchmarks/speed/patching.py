"""Patching every span and head of GPT-2 on `indirect_object`, against a batched pass for each.

A pass takes as long whichever cell it patches, so the others run some of the cells, and are scaled.
"""

from benchmarks.speed.lines import Line
from benchmarks.speed.patchers import LLM, Cell
from benchmarks.speed.workers import Bench
from cd_lightning.experiments.trace.patches import PARTS, SITES
from cd_lightning.experiments.trace.plan import plan_trace
from cd_lightning.runs.plan import Context
from cd_lightning.runs.settings import data_settings

ROWS = 24
LAYERS = 12
HEADS = 12
OUR_ROWS_AT_ONCE = 12  # About what a trace takes on a CPU.
EVERY = 11  # The others run every so many cells.
TARGETS = {"hooks": 10, "transformer-lens": 10, "nnsight": None, "pyvene": None}


def measure(bench: Bench) -> list[Line]:
    settings = data_settings(llm=LLM, dataset="indirect_object", answers="auto", test_size=0.2)
    pairs = plan_trace(settings, Context()).pairs[:ROWS]
    twins = [(tuple(p.ids), tuple(p.twin_ids), p.answers[0][0], p.answers[1][0]) for p in pairs]
    places = [*(list(own) for own, _ in pairs[0].spans), *range(HEADS)]
    cells: list[Cell] = [(layer, where) for where in places for layer in range(LAYERS)]
    tried = cells[::EVERY]
    with bench.worker("patchers", "ours") as ours:
        ours(twins[:1], cells, 1)  # The first call sets things up.
        own_seconds, shifts = ours(twins, cells, OUR_ROWS_AT_ONCE)
        turns = [
            [ours(twins, cells, OUR_ROWS_AT_ONCE, site)[0] for site in SITES] for _ in range(3)
        ]
    of_spans, *of_parts = map(min, zip(*turns, strict=True))
    lines = [
        Line(f"patching {part} at every span", "the whole spans", of_spans, seconds, at_most=1)
        for part, seconds in zip(PARTS, of_parts, strict=True)
    ]
    for name, target in TARGETS.items():
        with bench.worker("patchers", name) as peer:
            peer(twins[:2], tried[-1:], ROWS)
            unpatched, _ = peer(twins, [], ROWS)
            seconds, theirs = peer(twins, tried, ROWS)
        error = abs(theirs - shifts[:, ::EVERY]).max()
        if not error < 1e-3:
            raise SystemExit(f"The log-odds of {name} differ from ours by {error:.1e}.")
        seconds = unpatched + (seconds - unpatched) * len(cells) / len(tried)
        work = f"patching, {ROWS} rows × {len(cells)} cells"
        lines.append(Line(work, f"{name}, scaled", seconds, own_seconds, target))
    return lines
