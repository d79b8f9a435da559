import time
from datetime import timedelta

import torch.distributed as dist
import torch.multiprocessing

from cd_lightning.base import team as team_module
from cd_lightning.base.errors import EchoedError, InputError
from cd_lightning.base.team import Team


def failure_of(team, error):
    """Rank 1 fails, while rank 0 has work for ever."""

    def work():
        while team.rank == 0:
            time.sleep(0.01)
            team.advance(1)
        raise error

    try:
        team.gather(work)
    except Exception as raised:
        return type(raised), str(raised)


def as_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    team, shown = Team(rank, 2, leads_machine=rank == 0), []
    team_module.SILENCE = timedelta(seconds=3)

    def outlast_the_time_out():
        team.advance(10 + rank)
        time.sleep(4 * rank)
        return rank

    assert team.gather(outlast_the_time_out, shown.append) == [0, 1]
    assert shown[-1] == 21
    team_module.SILENCE = timedelta(seconds=60)
    kind, message = failure_of(team, InputError("No room."))
    assert (kind, message) == ([InputError, EchoedError][rank], "On rank 1: No room.")
    kind, message = failure_of(team, KeyError("bug"))
    assert (kind, "bug" in message) == ([InputError, KeyError][rank], True)
    dist.destroy_process_group()


def test_ranks_wait_for_any_length_of_time_and_fail_together(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(as_rank, (tmp_path / "store",), nprocs=2)
