"""Whole runs of `fit`, each in a process of its own."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.speed.lines import Line
from benchmarks.speed.workers import Bench
from cd_lightning import Result, load

REPEATS = 3
WARM_SECONDS = 5
FOLDS_OVER_SPLIT = 3
FEW_ROWS, GROWTH = 200, 11
FIXED = ("--data.dtype=float32",)
ONE_SPLIT = "--data.folds=none"


def measure(bench: Bench) -> list[Line]:
    def fit(cache: str, dataset: str, *flags: str) -> tuple[float, Result]:
        with tempfile.TemporaryDirectory() as root:
            places = [
                f"--data.cache_dir={bench.folder / cache}",
                f"--trainer.default_root_dir={root}",
            ]
            own = [f"--trainer.accelerator={bench.device.type}", f"--data.dataset={dataset}"]
            seconds = _timed("-m", "cd_lightning", "fit", *FIXED, *places, *own, *flags)
            return seconds, load(Path(root, "lightning_logs/version_0"))

    cold, full = fit("cities", "cities")
    _, half = fit("cities", "cities", "--data.dtype=bfloat16")
    change = max(abs(a - b) for a, b in zip(full.accuracy, half.accuracy, strict=True))
    against = f"float32; accuracy moves by up to {change:.3f}"
    lines = [
        Line("cities, states in bfloat16", against, *(r.extraction.seconds for r in (full, half)))
    ]

    _, mlp = fit("cities", "cities", "--model.probe=mlp")
    work = f"cities, MLP probes of mean accuracy {mean(mlp.accuracy):.3f}"
    against = f"logistic ones of {mean(full.accuracy):.3f}"
    lines.append(Line(work, against, full.training.seconds, mlp.training.seconds))

    pairs = [
        (_timed("-c", "import lightning.pytorch.cli"), fit("cities", "cities")[0])
        for _ in range(REPEATS)
    ]
    importing, warm = map(median, zip(*pairs, strict=True))
    against, most = f"importing Lightning's CLI, + {WARM_SECONDS} s", 1 + WARM_SECONDS / importing
    lines.append(Line("cities, a rerun's process", against, importing, warm, at_most=most))
    lines.append(Line("cities, a rerun's process", "the first run's", cold, warm))

    for dataset in ("agreement", "geography"):
        times = [
            [fit(dataset, dataset, *flags)[1].training.seconds for flags in ([], [ONE_SPLIT])]
            for _ in range(REPEATS)
        ]
        folds, split = map(median, zip(*times, strict=True))
        work = f"{dataset}, training with folds"
        lines.append(Line(work, "with one split", split, folds, at_most=FOLDS_OVER_SPLIT))

    # Without the start of the process, which would hide the growth.
    runs = (fit(f"{n}", "common_claim", f"--data.limit={n}")[1] for n in (FEW_ROWS, 10 * FEW_ROWS))
    few, many = (run.extraction.seconds + run.training.seconds for run in runs)
    work = f"common_claim, {10 * FEW_ROWS:,} rows"
    lines.append(Line(work, f"{FEW_ROWS} rows, states and probes", few, many, at_most=GROWTH))

    if bench.device.type == "cpu" and (cores := torch.get_num_threads()) > 1:
        ways = {"ranks": [f"--trainer.devices={cores}"], "threads": []}
        runs = (fit(way, "stsa", "--data.limit=128", *flags)[1] for way, flags in ways.items())
        ranks, threads = (run.extraction.seconds for run in runs)
        lines.append(Line(f"stsa, states on {cores} threads", f"{cores} ranks", ranks, threads))
    return lines


def _timed(*arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - started
