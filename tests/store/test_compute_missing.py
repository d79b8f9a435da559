"""The one loop that fills a store: on several ranks, whose machines need not share a cache."""

import os

import torch
import torch.distributed as dist

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import DataSettings
from cd_lightning.llm.saved import SavedLlm
from cd_lightning.store.computing import compute_missing
from cd_lightning.store.keyed_store import KeyedStore
from tests.processes import FORKS


def as_rank(rank, llama, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    root = folder / f"machine {rank}"
    llm = SavedLlm(DataSettings(llm=llama, cache_dir=root), torch.device("cpu"))
    computed = []

    def squares(loaded, numbers):
        loaded.note(Notice(f"rank {rank}", ""))
        computed.extend(numbers)
        for number in numbers:
            yield [number], [torch.tensor([[number**2.0]])]

    def run(numbers, group, **options):
        computed.clear()
        store = KeyedStore(root, {}, 1, torch.float32, lambda number: number.to_bytes(16))
        found = compute_missing(llm, store, numbers, squares, group, None, **options)
        assert [float(each) for each in found.tensors] == [number**2 for number in numbers]
        return found.n_missing, sorted(each.code for each in found.notices)

    together = ProcessGroup(rank, 2)
    run([rank], ProcessGroup())
    assert run(range(6), together) == (4, ["rank 0", "rank 1"])
    assert computed == [[2, 4], [3, 5]][rank]
    assert run(range(6), ProcessGroup()) == (0, [])
    assert run([[0], [1, 7, 8]][rank], together, are_own=True) == (2, ["rank 1"])
    assert computed == [[], [7, 8]][rank]
    dist.destroy_process_group()


def test_ranks_compute_what_none_has_and_then_each_has_all(llama, tmp_path):
    torch.multiprocessing.start_processes(
        as_rank, (llama, tmp_path), 2, start_method=FORKS.get_start_method()
    )
