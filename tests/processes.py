"""Runs the command line in real processes, and lets faults happen to its LLM.

Most are forked from a server that has done the imports, which take seconds. `launch` starts anew.
"""

import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import count
from tempfile import NamedTemporaryFile

import pytest
import torch
from torch.distributed.launcher import LaunchConfig, elastic_launch

from cd_lightning.cli import main
from tests import shortcuts

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.preloaded"])
PATIENCE = 240


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str


def arguments(llm, flags, subcommand):
    usual = ["--trainer.accelerator", "cpu", "--trainer.enable_progress_bar", "false"]
    return list(map(str, [subcommand, *(["--data.llm", llm] if llm else []), *usual, *flags]))


def launch(llm, *flags, subcommand="fit"):
    """A new interpreter, as a user starts it."""
    return subprocess.Popen(
        [sys.executable, "-m", "cd_lightning", *arguments(llm, flags, subcommand)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


class Forked:
    """Stands for a `Popen`."""

    def __init__(self, args, variables, fault):
        self._outputs = [NamedTemporaryFile("r") for _ in range(2)]  # noqa: SIM115
        names = [each.name for each in self._outputs]
        self._process = FORKS.Process(target=_main, args=(args, variables, fault, names))
        self._process.start()
        self.pid = self._process.pid

    def communicate(self, timeout=None):
        self._process.join(timeout)
        if (status := self._process.exitcode) is None:
            raise subprocess.TimeoutExpired("cd-lightning", timeout)
        self.returncode = status
        with self._outputs[0] as stdout, self._outputs[1] as stderr:
            return stdout.read(), stderr.read()


def start(llm, *flags, subcommand="fit", fault="", **variables):
    """`fault` lists, with commas, "die|term <rank> <passes before>" or "slow <rank> <seconds>"."""
    variables = os.environ | {name: str(value) for name, value in variables.items()}
    return Forked(arguments(llm, flags, subcommand), variables, fault)


def finished(process, succeeds=True):
    try:
        stdout, stderr = process.communicate(timeout=PATIENCE)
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


def start_ranks(llm, ranks, *flags, **options):
    """One machine's ranks, as a cluster starts them."""
    flags = ["--trainer.devices", ranks, "--trainer.strategy", "ddp", *flags]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
    return [start(llm, *flags, LOCAL_RANK=rank, **shared, **options) for rank in range(ranks)]


def all_finished(processes):
    """With their outputs joined."""
    done = list(map(finished, processes))
    return Finished(0, "".join(each.stdout for each in done), "".join(each.stderr for each in done))


def _main(args, variables, fault, outputs):
    os.setsid()
    for number, name in enumerate(outputs, 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), number)
    os.environ.clear()
    os.environ.update(variables)
    gc.freeze()
    shortcuts.skip_drawing(pytest.MonkeyPatch())
    if fault:
        _install([each.split() for each in fault.split(",")])
    if ranks := int(variables.get("TORCHRUN", 0)):  # Its own agent, forking the ranks.
        meeting = {"rdzv_backend": "c10d", "rdzv_endpoint": f"127.0.0.1:{free_port()}"}
        config = LaunchConfig(1, 1, ranks, local_addr="127.0.0.1", start_method="fork", **meeting)
        elastic_launch(config, _as_rank)(args)
    else:
        _as_rank(args)


def _as_rank(args):
    from lightning.pytorch.utilities import rank_zero_only

    # What the imports would have read from the environment.
    rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    main(args)


def _install(faults):
    from cd_lightning.llm.passes import batch_size
    from cd_lightning.store import keyed_store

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
                os.kill(
                    os.getpid(),
                    {"die": signal.SIGKILL, "int": signal.SIGINT}.get(kind, signal.SIGTERM),
                )

    # A small model's run, cut as finely as a large one's.
    batch_size.CPU_BATCH_TOKENS = 64
    keyed_store.SHARD_SECONDS = 600 if faults[0][0] in ("term", "int") else 0
    torch.nn.modules.module.register_module_forward_pre_hook(strike)
