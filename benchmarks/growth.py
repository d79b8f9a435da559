"""How time grows with the length of the texts, and with the cells of a sweep and its report.

From the repository's root: python -m benchmarks.growth [words] [tags] [cells] [reports]
`reports` needs Linux.
"""

import contextlib
import gc
import io
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import transformers
import yaml
from matplotlib.image import imsave

from cd_lightning import hidden_states, probe
from cd_lightning.cli import main as command
from cd_lightning.llm.passes import attention as tree_attention
from tests import tiny
from tests.report.copies import classified, store
from tests.tables import facts, write_csv


def words(root: Path) -> None:
    """Times texts of growing length. Attention is timed apart, since it alone is quadratic."""
    llm = tiny.save(root / "llm", max_position_embeddings=2**14)
    attend = tree_attention._attention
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
        probe(
            file, llm=llm, cache_dir=root / file.stem, folds=None, statistics=False, progress=False
        )
        seconds = time.process_time() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"10 sentences of {length:5,} words: {seconds:.1f} s of CPU, {peak:.2f} GB at most")


def cells(root: Path) -> None:
    """Tiny models of one family on 40 rows, so that the time is all overhead.

    The cells have no statistics and draw no figure, which would be most of their time.
    """
    models = [tiny.save(root / f"tiny-{n}m", intermediate_size=8 * n) for n in range(1, 9)]
    rows = (facts(40, 8 * n) for n in range(100))
    files = [write_csv(root / f"{n}.csv", ["text", "label", "city"], r) for n, r in enumerate(rows)]
    for count in (10, 100):
        study = root / f"study_{count}.yaml"
        flags = {
            "data.cache_dir": str(root / study.stem),
            "data.group_column": "city",
            "model.statistics": False,
            "trainer.enable_progress_bar": False,
        }
        study.write_text(yaml.dump({"flags": flags, "models": models, "datasets": files[:count]}))
        sweep = ["sweep", "--config", study, "--trainer.default_root_dir", root]
        report = ["report", root / "lightning_logs" / study.stem, "--output", root / "report"]
        for name, arguments in {"sweep": sweep, "again": sweep, "report": report}.items():
            seconds, peak = _cost_alone(list(map(str, arguments)))
            line = f"{8 * count} cells, {name}: {seconds:.0f} s of CPU, {peak:.2f} GB at most"
            print(line, flush=True)
        print(f"The page has {(root / 'report/index.html').stat().st_size / 1e6:.1f} MB")


def reports(root: Path) -> None:
    """Reports of copies of one run. Ten times the cells are more datasets, or else more models."""
    run = classified(signal=tuple(min(2.5, layer / 3) for layer in range(12)))
    first = None
    for models, datasets in ((8, 10), (8, 100), (80, 10)):
        folder = root / f"{models}_by_{datasets}"
        folder.mkdir()
        with contextlib.chdir(folder):
            for model, dataset in product(range(models), range(datasets)):
                family, size = divmod(model, 4)
                store(f"family{family}-{2**size}b", f"{dataset}.csv", run, size=2**size * 1e9)
        report = ["report", str(folder / "logs"), "--output", str(folder / "report")]
        seconds, peak = _cost_alone(report)
        first = first or (seconds, peak)
        page = (folder / "report/index.html").stat().st_size
        print(
            f"{models} models by {datasets} datasets: {seconds:.0f} s of CPU "
            f"({seconds / first[0]:.1f} times the first), {peak:.2f} GB at most "
            f"({peak / first[1]:.1f} times), a page of {page / 1e6:.1f} MB",
            flush=True,
        )


def _cost_alone(arguments: list[str]) -> tuple[float, float]:
    """A command's cost in a process of its own, so that its peak of memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_cost, arguments).result()


def _cost(arguments: list[str]) -> tuple[float, float]:
    """A command's seconds of CPU after the imports, and its peak of memory in GB."""
    picture = io.BytesIO()
    imsave(picture, [[0]], format="png")

    def blank(_: object) -> dict[str, bytes]:
        return {"curve.png": picture.getvalue()}

    no_figure = mock.patch("cd_lightning.runs.pictures.pictures", blank)
    gc.freeze()  # As the command line does, when it is the one to import the libraries.
    with no_figure, contextlib.redirect_stdout(io.StringIO()):
        started = time.process_time()
        command(arguments)
    seconds = time.process_time() - started
    # Linux's own figure, since a child's ru_maxrss starts from its parent's.
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return seconds, int(kilobytes) / 1e6


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    parts = {"words": words, "tags": tags, "cells": cells, "reports": reports}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder))
