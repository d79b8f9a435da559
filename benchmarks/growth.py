"""How time grows with the length of the texts, and with the cells of a sweep and its report.

From the repository's root: python -m benchmarks.growth [words] [tags] [cells]
"""

import contextlib
import io
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
import yaml

from cd_lightning import hidden_states, probe
from cd_lightning.cli import main as command
from cd_lightning.forward import tree_attention
from tests import tiny
from tests.tables import facts, write_csv


def words(root: Path) -> None:
    """Attention's share is timed apart, since it alone must grow with the square of the length."""
    llm, attend = tiny.save(root / "llm", max_position_embeddings=2**14), tree_attention._attention
    # Words of one token each.
    known = ["city", "of", "is", "in", "the", "and", "to", "that"]
    spent = []

    def timed(*given: torch.Tensor, **options: object) -> object:
        started = time.perf_counter()
        result = attend(*given, **options)
        spent.append(time.perf_counter() - started)
        return result

    tree_attention._attention = timed
    for length in (20, 200, 2000):  # The first warms up.
        texts = [" ".join(random.Random(row).choices(known, k=length)) for row in range(100)]
        spent.clear()
        started = time.perf_counter()
        hidden_states(texts, llm=llm, cache_dir=root / f"cache_{length}", progress=False)
        seconds = time.perf_counter() - started
        print(f"{length:5,} words: {seconds:.2f} s, of which attention {sum(spent):.2f} s")
    tree_attention._attention = attend


def tags(root: Path) -> None:
    """Sentences with a label on every word, from the file to the probes' scores."""
    llm = tiny.save(root / "llm", max_position_embeddings=2**15)
    known = ["city", "of", "is", "in", "the", "and", "to", "that"]
    for length in (30, 300, 3000, 6000):  # The first warms up.
        sentences = (random.Random(row).choices(known, k=length) for row in range(10))
        blocks = ("".join(f"{word}\t{int(len(word) > 2)}\n" for word in each) for each in sentences)
        (file := root / f"{length}.conll").write_text("\n".join(blocks))
        started = time.process_time()
        probe(file, llm=llm, cache_dir=root / file.stem, statistics=False, progress=False)
        seconds = time.process_time() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"10 sentences of {length:5,} words: {seconds:.1f} s of CPU, {peak:.2f} GB at most")


def cells(root: Path) -> None:
    """Tiny models of one family on 40 rows, so that the time is all overhead."""
    models = [tiny.save(root / f"tiny-{n}m", intermediate_size=8 * n) for n in range(1, 9)]
    rows = (facts(40, 8 * n) for n in range(100))
    files = [write_csv(root / f"{n}.csv", ["text", "label", "city"], r) for n, r in enumerate(rows)]
    for count in (10, 100):
        study = root / f"study_{count}.yaml"
        flags = {"data.cache_dir": str(root / study.stem), "trainer.enable_progress_bar": False}
        study.write_text(yaml.dump({"flags": flags, "models": models, "datasets": files[:count]}))
        sweep = ["sweep", "--config", study, "--trainer.default_root_dir", root]
        report = ["report", root / "lightning_logs" / study.stem, "--output", root / "report"]
        for name, arguments in {"sweep": sweep, "again": sweep, "report": report}.items():
            started = time.process_time()
            with contextlib.redirect_stdout(io.StringIO()):
                command(list(map(str, arguments)))
            print(
                f"{8 * count} cells, {name}: {time.process_time() - started:.0f} s of CPU",
                flush=True,
            )
        print(f"The page has {(root / 'report/index.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    parts = {"words": words, "tags": tags, "cells": cells}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder))
