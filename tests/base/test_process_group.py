import os
import time
from datetime import timedelta

import torch.distributed as dist
import torch.multiprocessing

from cd_lightning.base import process_group
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import EchoedError, InputError
from tests.processes import FORKS


def failure_of(group, error):
    """The error that this rank sees when rank 1 raises `error` and rank 0 never finishes."""

    def work():
        while group.rank == 0:
            time.sleep(0.01)
            group.advance(1)
        raise error

    try:
        group.gather(work)
    except Exception as raised:
        return type(raised), str(raised)


def as_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    group = ProcessGroup(rank, 2, leads_machine=rank == 0)
    shown = []
    process_group.SILENCE = timedelta(seconds=2)

    def outlast_the_time_out():
        group.advance(10 + rank)
        time.sleep(3 * rank)
        return rank

    assert group.gather(outlast_the_time_out, shown.append) == [0, 1]
    assert shown[-1] == 21
    kind, message = failure_of(group, InputError("No room."))
    assert kind is (InputError if rank == 0 else EchoedError)
    assert message == "On rank 1: No room."
    kind, message = failure_of(group, KeyError("bug"))
    assert kind is (InputError if rank == 0 else KeyError)
    assert "bug" in message
    assert len(process_group._GLOO_GROUPS) == 1
    dist.destroy_process_group()


def test_ranks_wait_for_any_length_of_time_and_fail_together(tmp_path):
    torch.multiprocessing.start_processes(
        as_rank, (tmp_path / "store",), 2, start_method=FORKS.get_start_method()
    )
