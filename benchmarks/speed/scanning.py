"""`predict` on long rows: scanning them in windows, against reading their last token."""

import logging
import tempfile
import time
from statistics import median

import transformers

from benchmarks.speed.extractors import LLM
from benchmarks.speed.lines import Line
from benchmarks.speed.workers import Bench
from cd_lightning import probe
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.loading import load_rows

LAYER = 15
REPEATS = 5
OVER_LAST_TOKEN = 1.1


def measure(bench: Bench) -> list[Line]:
    """Both take the same rows to the same layer, in turns, each time with an empty cache."""
    logging.getLogger("cd_lightning").setLevel(logging.ERROR)
    model = transformers.AutoModel.from_pretrained(LLM).float().to(bench.device)
    options = {"llm": model, "tokenizer": transformers.AutoTokenizer.from_pretrained(LLM)}
    options |= {"progress": False, "device": bench.device}
    small = {"limit": 100, "template": "{text}", "statistics": False, "cache_dir": bench.folder}
    runs = [probe("stsa", pooling=each, **small, **options) for each in ("last", "mean")]
    reviews = load_rows(DataSettings(dataset="imdb", limit=100)).rows
    reviews = [row.text for row in reviews if len(row.text) > 800]
    cases = {"32 reviews": reviews[:32], "one row of 16 reviews": [" ".join(reviews[:16])]}
    lines = []
    for name, texts in cases.items():
        seconds: list[list[float]] = [[], []]
        for _ in range(1 + REPEATS):  # The first call sets things up.
            for run, own in zip(runs, seconds, strict=True):
                with tempfile.TemporaryDirectory() as cache:
                    started = time.perf_counter()
                    table = run.predict(texts, layer=LAYER, cache_dir=cache, **options)
                    own.append(time.perf_counter() - started)
        if table["passage"].isna().any():
            raise SystemExit("Some rows were not scanned.")
        last, scan = (median(own[1:]) for own in seconds)
        lines.append(Line(f"windows, {name}", "the last token", last, scan, None, OVER_LAST_TOKEN))
    return lines
