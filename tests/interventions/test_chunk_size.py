"""A killed run loses one chunk of edits, and progress is shown after each."""

from cd_lightning.forward import batch_size
from cd_lightning.interventions.chunk_size import ChunkSize
from tests import tiny


def test_a_cpu_that_is_slow_for_the_llm_gets_smaller_chunks(monkeypatch):
    model = tiny.model()
    assert int(ChunkSize(model, 320, 8192)) == 320
    monkeypatch.setattr(batch_size, "THREAD_FLOP", 1)
    assert int(ChunkSize(model, 320, 8192)) == batch_size.EFFICIENT_TOKENS
