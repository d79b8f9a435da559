"""Runs the command line in real processes, and as a script lets faults happen to its LLM.

FAULT lists, with commas, "die <rank> <forward passes before>" or "slow <rank> <seconds per pass>".
"""

import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path

ROOT = Path(__file__).parent.parent
QUIET = ("--trainer.enable_progress_bar", "false")


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str


def start(llm, *flags, subcommand="fit", launcher=(), fault=None, **variables):
    module = "tests.processes" if fault else "cd_lightning"
    variables = {"PYTHONPATH": ROOT, "FAULT": fault, **variables}
    flags = [*(["--data.llm", llm] if llm else []), "--trainer.accelerator", "cpu", *QUIET, *flags]
    return subprocess.Popen(
        [sys.executable, *map(str, [*launcher, "-m", module, subcommand, *flags])],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finished(process, succeeds=True):
    """Waits for the pipes to close, and so for every process that it has started too."""
    try:
        stdout, stderr = process.communicate(timeout=240)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError(f"it hangs: {process.communicate()[1]}") from None
    assert (process.returncode == 0) == succeeds, stderr
    return Finished(process.returncode, stdout, stderr)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_nodes(llm, *flags, each=({}, {}), **options):
    """Two machines on loopback, with the variables in `each`."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    flags = ["--trainer.num_nodes", 2, "--trainer.strategy", "ddp", *flags]
    return [
        start(llm, *flags, NODE_RANK=node, **shared, **own, **options)
        for node, own in enumerate(each)
    ]


def _with_faults():
    import torch

    from cd_lightning.cli import main
    from cd_lightning.llm import batching, cache

    faults = [each.split() for each in os.environ["FAULT"].split(",")]
    passes = count()

    def strike(module, _):
        if not isinstance(module, torch.nn.Embedding):
            return
        done = next(passes)
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        for kind, _, number in (each for each in faults if int(each[1]) == rank):
            if kind == "slow":
                time.sleep(float(number))
            elif done == int(number):
                os.kill(os.getpid(), signal.SIGKILL)

    # A small model's run, cut as finely as a large one's.
    batching.CPU_BATCH_TOKENS, cache.SHARD_SECONDS = 64, 0
    torch.nn.modules.module.register_module_forward_pre_hook(strike)
    main()


if __name__ == "__main__":
    _with_faults()
