"""Each contender waits in a process of its own, and each peer in an environment of its own."""

import os
import pickle
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed.lines import note
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.loading import load_rows

ROOT = Path(__file__).parents[2]
PEERS = {
    "lmprobe": ["lmprobe==0.10.3"],
    "transformer-lens": ["transformer-lens==4.5.0"],
    "nnsight": ["nnsight==0.8.1"],
    "pyvene": ["pyvene==0.1.8"],
    "probekit": ["probekit==0.4.0", "--no-deps"],  # Its sae-lens is for steering alone.
}


@dataclass(frozen=True)
class Bench:
    device: torch.device
    folder: Path

    @contextmanager
    def worker(self, kind: str, name: str) -> Iterator["Worker"]:
        """`kind` is a module beside this one, and `name` one of its CONTENDERS."""
        python = _environment(name) if name in PEERS else sys.executable
        command = [python, "-m", "benchmarks.speed.serving", kind, name, str(self.device)]
        variables = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=ROOT, env=variables, **pipes) as process:
            yield Worker(name, process)


class Worker:
    def __init__(self, name: str, process: Any) -> None:
        self.name, self.pid, self._process = name, process.pid, process
        pickle.load(process.stdout)  # It has loaded its model.

    def __call__(self, *arguments: object) -> tuple[float, Any]:
        """The seconds that the contender took, and its result."""
        pickle.dump(arguments, self._process.stdin)
        self._process.stdin.flush()
        seconds, result = pickle.load(self._process.stdout)
        return seconds, result


def prompts_and_labels(dataset: str, rows: int) -> tuple[list[str], list[int]]:
    loaded = load_rows(DataSettings(dataset=dataset, limit=rows))
    prompts = [loaded.template.render(row.texts) for row in loaded.rows]
    return prompts, [row.label for row in loaded.rows]


def _environment(peer: str) -> Path:
    """A peer's environment, which borrows our libraries where it can, so all share one torch."""
    folder = ROOT / ".peers" / PEERS[peer][0]
    python = folder / "bin/python"
    if not (folder / "installed").exists():
        note(f"Installing {PEERS[peer][0]}")
        venv.create(folder, symlinks=True, clear=True)
        (site,) = folder.glob("lib/*/site-packages")
        (site / "ours.pth").write_text(sysconfig.get_path("purelib"))
        install = [str(python), "-m", "pip", "install", "--quiet", *PEERS[peer]]
        subprocess.run(install, check=True, stdout=sys.stderr)
        (folder / "installed").touch()
    return python
