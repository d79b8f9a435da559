"""How many rows are edited, scored and stored at once. A killed run loses one such chunk."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cd_lightning.forward.batch_size import BATCH_SECONDS, BatchSize, is_offloaded
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.store.keyed_store import Item

FIRST_GPU_TOKENS = 32


class Cost(NamedTuple):
    """A row's longest prompt, its edited tokens per layer, and its share of the memory budget."""

    length: int
    tokens: int
    memory: float = 0


def in_chunks(
    llm: LoadedLlm,
    rows: Sequence[Item],
    cost: Callable[[Item], Cost],
    cpu_tokens: int,
    gpu_tokens: int,
) -> Iterator[list[Item]]:
    """Yields the rows in chunks of about so many edited tokens, within the memory budget.

    GPUs differ a hundredfold in speed. So there a chunk starts small, and doubles up to
    `gpu_tokens` for as long as the caller is quick with it. On a CPU it has `cpu_tokens`, or fewer
    if the LLM is so large that its batches are smaller.
    """
    is_cpu = llm.device.type == "cpu"
    most = min(cpu_tokens, int(BatchSize(llm))) if is_cpu else gpu_tokens
    size = most if is_cpu else FIRST_GPU_TOKENS
    longest = max(rows, key=lambda row: cost(row).length)
    chunk: list[Item] = []
    tokens = 0
    memory = 0.0
    # The longest row comes first, so that one self-check holds for all.
    for row in sorted(rows, key=lambda row: row is not longest):
        own = cost(row)
        if chunk and (tokens >= size or memory + own.memory > 1):
            started = time.monotonic()
            yield chunk
            # Offloaded weights are fetched as often for a small chunk as for a large one.
            if 2 * (time.monotonic() - started) < BATCH_SECONDS or is_offloaded(llm):
                size = min(2 * size, most)
            chunk = []
            tokens = 0
            memory = 0
        chunk.append(row)
        tokens += own.tokens
        memory += own.memory
    yield chunk
