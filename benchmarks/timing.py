"""The time of whole runs of SmolLM2-135M, and what the statistics add to it.

From the repository's root: python -m benchmarks.timing
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.runs import results

REPEATS = 3


def timed(*arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


def fit(cache: str, dataset: str, *flags: str) -> float:
    """Prints one line on a run in a process of its own, and gives its seconds."""
    with tempfile.TemporaryDirectory() as root:
        places = [f"--data.cache_dir={cache}", f"--trainer.default_root_dir={root}"]
        seconds = timed("-m", "cd_lightning", "fit", f"--data.dataset={dataset}", *places, *flags)
        run = results(Path(root, "lightning_logs/version_0"))
    done = run["extraction"]
    print(
        dataset,
        *flags,
        f"{done['tokens'] + done['check_tokens']:,} tokens, states {done['seconds']:.1f} s,",
        f"probes {run['training']['seconds']:.1f} s, whole {seconds:.1f} s",
        flush=True,
    )
    return seconds


def cold(dataset: str, *flags: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return fit(cache, dataset, *flags)


def main() -> None:
    cold("geography")
    pairs = [(cold("cities"), cold("cities", "--model.statistics=false")) for _ in range(REPEATS)]
    on, off = map(median, zip(*pairs, strict=True))
    print(f"the statistics add {on / off - 1:.0%}: medians of {on:.1f} s and {off:.1f} s")
    with tempfile.TemporaryDirectory() as cache:
        for _ in ("empty", "full"):
            fit(cache, "cities")
    cold("strategyqa")
    starts = (["-c", "import lightning.pytorch.cli"], ["-m", "cd_lightning", "fit", "--help"])
    pairs = [tuple(timed(*each) for each in starts) for _ in range(REPEATS)]
    importing, helping = map(median, zip(*pairs, strict=True))
    print(f"--help takes {helping:.1f} s, and importing Lightning's CLI {importing:.1f} s")


if __name__ == "__main__":
    main()
