"""A killed run loses one chunk of edits, and progress is shown after each."""

from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes import batch_size
from cd_lightning.store.computing import Cost, in_chunks
from tests import tiny


def chunks(rows, cost):
    return list(in_chunks(LoadedLlm(tiny.model()), rows, cost, 320, 8192))


def test_a_cpu_that_is_slow_for_the_llm_gets_smaller_chunks(monkeypatch):
    def first_chunk():
        return len(chunks(range(1000), lambda _: Cost(5, 1))[0])

    assert first_chunk() == 320
    monkeypatch.setattr(batch_size, "THREAD_FLOP", 1)
    assert first_chunk() < 320 / 4


def test_chunks_keep_to_the_memory_budget_and_begin_with_the_longest_row():
    assert chunks([1, 2, 9, 3, 4], lambda row: Cost(row, 1, 0.4)) == [[9, 1], [2, 3], [4]]
