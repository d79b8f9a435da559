"""Runs the examples in the docs, and checks that they print what the docs quote.

    python -m benchmarks.docs [PAGE ...] [--keep FOLDER]

An example is a `console` block: commands after "$ ", each followed by an excerpt of its output, in
which "…" stands for anything. A `python` block that follows the line `<!-- run -->` is run too, as
to make a file. Each page has an empty folder of its own. Line breaks and timings are not compared.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^(?:```console|<!-- run -->\n```(python))\n(.*?)^```", re.M | re.S)
_COMMAND = re.compile(r"^\$ (.*<<'END'\n(?s:.*?)^END|(?:.*\\\n)*.*)\n", re.M)
_TIMING = re.compile(r"[\d.,]+ s\b")


def examples(page: str) -> Iterator[tuple[list[str], str]]:
    """Each of a page's commands, with the output that the page quotes for it."""
    for is_python, block in _BLOCK.findall(page):
        if is_python:
            yield [sys.executable, "-c", block], ""
            continue
        _, *parts = _COMMAND.split(block)
        for command, quoted in zip(parts[::2], parts[1::2], strict=True):
            yield ["bash", "-c", command], quoted


def is_excerpt(quoted: str, printed: str) -> bool:
    """Whether the quoted pieces all occur in the output, in their order."""
    pieces = (re.escape(_plain(piece)) for piece in quoted.split("…"))
    return re.search(".*".join(pieces), _plain(printed)) is not None


def _plain(text: str) -> str:
    return _TIMING.sub("", " ".join(text.split()))


def count_faults(page: Path, folder: Path) -> int:
    """Runs a page's examples in `folder`, and prints those that fail or print something else."""
    folder.mkdir(parents=True)
    faults = 0
    for command, quoted in examples(page.read_text()):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        printed = done.stdout + done.stderr * bool(done.returncode)
        is_unexplained_failure = done.returncode and not quoted.strip()
        if is_unexplained_failure or not is_excerpt(quoted, printed):
            faults += 1
            print(f"{page}: {command[-1]}\n--- quoted\n{quoted}--- printed\n{printed}", flush=True)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path)
    parser.add_argument("--keep", type=Path, help="a new folder in which the runs stay")
    asked = parser.parse_args()
    pages = asked.pages or [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    with tempfile.TemporaryDirectory() as scratch:
        top = asked.keep or Path(scratch)
        faults = sum(count_faults(page, top / page.stem) for page in pages)
    print(f"Examples that differ from the docs: {faults}")
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
