"""From the repository's root, on Linux: python -m benchmarks.speed [PART ...] [--device cuda]"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.speed import (
    answering,
    calls,
    edits,
    extraction,
    host,
    patching,
    probes,
    processes,
    ridge,
    scanning,
)
from benchmarks.speed.lines import Line
from benchmarks.speed.workers import Bench
from cd_lightning.base.devices import find_device
from cd_lightning.config.wording import aligned

PARTS = [*extraction.ROWS, "bfloat16", "calls", "probes", "folds", "ridge", "edits", "trace"]
PARTS += ["host", "answers", "windows", "processes"]


def main() -> None:
    parser = argparse.ArgumentParser("make bench")
    parser.add_argument("parts", nargs="*", help=f"by default all: {' '.join(PARTS)}")
    parser.add_argument("--device", help="by default a GPU, if there is one")
    asked = parser.parse_args()
    if unknown := set(asked.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    parts = asked.parts or PARTS
    device = find_device(asked.device)
    lines = list[Line]()
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(device, Path(folder))
        if datasets := [each for each in parts if each in extraction.ROWS]:
            lines += extraction.measure(bench, datasets)
        lines += calls.in_bfloat16(bench) if "bfloat16" in parts else []
        lines += calls.later_calls(bench) if "calls" in parts else []
        lines += probes.measure(bench) if "probes" in parts else []
        lines += probes.with_folds(bench) if "folds" in parts else []
        lines += ridge.measure() if "ridge" in parts else []
        lines += edits.measure(bench) if "edits" in parts else []
        lines += patching.measure(bench) if "trace" in parts else []
        lines += host.measure() if "host" in parts else []
        lines += answering.measure(bench) if "answers" in parts else []
        lines += scanning.measure(bench) if "windows" in parts else []
        lines += processes.measure(bench) if "processes" in parts else []
    name = _name_of(device)
    minutes = (time.perf_counter() - started) / 60
    print(
        f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, {minutes:.1f} min"
    )
    header = ["work", "against", "theirs", "ours", "ratio", "target", ""]
    print(*aligned([header, *(line.cells() for line in lines)], "<<"), sep="\n")


def _name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    library = "oneDNN" if extraction.uses_onednn() else "torch's default"
    return f"{cpu} with {torch.backends.cpu.get_cpu_capability()}, products by {library}"


if __name__ == "__main__":
    main()
